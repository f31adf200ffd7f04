"""The engine as vLLM's HTTP app sees it.

Every dialect of the app ends in `generate` or `encode`. So this is the one place to add the
call's adapter, plan and journal, and to learn of a failure without parsing the reply.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any

from vllm.entrypoints.serve.utils.api_utils import get_max_tokens

from triton_vllm_protocol.tasks import COMPLETIONS
from triton_vllm_server.config.settings import Settings
from triton_vllm_server.engine.checkpoint.generation_config import GenerationDefaults
from triton_vllm_server.engine.generation.reply_size import fit_reply
from triton_vllm_server.engine.generation.submit import for_raw_text, submit, submit_embedding
from triton_vllm_server.engine.http.call import CURRENT_CALL, HttpCall
from triton_vllm_server.engine.http.stream import journalled
from triton_vllm_server.engine.offload.work import from_the_engine


class RelayEngine:
    def __init__(self, llm: Any, settings: Settings, defaults: GenerationDefaults) -> None:
        self._defaults = defaults
        self._llm = llm
        self._settings = settings
        self.completions: Any = None  # the app's handler, which knows the model's own length cap

    def __getattr__(self, name: str) -> Any:
        return getattr(self._llm, name)

    def generate(
        self, prompt: Any, params: Any, request_id: str, **options: Any
    ) -> AsyncGenerator[Any, None]:
        """A handler calls this for all its prompts, in their order, before it reads any."""
        call = CURRENT_CALL.get()
        call.prompts += 1
        call.unmeasured.append((prompt, params))
        return self._generate(call, call.prompts - 1, prompt, params, request_id, options)

    async def _generate(
        self, call: HttpCall, place: int, prompt: Any, params: Any, request_id: str, options: Any
    ) -> AsyncGenerator[Any, None]:
        options |= {"lora_request": call.lora, "priority": call.plan.priority}
        if call.request.path == COMPLETIONS:
            options |= for_raw_text(self._settings)
        try:
            self._measure(call)
            call.raise_if_broken_off()
            if call.plan.stream:
                outputs = journalled(self._llm, call, place, prompt, params, request_id, **options)
            else:
                outputs = from_the_engine(
                    submit(self._llm, call.job, prompt, params, request_id, **options)
                )
            async with aclosing(outputs):
                async for output in outputs:
                    call.engine_answered = True
                    _review(output, call)
                    yield output
        except Exception as error:
            await _abandon(call, error)

    async def encode(self, **arguments: Any) -> AsyncIterator[Any]:
        call = CURRENT_CALL.get()
        arguments |= {"lora_request": call.lora, "priority": call.plan.priority}

        async def outputs() -> AsyncGenerator[Any, None]:
            output = await submit_embedding(self._llm, call.job, **arguments)
            if call.plan.width:
                output.outputs.data = output.outputs.data[: call.plan.width]
            yield output

        try:
            async with aclosing(from_the_engine(outputs())) as vectors:
                async for vector in vectors:
                    yield vector
        except Exception as error:
            await _abandon(call, error)

    def _measure(self, call: HttpCall) -> None:
        """The first prompt to start does this for all, so that a refusal comes before any work."""
        for prompt, params in call.unmeasured:
            self._adjust(params, prompt, call)
        asked = [
            (len(each.get("prompt_token_ids", ())), params) for each, params in call.unmeasured
        ]
        call.unmeasured = []
        fit_reply(
            self._settings, self._llm.model_config, asked, is_open_ended=call.plan.is_open_ended
        )

    def _adjust(self, params: Any, prompt: Any, call: HttpCall) -> None:
        plan = call.plan
        if plan.fill_context:
            params.max_tokens = get_max_tokens(
                self._llm.model_config.max_model_len,
                None,
                len(prompt["prompt_token_ids"]),
                self.completions.default_sampling_params,
                self.completions.override_max_tokens,
            )
        if plan.default_max_tokens:
            wanted = max(plan.default_max_tokens, params.min_tokens)
            params.max_tokens = min(params.max_tokens, wanted)
        self._defaults.complete(params)
        if plan.keep_best and params.logprobs is None and not params.logprob_token_ids:
            params.logprobs = 0  # or the engine does not add them up


def _review(output: Any, call: HttpCall) -> None:
    for choice in output.outputs:
        if call.plan.scoring:
            choice.text, choice.token_ids, choice.stop_reason = "", [], None
            choice.finish_reason = choice.finish_reason and "length"
    if wanted := call.plan.keep_best:
        ranked = sorted(output.outputs, key=_logprob_per_token, reverse=True)
        output.outputs = ranked[:wanted]
        call.dropped_tokens += sum(len(choice.token_ids) for choice in ranked[wanted:])


def _logprob_per_token(choice: Any) -> float:
    return float(choice.cumulative_logprob or 0) / max(1, len(choice.token_ids))


async def _abandon(call: HttpCall, error: Exception) -> None:
    """Fail the call, and wait for the app to cancel this task, as after any hang-up.

    Raised into the app, a streamed request's error would be logged as a crash and dressed up as
    a finished answer.
    """
    call.break_off(error)
    await asyncio.Event().wait()

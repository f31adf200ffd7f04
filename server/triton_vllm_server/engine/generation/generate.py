"""Runs one request for text on the engine."""

import copy
from collections.abc import Callable
from typing import Any, Final

from vllm.sampling_params import RepetitionDetectionParams, SamplingParams, StructuredOutputsParams

from triton_vllm_protocol.errors import FailedPreconditionError, InvalidArgumentError
from triton_vllm_protocol.events import Output, Started
from triton_vllm_protocol.requests import Generate, Resume
from triton_vllm_protocol.sampling import PROMPT_FIELDS
from triton_vllm_protocol.wire.jobs import Job
from triton_vllm_server.config.settings import Settings
from triton_vllm_server.engine.checkpoint.generation_config import GenerationDefaults
from triton_vllm_server.engine.core import Core
from triton_vllm_server.engine.generation import limits
from triton_vllm_server.engine.generation.beam_search import check_beam_search, search_beams
from triton_vllm_server.engine.generation.choice import WHOLE, Answering, Choice, keeps_state
from triton_vllm_server.engine.generation.grammars import Grammars
from triton_vllm_server.engine.generation.logprobs import LogprobReader
from triton_vllm_server.engine.generation.reply_size import fit_reply
from triton_vllm_server.engine.prompts.rendering import Rendered, Renderer
from triton_vllm_server.engine.scheduling.scheduler import can_force_tokens

_NOT_FOR_THE_SAMPLER: Final = PROMPT_FIELDS | {
    "length_penalty",
    "use_beam_search",
    "stream_interval",
}
_KNOWN_TO_THIS_VLLM: Final = frozenset(SamplingParams.__struct_fields__)
_REPORTED: Final = ("max_tokens", "temperature", "top_p", "presence_penalty", "frequency_penalty")


class Generator:
    def __init__(
        self,
        llm: Any,
        core: Core,
        renderer: Renderer,
        grammars: Grammars,
        settings: Settings,
        defaults: GenerationDefaults,
    ) -> None:
        self._llm, self._core, self._renderer, self._grammars = llm, core, renderer, grammars
        self._settings, self._defaults = settings, defaults
        # As in `vllm serve`, the operator's length is a limit on the HTTP routes.
        self._most_tokens = llm.model_config.override_generation_config.get("max_new_tokens")

    async def generate(self, job: Job, request: Generate, lora: Any, template: str | None) -> None:
        check_beam_search(request.sampling, self._llm.model_config)
        prompts = await self._renderer.render(request, template)
        self._core.count_choices(request.sampling.get("n", 1))
        if request.sampling.get("use_beam_search"):
            starts = [self._started(job, request, *each) for each in enumerate(prompts)]
            sampling = request.sampling | self._length(request, request.sampling)
            return await search_beams(self._llm, self._core, job, prompts, starts, sampling, lora)
        params = await self._sampling_params(request, prompts[0])
        if params.num_logprobs is None and params.prompt_logprobs is None:
            return await self._run(job, request, prompts, params, lora, job.emit)
        reader = LogprobReader(self._llm.renderer.tokenizer if params.detokenize else None, params)
        work = self._run(job, request, prompts, params, lora, reader.put)
        return await reader.pass_on(work, job.emit)

    async def _run(
        self,
        job: Job,
        request: Generate,
        prompts: list[Rendered],
        params: Any,
        lora: Any,
        emit: Callable[[Output], None],
    ) -> None:
        """Every prompt is checked before any is submitted, so that a refusal costs no work."""
        llm, width = self._llm, params.n
        asked = [(len(prompt.token_ids), copy.copy(params)) for prompt in prompts]
        is_open_ended = request.sampling.get("max_tokens", 1) is None
        fit_reply(self._settings, llm.model_config, asked, is_open_ended=is_open_ended)
        interval = request.sampling.get("stream_interval") or job.stream_interval
        interval = max(interval, llm.vllm_config.scheduler_config.stream_interval)
        choices = list[Choice]()
        for index, (prompt, (length, own)) in enumerate(zip(prompts, asked, strict=True)):
            room = llm.model_config.max_model_len - length
            own.n, own.max_tokens = 1, max(min(own.max_tokens or room, room), 1)
            delivered = (request.resume or [])[index * width :][:width] or [Resume([])] * width
            if is_resumed := any(each.token_ids for each in delivered):
                self._check_resume(delivered, own)
                own.prompt_logprobs = None
            priority = request.sampling.get("priority", 0)
            submitted = self._core.request(job, prompt.input, own, lora, priority)
            prompt.tell_of_reasoning(submitted)
            started = self._started(job, request, index, prompt)
            started.settings = {name: getattr(own, name) for name in _REPORTED}
            shared = Answering(submitted, llm.renderer.tokenizer, emit, job.usage, started)
            shared.interval, shared.is_resumed = interval if request.stream else WHOLE, is_resumed
            for offset, before in enumerate(delivered):
                if not before.finished:
                    if choices and not submitted.mm_features:
                        await self._core.turns.take(job.caller)
                    choices.append(Choice(shared, index * width + offset, offset, prompt.parsing()))
                    if before.token_ids:
                        await choices[-1].go_on_from(before)
        await self._core.run(job, choices)

    def _started(self, job: Job, request: Generate, index: int, prompt: Rendered) -> Started:
        started = Started(job.id, len(prompt.token_ids), index=index)
        if request.echo:
            started.text, started.token_ids = prompt.text, prompt.token_ids
            if "prompt_logprobs" in request.sampling:
                started.first_token = self._llm.renderer.tokenizer.decode(prompt.token_ids[:1])
        return started

    def _length(self, request: Generate, sampling: dict[str, Any]) -> dict[str, int]:
        bounds = [sampling.get("max_tokens"), request.must_fit and self._most_tokens]
        if request.default_max_tokens and not request.sampling.get("max_tokens"):
            bounds.append(max(request.default_max_tokens, sampling.get("min_tokens", 0)))
        return {"max_tokens": min(filter(None, bounds))} if any(bounds) else {}

    async def _sampling_params(self, request: Generate, prompt: Rendered) -> Any:
        sampling = self._defaults.under(request.sampling | prompt.sampling)
        fields = {name: sampling[name] for name in sampling.keys() - _NOT_FOR_THE_SAMPLER}
        if unknown := fields.keys() - _KNOWN_TO_THIS_VLLM:
            raise InvalidArgumentError(f"{min(unknown)} needs a newer vLLM than this server has")
        if isinstance(structure := fields.get("structured_outputs"), dict):
            fields["structured_outputs"] = StructuredOutputsParams(**structure)
        if detection := fields.pop("repetition_detection", None):
            fields["repetition_detection"] = RepetitionDetectionParams(**detection)
        params = SamplingParams(**fields | self._length(request, sampling), skip_clone=True)
        self._defaults.complete(params)
        limits.check_sampling_params(self._llm, params)
        if params.structured_outputs:
            await self._grammars.check(params, self._llm.renderer.tokenizer)
        return params

    def _check_resume(self, delivered: list[Resume], params: Any) -> None:
        for choice in delivered:
            if len(choice.token_ids) + (not choice.finished) > params.max_tokens:
                raise InvalidArgumentError(
                    f"resume.token_ids has {len(choice.token_ids)} tokens, which leaves nothing "
                    f"of the {params.max_tokens} that max_tokens and the context allow"
                )
            limits.check_token_ids(self._llm, "resume.token_ids", choice.token_ids)
        if keeps_state(params) and not can_force_tokens(self._llm.vllm_config):
            raise FailedPreconditionError(
                "an answer with a seed, penalties, bad_words or a structure cannot be continued "
                "by a model with scheduler_cls, or with speculative_config and async_scheduling"
            )

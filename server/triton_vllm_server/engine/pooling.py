"""Runs a request that embeds, classifies or reranks, and emits a vector for each of its inputs."""

import functools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
from vllm.pooling_params import PoolingParams

from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.events import Vector
from triton_vllm_protocol.requests import Chat, Embed, Pool, Prompt, Rerank
from triton_vllm_protocol.values import refusal
from triton_vllm_protocol.wire.jobs import Job
from triton_vllm_server.engine import internals
from triton_vllm_server.engine.bundles import Input, bundles, joined
from triton_vllm_server.engine.checkpoint.sentence_model import SentenceModel
from triton_vllm_server.engine.core import Core, Sequence
from triton_vllm_server.engine.cpu.defaults import WORKER
from triton_vllm_server.engine.offload.work import stop_if_unwanted
from triton_vllm_server.engine.prompts import long_texts
from triton_vllm_server.engine.prompts.rendering import Renderer, refusing


class _Bundle(Sequence):
    def __init__(self, request: Any, inputs: list[Input]) -> None:
        super().__init__(request)
        self._inputs = inputs

    def take(self, output: Any, _: Any) -> str:
        data = output.pooling_output.float().numpy()
        for each, own in zip(self._inputs, data if len(self._inputs) > 1 else [data], strict=True):
            each.on_output(own, len(each.token_ids))
        return "stop"


class Pooler:
    def __init__(
        self, llm: Any, core: Core, renderer: Renderer, saved: SentenceModel, tasks: tuple[str, ...]
    ) -> None:
        self._llm, self._core, self._renderer, self._saved = llm, core, renderer, saved
        self._model = llm.model_config
        self._task = self._model.get_pooling_task(tasks)  # vLLM's name for what it gives
        self._bundle_tokens = 0

    async def prepare(self) -> None:
        is_ours = self._llm.vllm_config.parallel_config.worker_cls == WORKER
        gives_one_row = self._task in ("embed", "classify")
        if is_ours and gives_one_row and all(await self._llm.collective_rpc("takes_bundles")):
            self._bundle_tokens = self._model.max_model_len

    async def pool(self, job: Job, request: Pool, lora: Any, template: str | None) -> None:
        if request.output not in (None, self._task):
            raise refusal("task", f"{self._task!r}, by model.json's pooler_config", request.output)
        params, width = PoolingParams(task=self._task, use_activation=request.use_activation), None
        if isinstance(request, Embed):
            # vLLM refuses even the full width from a model that cannot shorten its vectors.
            if request.dimensions not in (self._model.embedding_size, self._saved.truncate_dim):
                params.dimensions = request.dimensions
            width = request.dimensions or self._saved.truncate_dim
        if isinstance(request, Rerank):
            inputs = await self._pairs(request, params)
        else:
            if self._task == "embed":
                request.prompts = self._saved.prompted(
                    request.prompts, request.prompt_name, request.input_type
                )
            config = self._model.pooler_config
            is_chunked = config.enable_chunked_processing
            limits = {"max_total_tokens": config.max_embed_len} if is_chunked else {}
            rendered = await self._renderer.render(request, template, **limits)
            inputs = [(each.input, params) for each in rendered]
        priority, sequences = request.sampling.get("priority", 0), list[Sequence]()
        for bundle in bundles(self._inputs(job, inputs, width), self._bundle_tokens):
            if sequences and "mm_hashes" not in bundle[0].prompt:
                await self._core.turns.take(job.caller)
            prompt, own = joined(bundle)
            sequences.append(_Bundle(self._core.request(job, prompt, own, lora, priority), bundle))
        await self._core.run(job, sequences)

    def _inputs(self, job: Job, prompts: list[Any], width: int | None) -> Iterator[Input]:
        for index, (prompt, params) in enumerate(prompts):
            chunks = self._chunks(prompt)
            take = functools.partial(self._take, job, index, width, len(chunks), [])
            yield from (Input(chunk, params, take) for chunk in chunks)

    def _chunks(self, prompt: dict[str, Any]) -> list[dict[str, Any]]:
        """Only `enable_chunked_processing` lets a prompt be longer than the context."""
        token_ids, size = prompt["prompt_token_ids"], self._model.max_model_len
        if len(token_ids) <= size or not self._model.pooler_config.enable_chunked_processing:
            return [prompt]
        return [
            prompt | {"prompt_token_ids": token_ids[at : at + size]}
            for at in range(0, len(token_ids), size)
        ]

    def _take(
        self,
        job: Job,
        index: int,
        width: int | None,
        count: int,
        parts: list[Any],
        data: Any,
        tokens: int,
    ) -> None:
        job.usage.prompt_tokens += tokens
        parts.append((data, tokens))
        if len(parts) < count:
            return
        if count > 1:
            tokens = sum(weight for _, weight in parts)
            mean = sum(each * weight for each, weight in parts) / tokens
            is_unit = abs(np.linalg.norm(data) - 1) < 0.01
            data = mean / np.linalg.norm(mean, axis=-1, keepdims=True) if is_unit else mean
        vector = Vector(job.id, index, data[..., :width].tobytes(), tokens)
        if data.ndim > 1:
            vector.row_length = data.shape[-1]
        elif self._task == "classify":
            vector.label = (self._model.hf_config.id2label or {}).get(int(data.argmax()))
        job.emit(vector)

    @functools.cached_property
    def _cross_encoder(self) -> Any:
        from vllm.entrypoints.pooling.scoring.io_processor import CrossEncoderIOProcessor

        template = internals.find("ChatTemplateConfig")(chat_template=self._renderer.template)
        return CrossEncoderIOProcessor(self._llm.vllm_config, self._llm.renderer, template)

    async def _pairs(self, request: Rerank, params: Any) -> list[tuple[Any, Any]]:
        from vllm.entrypoints.pooling.scoring.protocol import ScoreDataRequest

        sampling, context = request.sampling, self._model.max_model_len
        media = self._renderer.media()
        tokenizer = self._llm.renderer.get_tokenizer()
        encode = functools.partial(tokenizer.encode, add_special_tokens=False)
        keep_end = sampling.get("truncation_side", tokenizer.truncation_side) == "left"

        def passage(prompt: Prompt) -> Any:
            if isinstance(prompt, Chat):
                return {"content": media.rebuilt(prompt.messages, [])[0]["content"]}
            if not isinstance(prompt, str):
                raise InvalidArgumentError("a query or document cannot be token ids")
            # vLLM would tokenize all of it.
            return long_texts.cut(encode, prompt, context, keep_end=keep_end)

        def render(queries: list[Any], documents: list[Any]) -> list[tuple[Any, Any]]:
            cuts = {n: getattr(request, n) for n in ("max_tokens_per_query", "max_tokens_per_doc")}
            options = {name: cut if cut < context else 0 for name, cut in cuts.items()}
            options |= {n: sampling.get(n) for n in ("truncate_prompt_tokens", "truncation_side")}
            extras: dict[str, Any] = {"chat_template_kwargs": request.chat_template_kwargs}
            extras["cache_salt"] = sampling.get("cache_salt")
            body = ScoreDataRequest.model_construct(data_1=queries, data_2=documents, **options)
            asked = SimpleNamespace(
                request=body,
                pooling_params=params,
                prompt_extras=extras,
                lora_request=None,
                priorities=0,
            )
            pairs = []
            for pair in self._cross_encoder.get_request_factory_online(asked):
                stop_if_unwanted()
                pairs.append(self._cross_encoder.render(pair))
            return [(each["prompts"], each["params"]) for each in pairs]

        sides = (self._saved.prompted(request.queries, request.prompt_name), request.prompts)
        with refusing("the query and its document"):
            read = await self._renderer.threads.run(
                lambda: [list(map(passage, side)) for side in sides]
            )
            await media.decode()
            return await self._renderer.threads.run(render, *read)

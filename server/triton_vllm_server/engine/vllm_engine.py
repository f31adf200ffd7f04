"""The `Engine` seam on vLLM's `AsyncLLM`."""

import asyncio
import gc
import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.lora.request import LoRARequest
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM

from triton_vllm_protocol.errors import InternalError
from triton_vllm_protocol.events import Tokens
from triton_vllm_protocol.requests import Generate, Label, Pool, Request, Tokenize, Transcribe
from triton_vllm_protocol.wire.jobs import Job
from triton_vllm_server.config.placement import Placement
from triton_vllm_server.config.planner import Allotment
from triton_vllm_server.config.settings import Settings, SettingsError
from triton_vllm_server.engine import heap
from triton_vllm_server.engine.arguments import build_arguments, spans_machines
from triton_vllm_server.engine.checkpoint.adapter_shapes import check_adapter
from triton_vllm_server.engine.checkpoint.carried import Carried
from triton_vllm_server.engine.checkpoint.identity import (
    blocks_fingerprint,
    checkpoint_damage,
    checkpoint_state,
    model_fingerprint,
    naming_an_unknown_architecture,
)
from triton_vllm_server.engine.checkpoint.lora_modules import check_all_modules_are_used
from triton_vllm_server.engine.core import Core
from triton_vllm_server.engine.errors import translate
from triton_vllm_server.engine.forking import CoreStart
from triton_vllm_server.engine.generation.generate import Generator
from triton_vllm_server.engine.generation.grammars import Grammars
from triton_vllm_server.engine.generation.labels import Labeller
from triton_vllm_server.engine.interface import PROCESS_DIED, Adapter, EngineFacts
from triton_vllm_server.engine.lasting.settings import choose_lasting_cache
from triton_vllm_server.engine.memory import apply_allotment, demand_of
from triton_vllm_server.engine.offload.work import USUAL_THRESHOLDS, working_for
from triton_vllm_server.engine.parsers.choice import choose_parsers
from triton_vllm_server.engine.patches.core_failure import with_the_cores_cause
from triton_vllm_server.engine.pooling import Pooler
from triton_vllm_server.engine.prompts.rendering import Renderer
from triton_vllm_server.engine.scheduling.scheduler import install_scheduler
from triton_vllm_server.engine.speech.transcriber import Transcriber
from triton_vllm_server.engine.stats import Stats
from triton_vllm_server.engine.tasks import check_loaded, tasks_of

_SHUTDOWN_SECONDS = 5.0
# Other callers' events share the way out, and must find gaps in a large reply.
_TOKENS_AT_ONCE, _PAUSE_SECONDS = 8192, 0.001
_CONTEXT = UsageContext.OPENAI_API_SERVER  # for the default batch sizes of `vllm serve`


class VllmEngine:
    def __init__(
        self, settings: Settings, placement: Placement, stats: Stats, server_folder: Path
    ) -> None:
        self._server_folder = server_folder
        self._settings = settings
        self._placement = placement
        self._stats = stats
        self._llm: Any = None
        self._grammars: Grammars | None = None

    async def describe(self) -> EngineFacts:
        with naming_an_unknown_architecture():
            self._args, room = build_arguments(self._settings, self._placement)
            choose_lasting_cache(self._args, self._settings, self._server_folder)
            choose_parsers(self._args, self._settings.engine_args)
            self._config = AsyncEngineArgs.from_cli_args(self._args).create_engine_config(_CONTEXT)
        self._carried = Carried.adopt(self._config, self._settings.engine_args)
        install_scheduler(self._config, fair="scheduling_policy" not in self._settings.engine_args)
        model, bits = self._config.model_config, self._settings.weight_bits
        self._demand = demand_of(model, self._args, room, bits)
        return replace(self._facts(), fault=checkpoint_damage(model))

    async def load(self, allotment: Allotment) -> EngineFacts:
        if damage := checkpoint_damage(self._config.model_config):
            raise InternalError(damage)
        apply_allotment(self._config, self._demand.room, allotment)
        gc.set_threshold(*USUAL_THRESHOLDS)  # a forked core inherits them
        self._start = CoreStart(self._config)
        files = checkpoint_state(self._config.model_config)
        if "generate" in self._facts().tasks:
            self._grammars = Grammars(self._config, self._settings)
        with with_the_cores_cause():
            self._llm = AsyncLLM.from_vllm_config(self._config, usage_context=_CONTEXT)
        llm, facts = self._llm, self._facts()  # again: vLLM may have fitted the context to memory
        check_loaded(facts.task, supported := await llm.get_supported_tasks())
        self._core = core = Core(llm, supported, self._stats)
        self._renderer = renderer = Renderer(llm, self._args, self._settings)
        if self._grammars:
            parts = (self._grammars, self._settings, self._carried.generation)
            self._generator = Generator(llm, core, renderer, *parts)
            self._labeller = Labeller(llm, core, renderer)
        if "pool" in facts.tasks:
            self._pooler = Pooler(llm, core, renderer, self._carried.sentences, supported)
            await self._pooler.prepare()
        if "transcribe" in facts.tasks:
            self._transcriber = Transcriber(llm, core, self._settings)
        model, template = self._config.model_config, renderer.template_text
        fingerprint = model_fingerprint(model, self._settings, template, asdict(self._carried))
        if checkpoint_state(model) != files:
            raise InternalError("its files changed while it loaded")
        core.weights = blocks_fingerprint(model, self._settings, fingerprint)
        await self._llm.reset_mm_cache()  # of the profiling run's pictures
        gc.freeze()  # or every full collection would walk the tokenizer and the configuration
        heap.return_large_blocks()  # only now: the core's tensors must keep their pages
        return replace(facts, fingerprint=fingerprint)

    async def run(self, job: Job, request: Request, adapter: Adapter | None) -> None:
        lora = self._lora_request(adapter) if adapter else None
        template = adapter.chat_template if adapter else None
        try:
            with working_for(job.caller, job.size):
                await self._core.turns.take(job.caller)
                if isinstance(request, Generate):
                    await self._generator.generate(job, request, lora, template)
                elif isinstance(request, Label):
                    await self._labeller.label(job, request, lora, template)
                elif isinstance(request, Pool):
                    await self._pooler.pool(job, request, lora, template)
                elif isinstance(request, Transcribe):
                    await self._transcriber.transcribe(job, request, lora)
                else:
                    await self._tokenize(job, request, template)
        except Exception as error:
            raise translate(error, self._args, engine_died=self._llm.errored) from None

    async def _tokenize(self, job: Job, request: Tokenize, template: str | None) -> None:
        (prompt,) = await self._renderer.render(request, template, max_total_tokens=None)
        token_ids, context = prompt.token_ids, self._config.model_config.max_model_len
        for at in range(0, len(token_ids) or 1, _TOKENS_AT_ONCE):
            await asyncio.sleep(_PAUSE_SECONDS if at else 0)
            part = Tokens(job.id, token_ids[at : at + _TOKENS_AT_ONCE], "" if at else prompt.text)
            part.context_length = context
            if request.with_pieces:
                part.pieces = self._llm.renderer.tokenizer.convert_ids_to_tokens(part.token_ids)
            job.emit(part)

    async def load_adapter(self, adapter: Adapter) -> None:
        await asyncio.to_thread(check_adapter, adapter.folder, self._llm.model_config)
        try:
            await self._llm.add_lora(self._lora_request(adapter))
            await check_all_modules_are_used(self._llm, adapter.id)
        except Exception as error:
            await self._llm.remove_lora(adapter.id)  # it may be half in its slot
            cause = str(error).removeprefix("Call to add_lora method failed: ")
            raise SettingsError(cause) from None

    async def unload_adapter(self, adapter: Adapter) -> None:
        await self._llm.remove_lora(adapter.id)

    async def ping(self) -> bool:
        await self._llm.is_sleeping()
        return self._core.is_idle

    def cause_of_death(self) -> str | None:
        is_dead = (self._llm and self._llm.errored) or (
            self._grammars and not self._grammars.is_alive
        )
        return PROCESS_DIED if is_dead else None

    async def shut_down(self) -> None:
        if self._llm:
            if handler := self._llm.output_handler:  # first, or it reports the end as a crash
                handler.cancel()
            # Workers have shared memory to remove. A lone core would only collect its garbage.
            self._llm.shutdown(timeout=0 if self._start.has_forked else _SHUTDOWN_SECONDS)

    def _facts(self) -> EngineFacts:
        model, source = self._config.model_config, self._settings.engine_args["model"]
        task, *other_tasks = tasks_of(model)
        path = self._settings.locate(source)
        return EngineFacts(
            task=task,
            other_tasks=tuple(other_tasks),
            source=path.name if os.path.exists(path) else source,
            context_length=model.max_model_len,
            takes_images=model.is_multimodal_model and task != "transcribe",
            takes_adapters=self._config.lora_config is not None,
            max_lora_rank=self._args.max_lora_rank,
            demand=self._demand,
            max_running=self._config.scheduler_config.max_num_seqs * self._args.data_parallel_size,
        )

    def _lora_request(self, adapter: Adapter) -> Any:
        # vLLM keys cached prefixes by name, so each state of the files needs its own.
        # Other machines cannot see the private copy.
        folder = adapter.files.folder if spans_machines(self._args) else adapter.folder
        name = f"{adapter.name}@{adapter.id}@{adapter.fingerprint}"
        return LoRARequest(name, adapter.id, str(folder))

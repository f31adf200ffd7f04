"""The `Engine` seam on vLLM's `AsyncLLM`."""

import asyncio
import gc
import importlib
import logging
import os
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import msgspec
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.lora.request import LoRARequest
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM

from triton_vllm_protocol.errors import InternalError
from triton_vllm_protocol.events import Tokens
from triton_vllm_protocol.requests import Embed, Generate, Http, Request, Tokenize
from triton_vllm_protocol.tasks import ROUTES
from triton_vllm_server.config.placement import Placement
from triton_vllm_server.config.settings import Settings, SettingsError
from triton_vllm_server.engine.arguments import build_arguments, spans_machines
from triton_vllm_server.engine.checkpoint.adapter_shapes import check_adapter
from triton_vllm_server.engine.checkpoint.carried import Carried
from triton_vllm_server.engine.checkpoint.identity import (
    checkpoint_state,
    model_fingerprint,
    naming_an_unknown_architecture,
)
from triton_vllm_server.engine.checkpoint.lora_modules import check_all_modules_are_used
from triton_vllm_server.engine.core_start import with_the_cores_cause
from triton_vllm_server.engine.errors import translate
from triton_vllm_server.engine.forking import choose_core_start
from triton_vllm_server.engine.generation.embed import embed
from triton_vllm_server.engine.generation.front_end import unburden
from triton_vllm_server.engine.generation.generate import generate
from triton_vllm_server.engine.generation.grammars import Grammars
from triton_vllm_server.engine.generation.prompts import ADAPTERS_TEMPLATE, Prompts
from triton_vllm_server.engine.interface import PROCESS_DIED, Adapter, EngineFacts, Job
from triton_vllm_server.engine.memory import plan_memory
from triton_vllm_server.engine.offload.turns import LoopTurns
from triton_vllm_server.engine.offload.work import (
    HEAVY_BYTES,
    USUAL_THRESHOLDS,
    aside,
    mark_heavy,
    working_for,
)
from triton_vllm_server.engine.parsers.choice import choose_parsers
from triton_vllm_server.engine.scheduling.scheduler import install_scheduler
from triton_vllm_server.engine.speech.replies import answer_recording
from triton_vllm_server.engine.speech.transcriber import Transcriber
from triton_vllm_server.engine.stat_logger import StatLogger
from triton_vllm_server.engine.stats import Stats
from triton_vllm_server.engine.tasks import check_loaded, tasks_of

if TYPE_CHECKING:
    from triton_vllm_server.engine.http.app import HttpApp

_log = logging.getLogger(__name__)

_SHUTDOWN_SECONDS = 5.0
_CONTEXT = UsageContext.OPENAI_API_SERVER  # for the default batch sizes of `vllm serve`


class VllmEngine:
    def __init__(self, settings: Settings, placement: Placement, stats: Stats) -> None:
        self._settings = settings
        self._placement = placement
        self._stats = stats
        self._llm: Any = None
        self._grammars: Grammars | None = None
        self._turns = LoopTurns()
        self._http: asyncio.Task[HttpApp] | None = None

    async def describe(self) -> EngineFacts:
        with naming_an_unknown_architecture():
            self._args = build_arguments(self._settings, self._placement)
            choose_parsers(self._args, self._settings.engine_args)
            self._config = AsyncEngineArgs.from_cli_args(self._args).create_engine_config(_CONTEXT)
        self._carried = Carried.adopt(self._config, self._settings.engine_args)
        install_scheduler(self._config, fair="scheduling_policy" not in self._settings.engine_args)
        self._memory = plan_memory(self._config, self._settings, self._placement)
        return self._facts()

    async def load(self) -> EngineFacts:
        gc.set_threshold(*USUAL_THRESHOLDS)  # a forked core inherits them
        self._is_forked = choose_core_start(self._config)
        files = checkpoint_state(self._config.model_config)
        if "generate" in self._facts().tasks:
            self._grammars = Grammars(self._config, self._settings)
        with with_the_cores_cause():
            self._llm = AsyncLLM.from_vllm_config(self._config, usage_context=_CONTEXT)
        self._llm.logger_manager.stat_loggers = [StatLogger(self._stats)]
        unburden(self._llm, self._grammars)
        self._prompts = Prompts(self._llm, self._args, self._settings)
        facts = self._facts()  # again, since vLLM may have fitted the context to the memory
        check_loaded(facts.task, await self._llm.get_supported_tasks())
        if "transcribe" in facts.tasks:
            self._transcriber = Transcriber(self._llm, self._settings)
        model, template = self._config.model_config, self._prompts.template_text
        fingerprint = model_fingerprint(model, self._settings, template, asdict(self._carried))
        if checkpoint_state(model) != files:
            raise InternalError("its files changed while it loaded")
        await self._llm.reset_mm_cache()  # of the profiling run's pictures
        gc.freeze()  # or every full collection would walk the tokenizer and the configuration
        return replace(facts, fingerprint=fingerprint)

    async def run(self, job: Job, request: Request, adapter: Adapter | None) -> None:
        lora = self._lora_request(adapter) if adapter else None
        ADAPTERS_TEMPLATE.set(adapter.chat_template if adapter else None)
        try:
            with working_for(job.caller, job.size):
                await self._answer(job, request, lora)
        except Exception as error:
            raise translate(error, self._args, engine_died=self._llm.errored) from None

    async def _answer(self, job: Job, request: Request, lora: Any) -> None:
        if isinstance(request, Http) and ROUTES[request.path] == "transcribe":
            return await answer_recording(self._transcriber, job, request, lora)
        app = await self._http_app() if isinstance(request, Http) else None
        await self._turns.take(job.caller)
        if isinstance(request, Http):
            assert app
            return await app.call(job, request, lora)
        if _prompt_size(request) > HEAVY_BYTES:
            mark_heavy()
        if isinstance(request, Generate):
            parts = (self._llm, self._prompts, self._settings, self._carried.generation)
            return await generate(*parts, job, request, lora)
        if isinstance(request, Embed):
            return await embed(
                self._llm, self._prompts, self._carried.sentences, job, request, lora
            )
        prompt = await aside(self._prompts.render_unbounded(request))
        return job.emit(Tokens(job.id, prompt["prompt_token_ids"], self._prompts.text_of(prompt)))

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
        return not self._llm.output_processor.has_unfinished_requests()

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
            self._llm.shutdown(timeout=0 if self._is_forked else _SHUTDOWN_SECONDS)

    def _facts(self) -> EngineFacts:
        model, source = self._config.model_config, self._args.model
        task, *other_tasks = tasks_of(model)
        return EngineFacts(
            task=task,
            other_tasks=tuple(other_tasks),
            source=os.path.basename(source.rstrip("/")) if os.path.exists(source) else source,
            context_length=model.max_model_len,
            takes_images=model.is_multimodal_model and task != "transcribe",
            takes_adapters=self._config.lora_config is not None,
            max_lora_rank=self._args.max_lora_rank,
            memory=self._memory,
        )

    def _lora_request(self, adapter: Adapter) -> Any:
        # vLLM keys cached prefixes by name, so each state of the files needs its own.
        # Other machines cannot see the private copy.
        folder = adapter.files.folder if spans_machines(self._args) else adapter.folder
        return LoRARequest(f"{adapter.name}@{adapter.id}", adapter.id, str(folder))

    async def _http_app(self) -> "HttpApp":
        """Built on first use: a server without a gateway never pays for it."""
        if self._http is None:
            self._http = asyncio.create_task(self._build_http_app())
        return self._http.result() if self._http.done() else await asyncio.shield(self._http)

    async def _build_http_app(self) -> "HttpApp":
        try:
            module = await asyncio.to_thread(importlib.import_module, f"{__package__}.http.app")
            parts = (self._llm, self._args, self._settings, self._carried)
            app: HttpApp = await module.HttpApp.create(*parts)
        except Exception as error:
            self._http = None  # the next request tries again
            _log.exception("the HTTP routes could not be set up")
            raise InternalError(f"the HTTP routes could not be set up: {error}") from None
        return app


def _prompt_size(request: Generate | Embed | Tokenize) -> int:
    if isinstance(request, Embed):
        return len(request.input)
    return len(request.text or msgspec.msgpack.encode(request.messages))

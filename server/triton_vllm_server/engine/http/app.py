"""vLLM's own HTTP handlers, called in-process on the model's engine."""

import asyncio
import functools
from argparse import Namespace
from collections.abc import Collection
from dataclasses import replace
from importlib import import_module
from types import SimpleNamespace
from typing import Any, Final, get_type_hints

from triton_vllm_protocol.requests import Http
from triton_vllm_protocol.tasks import ROUTES, TASKS
from triton_vllm_server.config.settings import Settings
from triton_vllm_server.engine.checkpoint.carried import Carried
from triton_vllm_server.engine.errors import name_settings
from triton_vllm_server.engine.generation.limits import no_room_to_answer
from triton_vllm_server.engine.generation.pictures import decode_pictures
from triton_vllm_server.engine.http import counting
from triton_vllm_server.engine.http.body import plan_request
from triton_vllm_server.engine.http.call import CURRENT_CALL, HttpCall
from triton_vllm_server.engine.http.engine_client import RelayEngine
from triton_vllm_server.engine.http.large_replies import write_in_pieces
from triton_vllm_server.engine.interface import Job
from triton_vllm_server.engine.offload.work import (
    HEAVY_BYTES,
    aside,
    from_any_thread,
    in_thread,
    mark_heavy,
)
from triton_vllm_server.engine.tasks import tasks_of

_ROUTERS: Final = {
    "generate": ("openai.completion", "openai.chat_completion", "openai.responses", "anthropic"),
    "embed": ("pooling.embed",),
    "rerank": ("pooling.scoring",),
    "classify": ("pooling.classify",),
    "pool": ("pooling.pooling",),
}
_OWN_ROUTERS: Final = {"generate": counting.router}
_WIND_DOWN_SECONDS: Final = 5
# A handler's own reckoning for a full context, since a caller's 0 never gets this far.
_NO_ROOM: Final = "max_tokens must be at least 1, got 0"


class HttpApp:
    def __init__(self, app: Any, llm: Any, limits: Settings, carried: Carried) -> None:
        self._carried = carried
        self._app = app
        self._llm = llm
        self._limits = limits
        self._fields = {route.path: _fields_of(route) for route in app.router.routes}
        self._running: set[asyncio.Task[None]] = set()

    @classmethod
    async def create(
        cls, llm: Any, args: Namespace, limits: Settings, carried: Carried
    ) -> "HttpApp":
        tasks = tasks_of(llm.model_config)
        app, init_app_state = await asyncio.to_thread(build_app, tasks)
        engine = RelayEngine(llm, limits, carried.generation)
        write_in_pieces()
        await init_app_state(engine, app.state, args, await llm.get_supported_tasks())
        engine.completions = getattr(app.state, "openai_serving_completion", None)
        app.state.server = SimpleNamespace(should_exit=False)  # set when the engine dies
        # The backend has already chosen the model and the adapter, and knows what to call them.
        models = app.state.openai_serving_models
        models.is_base_model = lambda name: True
        models.model_name = lambda lora=None: CURRENT_CALL.get().request.reply_model
        if "generate" in tasks:
            counting.lift_the_limit_for_counts()
            _pass_chat_fields(app.state.anthropic_serving_messages)
            _leave_bos_to_the_template()
        return cls(app, llm, limits, carried)

    async def call(self, job: Job, request: Http, lora: Any) -> None:
        model = (self._app.state.args, self._llm, self._carried.sentences)
        inputs = (request, self._limits, *model, self._fields[request.path])
        if len(request.body) <= HEAVY_BYTES:
            plan = plan_request(*inputs)
        else:
            plan = await in_thread(plan_request, *inputs)
        if plan.pictures:  # vLLM's own decoder takes any format and far larger sizes
            await decode_pictures(plan.pictures, self._limits)
        if plan.is_heavy:
            mark_heavy()
            job.emit = from_any_thread(job.emit)
        await aside(self._answer(HttpCall(job, request, plan, lora)))

    async def _answer(self, call: HttpCall) -> None:
        # Cancelling the app would leave a whole request running in the engine. Hanging up ends it.
        running = asyncio.create_task(self._run(call))
        self._running.add(running)
        running.add_done_callback(self._running.discard)
        try:
            await asyncio.shield(running)
        except asyncio.CancelledError:
            call.hang_up()
            await asyncio.wait([running], timeout=_WIND_DOWN_SECONDS)
            raise
        call.reword_refusal(self._in_our_terms)
        await call.finish(engine_dead=self._llm.errored)

    def _in_our_terms(self, refusal: str) -> str:
        if _NO_ROOM in refusal:
            raise no_room_to_answer(self._llm.model_config.max_model_len)
        return name_settings(refusal, self._app.state.args)

    async def _run(self, call: HttpCall) -> None:
        CURRENT_CALL.set(call)
        try:
            await self._app(call.scope(), call.receive, call.send)
        except Exception as error:
            call.crashed(error)


def _fields_of(route: Any) -> frozenset[str]:
    """Those of the route's body. It ignores any other in silence."""
    return frozenset(getattr(get_type_hints(route.endpoint).get("request"), "model_fields", ()))


def _pass_chat_fields(messages: Any) -> None:
    create = messages.create_chat_completion

    def create_with_fields(request: Any, *rest: Any) -> Any:
        return create(request.model_copy(update=CURRENT_CALL.get().plan.chat_fields), *rest)

    messages.create_chat_completion = create_with_fields


@functools.cache
def _leave_bos_to_the_template() -> None:
    """As in a chat. vLLM lets the tokenizer add a second one to the prompt of a response."""
    from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

    build = ResponsesRequest.build_tok_params
    ResponsesRequest.build_tok_params = lambda *args: replace(
        build(*args), add_special_tokens=False
    )


def import_routers() -> None:
    """For the warm parent."""
    build_app(TASKS)


def build_app(tasks: Collection[str]) -> tuple[Any, Any]:
    """An app with only the allowed routes, and none of `vllm serve`'s middleware.

    The imports take seconds, so this runs in a thread.
    """
    from fastapi import FastAPI
    from vllm.entrypoints.launchers.api_server.app_state import init_app_state
    from vllm.entrypoints.serve.exception_handling.register import init_exception_handler

    app = FastAPI(openapi_url=None)
    packages = ["serve.tokenize", *(each for task in tasks for each in _ROUTERS.get(task, ()))]
    routers = [import_module(f"vllm.entrypoints.{each}.api_router").router for each in packages]
    for router in (*routers, *(_OWN_ROUTERS[task] for task in tasks if task in _OWN_ROUTERS)):
        app.router.routes += [route for route in router.routes if route.path in ROUTES]
    init_exception_handler(app)
    return app, init_app_state

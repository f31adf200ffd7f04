"""Counts a request's tokens without answering it. vLLM has a route only for Anthropic's form."""

import functools
from dataclasses import replace
from typing import Any, Final

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

from triton_vllm_protocol.tasks import COUNT_MESSAGES, COUNT_RESPONSE
from triton_vllm_server.engine.http.call import CURRENT_CALL

router: Final = APIRouter()


async def count_input(request: ResponsesRequest, raw_request: Request) -> Any:
    renderer = raw_request.app.state.online_renderer
    if not hasattr(renderer, "render_responses"):
        raise ValueError(f"{COUNT_RESPONSE} needs a newer vLLM than this server has")
    rendered = await renderer.render_responses(request)
    if error := getattr(rendered, "error", None):
        return JSONResponse(rendered.model_dump(), error.code)
    count = len(rendered.engine_input["prompt_token_ids"])
    return JSONResponse({"object": "response.input_tokens", "input_tokens": count})


router.add_api_route(COUNT_RESPONSE, count_input, methods=["POST"])


@functools.cache
def lift_the_limit_for_counts() -> None:
    """An agent counts to learn by how much its conversation has outgrown the context."""
    for form in (ChatCompletionRequest, ResponsesRequest):
        form.build_tok_params = functools.partialmethod(_build_params, form.build_tok_params)


def _build_params(request: Any, build: Any, model: Any) -> Any:
    params = build(request, model)
    is_count = CURRENT_CALL.get().request.path in (COUNT_MESSAGES, COUNT_RESPONSE)
    return replace(params, max_total_tokens=None) if is_count else params

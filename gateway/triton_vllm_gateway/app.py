"""The ASGI app: every API's routes, and the pages that describe them."""

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from triton_vllm_client import Client
from triton_vllm_gateway.catalog import Catalog
from triton_vllm_gateway.dialects.anthropic import AnthropicApi
from triton_vllm_gateway.dialects.fastchat.worker import FastChatWorker
from triton_vllm_gateway.dialects.openai import OpenAIApi
from triton_vllm_gateway.dialects.tensorrt_llm import TensorRTApi
from triton_vllm_gateway.http.routing import create_router
from triton_vllm_gateway.monitoring import MonitoringApi
from triton_vllm_gateway.openapi import describe
from triton_vllm_gateway.settings import GatewaySettings


def create_app(client: Client, settings: GatewaySettings) -> tuple[ASGIApp, FastChatWorker]:
    """The app, and its worker for whoever registers that with a FastChat controller."""
    parts = (client, Catalog(client, settings), settings)
    worker = FastChatWorker(*parts)
    sections = {
        "OpenAI": OpenAIApi(*parts).operations(),
        "Anthropic": AnthropicApi(*parts).operations(),
        "TensorRT-LLM": TensorRTApi(*parts).operations(),
        "FastChat worker": worker.operations(),
        "Monitoring": MonitoringApi(*parts).operations(),
    }
    operations = [operation for section in sections.values() for operation in section]
    app: ASGIApp = create_router(operations + describe(sections, bool(settings.api_keys)), settings)
    if settings.cors_origins:
        allowed, exposed = ("GET", "POST"), ("retry-after", "x-request-id")
        app = CORSMiddleware(app, settings.cors_origins, allowed, ["*"], expose_headers=exposed)
    return app, worker

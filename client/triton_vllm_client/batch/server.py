"""Reaching the server, and checking that it can do the job before any file is touched."""

import asyncio
from argparse import Namespace
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Final

from triton_vllm_client import Client, ModelStatus, Retry, TritonVLLMError, UnavailableError
from triton_vllm_client.batch.errors import JobError
from triton_vllm_client.batch.local_server import local_server
from triton_vllm_client.batch.settings import Settings
from triton_vllm_client.connection_flags import connection_options
from triton_vllm_protocol.values import brief, suggest

DEFAULT_URL: Final = "localhost:8001"
_REACH_SECONDS: Final = 8.0


@asynccontextmanager
async def connect(
    args: Namespace, settings: Settings
) -> AsyncIterator[tuple[Client, ModelStatus | None]]:
    """The status is None for a server that has none to give, such as NVIDIA's own backend."""
    async with AsyncExitStack() as stack:
        url = args.url or DEFAULT_URL
        try:
            options = connection_options(args)
            if args.local is not None:
                url = await stack.enter_async_context(local_server(args.local, args.local_args))
            # The job does its own waiting, where it can be seen and can isolate a deadly row.
            client = Client(url, model=settings.model, retry=Retry(max_wait=0), **options)
        except TritonVLLMError as error:
            raise JobError(error.message) from error
        await stack.enter_async_context(client)
        status = await _reach(client, url)
        if status:
            _check_fit(status, settings)
        yield client, status


async def _reach(client: Client, url: str) -> ModelStatus | None:
    try:
        status = await asyncio.wait_for(client.status(), _REACH_SECONDS)
    except (UnavailableError, TimeoutError) as error:
        cause = error.message if isinstance(error, UnavailableError) else f"{url} does not answer"
        raise JobError(
            f"{cause}\n"
            "Start a server with `llm-server`, add --local for a private one, or give its -u URL."
        ) from error
    except TritonVLLMError as error:
        raise JobError(error.message) from error
    return status if status.source else None


def _check_fit(status: ModelStatus, settings: Settings) -> None:
    if settings.embed and status.task != "embed":
        raise JobError(f"--embed needs an embedding model, and {status.source} generates text")
    if status.task == "embed" and not settings.embed:
        raise JobError(f"{status.source} is an embedding model; pass --embed")
    for adapter in filter(None, settings.lora_name):
        if adapter not in status.adapters + status.broken_adapters:
            known = ", ".join(status.adapters) or "none"
            hint = suggest(adapter, status.adapters)
            raise JobError(f"the model has no adapter {brief(adapter)} (it has {known}){hint}")

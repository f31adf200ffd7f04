"""Reaching or starting the server, and checking that it can do the job."""

import asyncio
import re
import subprocess
import sys
from argparse import Namespace
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Final

from triton_vllm_client import (
    Client,
    ModelStatus,
    Retry,
    RetryReport,
    TritonVLLMError,
    UnavailableError,
)
from triton_vllm_client.batch.errors import JobError
from triton_vllm_client.batch.settings import JobSettings
from triton_vllm_client.connection_flags import connection_options
from triton_vllm_protocol.values import brief, suggest

DEFAULT_URL: Final = "localhost:8001"
_REACH_SECONDS: Final = 8.0
_READY = re.compile(rb"llm-server is ready: grpc=(\S+)")
_LOCAL_FLAGS: Final = ("--grpc-port=0", "--http-port=off", "--metrics-port=off")
_STOP_SECONDS: Final = 60


@asynccontextmanager
async def connect(
    args: Namespace,
    settings: JobSettings,
    retry: Retry,
    on_retry: Callable[[RetryReport], None] | None = None,
) -> AsyncIterator[tuple[Client, ModelStatus | None]]:
    """The status is None for a server that has none to give, such as NVIDIA's own backend."""
    async with AsyncExitStack() as stack:
        url = args.url or DEFAULT_URL
        try:
            options = connection_options(args)
            if args.local is not None:
                url = await stack.enter_async_context(_local_server(args.local, args.local_args))
            client = Client(url, model=settings.model, retry=retry, on_retry=on_retry, **options)
        except TritonVLLMError as error:
            raise JobError(error.message) from error
        await stack.enter_async_context(client)
        status = await _reach(client, url)
        if status:
            _check_fit(status, settings)
        yield client, status


@asynccontextmanager
async def _local_server(model: str, more_flags: Sequence[str]) -> AsyncIterator[str]:
    """Yield a private server's address. It stops when its input closes, even if we are killed."""
    flags = [*_LOCAL_FLAGS, "--drain-timeout=0", "--stop-on-stdin-eof"]
    flags += [f"--model={model}", *more_flags] if model else more_flags
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "triton_vllm_server.launcher", *flags),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,  # Ctrl-C is ours to handle: the rows are saved first
    )
    assert process.stdin and process.stdout
    try:
        while not (ready := _READY.match(line := await process.stdout.readline())):
            if not line:
                raise JobError("the private server did not start; its reason is above")
        yield ready[1].decode()
    finally:
        process.stdin.close()
        try:
            await asyncio.wait_for(process.communicate(), _STOP_SECONDS)
        except TimeoutError:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()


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


def _check_fit(status: ModelStatus, settings: JobSettings) -> None:
    if settings.embed and status.task != "embed":
        raise JobError(f"--embed needs an embedding model, and {status.source} generates text")
    if status.task == "embed" and not settings.embed:
        raise JobError(f"{status.source} is an embedding model; pass --embed")
    for adapter in filter(None, settings.lora_name):
        if adapter not in status.adapters + status.broken_adapters:
            known = ", ".join(status.adapters) or "none"
            hint = suggest(adapter, status.adapters)
            raise JobError(f"the model has no adapter {brief(adapter)} (it has {known}){hint}")

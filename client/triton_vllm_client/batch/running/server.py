"""Reaching or starting the server, and checking that it can do the job."""

import asyncio
import re
import subprocess
import sys
from argparse import Namespace
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Final, TypeVar

from triton_vllm_client import (
    Client,
    ModelStatus,
    Retry,
    RetryReport,
    TritonVLLMError,
    UnavailableError,
)
from triton_vllm_client.batch.errors import JobError, NoServerError
from triton_vllm_client.batch.settings import JobSettings
from triton_vllm_client.batch.tasks import TASKS
from triton_vllm_client.connection_flags import connection_options
from triton_vllm_protocol.errors import Reason
from triton_vllm_protocol.values import brief, suggest

_T = TypeVar("_T")
DEFAULT_URL: Final = "localhost:8001"
_REACH_SECONDS: Final = 8.0
_READY = re.compile(rb"llm-server is ready: grpc=(\S+)")
_LOCAL_FLAGS: Final = ("--grpc-port=0", "--http-port=off", "--metrics-port=off")
_STOP_SECONDS: Final = 60


@asynccontextmanager
async def connect(
    args: Namespace, retry: Retry, model: str, on_retry: Callable[[RetryReport], None]
) -> AsyncIterator[Client]:
    async with AsyncExitStack() as stack:
        url, model = args.url or DEFAULT_URL, model or JobSettings().model
        try:
            options = connection_options(args)
            if args.local is not None:
                url = await stack.enter_async_context(_local_server(args.local, args.local_args))
            if args.model is None and model == JobSettings().model:
                async with Client(url, retry=retry, **options) as scout:
                    model = await _default_model(scout, model, args)
            client = Client(url, model=model, retry=retry, on_retry=on_retry, **options)
        except TritonVLLMError as error:
            raise JobError(error.message) from error
        yield await stack.enter_async_context(client)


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


async def _default_model(client: Client, usual: str, args: Namespace) -> str:
    """A server without the usual name may have just one model for the job's task."""
    needs = next((TASKS[n] for n in TASKS if getattr(args, n, None)), TASKS["generate"]).needs
    try:
        if usual in await reach(client.models()):
            return usual
        models = await reach(language_models(client))
    except NoServerError:
        raise
    except JobError:  # the list may be closed to this caller
        return usual
    models = [each for each in models if not each.is_alias]
    fitting = [each for each in models if each.task == needs] or models
    return fitting[0].name if len(fitting) == 1 else usual


async def language_models(client: Client) -> list[ModelStatus]:
    async def status(name: str) -> ModelStatus | None:
        try:
            return await client.status(name)
        except TritonVLLMError as error:
            if error.reason != Reason.NOT_A_LANGUAGE_MODEL:
                raise
            return None

    names = await client.models()
    statuses = zip(names, await asyncio.gather(*map(status, names)), strict=True)
    # An ensemble can pass on the status of its step.
    return [each for name, each in statuses if each and each.name == name and not each.removed]


async def reach(question: Awaitable[_T]) -> _T:
    """The answer to a job's first question."""
    try:
        return await asyncio.wait_for(question, _REACH_SECONDS)
    except TimeoutError as error:
        raise NoServerError(f"the server gave no answer in {_REACH_SECONDS:g} s") from error
    except UnavailableError as error:
        raise NoServerError(error.message) from error
    except TritonVLLMError as error:
        raise JobError(error.message) from error


async def check_model(client: Client, settings: JobSettings) -> ModelStatus | None:
    """The status is None for a server that has none to give, such as NVIDIA's own backend."""
    status = await reach(client.status())
    if status.removed:
        raise JobError(f"the model {status.name!r} has been removed from the server")
    if not status.source:
        return None
    _check_task(status, settings)
    for adapter in filter(None, settings.lora_name):
        if adapter not in status.adapters + status.broken_adapters:
            known = ", ".join(status.adapters) or "none"
            hint = suggest(adapter, status.adapters)
            raise JobError(f"the model has no adapter {brief(adapter)} (it has {known}){hint}")
    return status


def _check_task(status: ModelStatus, settings: JobSettings) -> None:
    task = settings.task
    if task.needs in status.tasks:
        return
    fitting = next((name for name in TASKS if TASKS[name].needs == status.task), None)
    served = f"{status.source} is " + (TASKS[fitting].model if fitting else "not one")
    if task.call:
        raise JobError(f"--{settings.task_name} needs {task.model}, and {served}")
    if fitting:
        raise JobError(f"{served}; pass --{fitting}")

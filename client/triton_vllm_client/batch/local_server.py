"""`--local`: a private `llm-server` that lives exactly as long as the job."""

import asyncio
import re
import subprocess
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Final

from triton_vllm_client.batch.errors import JobError

_READY = re.compile(rb"llm-server is ready: grpc=(\S+)")
_FLAGS: Final = ("--grpc-port=0", "--http-port=off", "--metrics-port=off", "--drain-timeout=0")
_STOP_SECONDS: Final = 60


@asynccontextmanager
async def local_server(model: str, more_flags: Sequence[str]) -> AsyncIterator[str]:
    """Yield its address. It watches its standard input, so it stops even if we are killed."""
    flags = [*_FLAGS, "--stop-on-stdin-eof", *([f"--model={model}"] if model else []), *more_flags]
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

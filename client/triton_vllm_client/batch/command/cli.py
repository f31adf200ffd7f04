"""The entry point: flags, signals, the verdict and the exit status."""

import signal
import sys
from argparse import Namespace
from collections.abc import Coroutine
from types import FrameType
from typing import Any, Final

from triton_vllm_client.batch.command.flags import parse_flags
from triton_vllm_client.batch.errors import JobError, NoServerError
from triton_vllm_client.batch.screens import prepare_streams, say, write

_STOP_SIGNALS: Final = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_NO_SERVER: Final = (
    "\nStart a server with `llm-server`, add --local for a private one, or give its -u URL."
)


def main(argv: list[str] | None = None) -> int:
    prepare_streams()
    args = parse_flags(argv)
    signals: list[int] = []
    status = 1
    try:
        status = 0 if (_chat(args) if args.repl else _run(args, signals)) else 1
    except JobError as error:
        say(f"llm-client: {error}" + _NO_SERVER * isinstance(error, NoServerError))
    except BrokenPipeError:  # whoever read the results has seen enough
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        status = 128 + (signals[0] if signals else signal.SIGINT)
    verdict = "FAIL: vLLM example\n" if status else "PASS: vLLM example\n"
    if not args.repl:
        write(sys.stderr if _prints_data(args) else sys.stdout, verdict)
    return status


def _chat(args: Namespace) -> bool:
    from triton_vllm_client.batch.command.repl import chat

    return chat(args)


def _prints_data(args: Namespace) -> bool:
    from triton_vllm_client.batch.writing.results_file import standard_stream

    on_stdout = args.results_file and standard_stream(args.results_file) == 1
    return bool(on_stdout or args.prompt is not None)


def _run(args: Namespace, signals: list[int]) -> bool:
    import asyncio

    from triton_vllm_client.batch.command.run import run_command

    work: asyncio.Task[None] | None = None

    def stop(number: int, _: FrameType | None) -> None:
        signals.append(number)
        # A second Ctrl-C ends the process where it stands, which the journal survives too.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        if work is None or work.done():
            raise KeyboardInterrupt
        if len(signals) == 1:
            work.get_loop().call_soon_threadsafe(work.cancel)

    for number in _STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, stop)
    try:
        from uvloop import new_event_loop
    except ImportError:
        from asyncio import new_event_loop  # type: ignore[assignment]

    def run(coroutine: Coroutine[Any, Any, None]) -> None:
        nonlocal work
        with asyncio.Runner(loop_factory=new_event_loop) as runner:
            loop = runner.get_loop()
            work = loop.create_task(coroutine)
            try:
                loop.run_until_complete(work)
            except asyncio.CancelledError:
                raise KeyboardInterrupt from None

    return run_command(args, run)

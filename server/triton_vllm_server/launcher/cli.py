"""The `llm-server` command. Each job imports only what it needs, so that probes start quickly."""

import signal
import sys
from collections.abc import Sequence

from triton_vllm_server.launcher.console import LaunchError, say, write
from triton_vllm_server.launcher.options import Options, parse
from triton_vllm_server.launcher.runtime import machine


def main(argv: Sequence[str] | None = None) -> int:
    options = parse(sys.argv[1:] if argv is None else argv)
    # Until there is a server to drain, SIGTERM unwinds as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return _run(options)
    except LaunchError as error:
        say(str(error))
    except OSError as error:
        say(machine.explain(error))
    except KeyboardInterrupt:
        say("interrupted")
        return 130
    return 1


def _run(options: Options) -> int:
    if options.check:
        from triton_vllm_server.launcher.check import check

        return check(options)
    if sys.platform != "linux":
        machine.check_platform()
    if options.plan:
        from triton_vllm_server.launcher.plan import plan

        return plan(options)
    if options.setup:
        from triton_vllm_server.config.kernel_cache import compiling_kernels
        from triton_vllm_server.launcher.runtime.choose import choose_runtime

        with compiling_kernels(python := choose_runtime(options).python):
            write(str(python), sys.stdout)
        return 0
    from triton_vllm_server.launcher.serve import serve

    serve(options)
    return 0

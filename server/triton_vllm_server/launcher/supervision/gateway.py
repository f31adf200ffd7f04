"""The `llm-gateway` beside Triton. It is a process: the server never imports it."""

import math
import os
import sys
from collections import deque
from collections.abc import Sequence

from triton_vllm_server.launcher.console import write
from triton_vllm_server.launcher.options import Options
from triton_vllm_server.launcher.ports import ListenAddress
from triton_vllm_server.launcher.supervision.probe import GrpcTarget
from triton_vllm_server.launcher.supervision.processes import ChildProcess, ProcessGroups


def gateway_command(options: Options, address: ListenAddress, triton: GrpcTarget) -> list[str]:
    flags = {
        "--url": triton.url,
        "--host": address.host,
        "--port": str(address.port),
        "--shutdown-timeout": str(math.ceil(options.drain_timeout)),
        "--tls-ca": triton.ca,
        "--tls-cert": triton.cert,
        "--tls-key": triton.key,
        "--tls-server-name": triton.server_name,
    }
    return [
        *(sys.executable, "-P", "-m", "triton_vllm_gateway"),
        *(["--tls"] if triton.tls else []),
        *(f"{flag}={value}" for flag, value in flags.items() if value),
        *(f"--metadata={key}={value}" for key, value in triton.metadata),
        *(f"--allowed-host={name}" for name in options.allowed_host),
        *options.gateway_args,
    ]


def page_url(options: Options, address: ListenAddress) -> str:
    is_secure = any(each.partition("=")[0] == "--https-cert" for each in options.gateway_args)
    return f"{'https' if is_secure else 'http'}://{address.reachable}/"


class Gateway(ChildProcess):
    name = "the gateway"

    def __init__(
        self, command: Sequence[str], port: int, groups: ProcessGroups, *, verbose: bool
    ) -> None:
        self.ready = False
        self._port, self._verbose = port, verbose
        self._last_lines: deque[str] = deque(maxlen=2)
        super().__init__(command, os.environ, groups, self._add_line)

    def fault(self) -> str | None:
        self.ready = self.ready or self._port in self.listening_ports()
        return self.exit_reason()

    def diagnosis(self, fault: str) -> str:
        lines = [f"the gateway {fault} before it was ready:", *self._last_lines]
        return "\n".join([*lines, "Check --gateway-args against llm-gateway --help."])

    def _add_line(self, line: str) -> None:
        self._last_lines.append(line)
        if self.ready or self._verbose:
            write(line, sys.stderr)

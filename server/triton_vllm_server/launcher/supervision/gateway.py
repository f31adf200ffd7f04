"""The `llm-gateway` beside Triton. It is a process: the server never imports it."""

import math
import os
import sys
from collections import deque
from collections.abc import Mapping, Sequence

from triton_vllm_server.launcher.console import write
from triton_vllm_server.launcher.options import Options
from triton_vllm_server.launcher.ports import ListenAddress
from triton_vllm_server.launcher.supervision.probe import GrpcTarget
from triton_vllm_server.launcher.supervision.processes import ChildProcess, ProcessGroups


def gateway_command(
    options: Options, addresses: Mapping[str, ListenAddress], triton: GrpcTarget
) -> list[str]:
    address, door = addresses["gateway"], addresses.get("gateway-grpc")
    drain = None if "--shutdown-timeout" in options.gateway_flags else options.drain_timeout
    flags = {
        "--url": triton.url,
        "--host": address.host,
        "--port": str(address.port),
        "--grpc-port": str(door.port) if door else "off",
        "--config": options.config,
        "--shutdown-timeout": None if drain is None else str(math.ceil(drain)),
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
    is_secure = "--https-cert" in options.gateway_flags
    return f"{'https' if is_secure else 'http'}://{address.reachable}/"


class Gateway(ChildProcess):
    name = "the gateway"

    def __init__(
        self, command: Sequence[str], ports: set[int], groups: ProcessGroups, *, verbose: bool
    ) -> None:
        self.ready = False
        self._ports, self._verbose = ports, verbose
        self._last_lines: deque[str] = deque(maxlen=2)
        super().__init__(command, os.environ, groups, self._add_line)

    def fault(self) -> str | None:
        self.ready = self.ready or self._ports <= set(self.listening_ports())
        return self.exit_reason()

    def diagnosis(self, fault: str) -> str:
        lines = [f"the gateway {fault} before it was ready:", *self._last_lines]
        return "\n".join(
            [*lines, "Check --gateway-args, or the [gateway] table, against llm-gateway --help."]
        )

    def _add_line(self, line: str) -> None:
        self._last_lines.append(line)
        if self.ready or self._verbose:
            write(line, sys.stderr)

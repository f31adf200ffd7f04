"""Settle the addresses to listen on, before anything slow happens."""

import errno
import ipaddress
import random
import socket
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from triton_vllm_server.launcher.console import LaunchError
from triton_vllm_server.launcher.options import Options

LOOPBACK = "127.0.0.1"
_KERNELS_PORTS = Path("/proc/sys/net/ipv4/ip_local_port_range")
_LOWEST_CHOSEN_PORT = 10_000
_TRIES = 50


@dataclass(frozen=True)
class ListenAddress:
    host: str  # an IP address, once it has been claimed
    port: int

    def __str__(self) -> str:
        return f"{self.bracketed_host}:{self.port}"

    @property
    def bracketed_host(self) -> str:
        return f"[{self.host}]" if ":" in self.host else self.host

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.host).is_loopback

    @property
    def reachable(self) -> "ListenAddress":
        """Where a client on this machine finds it."""
        return ListenAddress(
            {"0.0.0.0": LOOPBACK, "::": "::1"}.get(self.host, self.host), self.port
        )


def claim_addresses(options: Options) -> dict[str, ListenAddress]:
    """The listeners that are on, by name: grpc, http, metrics, gateway, gateway-grpc."""
    host = _resolve(options.host)
    # Triton's HTTP port knows no TLS, and would be a way around it.
    http_host = LOOPBACK if options.tls_cert else host
    gateway_grpc_port = None if options.gateway_port is None else options.gateway_grpc_port
    wanted = {
        "grpc": (host, options.grpc_port),
        "http": (http_host, options.http_port),
        "metrics": (host, options.metrics_port),
        "gateway": (_resolve(options.gateway_host or host), options.gateway_port),
        "gateway-grpc": (_resolve(options.gateway_host or host), gateway_grpc_port),
    }
    on = {
        name: ListenAddress(host, port) for name, (host, port) in wanted.items() if port is not None
    }
    claimed: dict[str, ListenAddress] = {}
    with ExitStack() as held:
        for name in sorted(on, key=lambda name: on[name].port == 0):
            for other, address in claimed.items():
                if address.port == on[name].port:
                    raise LaunchError(
                        f"--{other}-port and --{name}-port are both {address.port}.\nChange one."
                    )
            listener = held.enter_context(bind(name, on[name]))
            claimed[name] = ListenAddress(on[name].host, listener.getsockname()[1])
    return {name: claimed[name] for name in on}


def _resolve(host: str) -> str:
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError):
        raise LaunchError(_not_ours(host)) from None
    return str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0])


def bind(name: str, address: ListenAddress) -> socket.socket:
    # Without SO_REUSEPORT this fails even beside a Triton that would share its port.
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    for port in _unassigned_ports() if address.port == 0 else ():
        with suppress(OSError):
            return socket.create_server((address.host, port), family=family)
    try:
        return socket.create_server((address.host, address.port), family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            problem = f"port {address.port} is in use.\nStop the program that holds it, or"
        elif error.errno == errno.EACCES:
            problem = f"port {address.port} needs privileges.\nGrant them, or"
        else:
            raise LaunchError(_not_ours(address.host)) from None
        raise LaunchError(f"{problem} choose another with --{name}-port.") from None


def _unassigned_ports() -> list[int]:
    """Ports that the kernel gives to nobody. Triton binds only after its models have loaded, and
    by then one of the kernel's own choosing may have gone to an engine's socket."""
    try:
        ports = range(_LOWEST_CHOSEN_PORT, int(_KERNELS_PORTS.read_text().split()[0]))
    except OSError:
        return []
    return random.sample(ports, min(_TRIES, len(ports)))


def _not_ours(host: str) -> str:
    return (
        f"{host} is not an address of this machine.\n"
        "Use 127.0.0.1 for this machine alone, or 0.0.0.0 for every interface."
    )

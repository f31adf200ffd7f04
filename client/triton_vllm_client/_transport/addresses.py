"""From the URLs that a user gives to the servers behind them."""

import asyncio
import ipaddress
import os
import re
import socket
from collections.abc import Sequence
from typing import Final, NamedTuple

from triton_vllm_protocol.values import refusal

DEFAULT_PORT: Final = 8001
_LOOKUP_TIMEOUT: Final = 3.0
_PROXY_VARIABLES: Final = ("grpc_proxy", "https_proxy", "http_proxy")  # those that gRPC reads
_ADDRESS: Final = re.compile(
    r"(?:\[(?P<ipv6>[0-9A-Fa-f:.]{2,45})\]|(?P<name>(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?))"
    r"(?::(?P<port>[0-9]{1,5}))?",
    re.ASCII,
)
_WEB_ADDRESS: Final = re.compile(r"(https?)://([^/]+)(?:/|/v1/?)?")
_USUAL_PORTS: Final = {"": DEFAULT_PORT, "http": 80, "https": 443}


class Address(NamedTuple):
    host: str
    port: int
    scheme: str = ""  # of an HTTP address, which is only asked where its gRPC port is

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Endpoint(NamedTuple):
    """One server."""

    given: Address  # the name for TLS and for proxies that route by it
    target: Address
    proxied: bool = False

    def __str__(self) -> str:
        return str(self.given) if self.given == self.target else f"{self.given} ({self.target})"


def parse_addresses(url: str | Sequence[str]) -> list[Address]:
    entries = [url] if isinstance(url, str) else url
    if not isinstance(entries, Sequence) or not all(isinstance(each, str) for each in entries):
        raise refusal("url", "HOST:PORT, or a list of them", url)
    return list(dict.fromkeys(_parse(part.strip()) for part in ",".join(entries).split(",")))


def _parse(text: str) -> Address:
    scheme, place = web.groups() if (web := _WEB_ADDRESS.fullmatch(text)) else ("", text)
    match = _ADDRESS.fullmatch(place)
    port = int(match["port"] or _USUAL_PORTS[scheme]) if match else 0
    if not match or not 0 < port < 65536 or (match["ipv6"] and _as_ip(match["ipv6"]) is None):
        hint = ", without a scheme" if "://" in text else ""
        raise refusal("url", f"the HOST:PORT of Triton's gRPC service{hint}", text)
    return Address(match["ipv6"] or match["name"], port, scheme)


async def resolve(address: Address, known: list[Endpoint]) -> list[Endpoint]:
    """While a look-up fails, a name keeps the servers that it had."""
    hosts = [address.host] if _as_ip(address.host) else await _look_up(address)
    return endpoints_of(address, hosts) if hosts or not known else known


def endpoints_of(address: Address, hosts: Sequence[str]) -> list[Endpoint]:
    """Group the IP addresses of a name into servers."""
    local = bool(hosts) and all((ip := _as_ip(host)) and ip.is_loopback for host in hosts)
    if not local and _goes_through_proxy(address):
        return [Endpoint(address, address, proxied=True)]
    ipv4 = [host for host in hosts if ":" not in host]
    ipv6 = [host for host in hosts if ":" in host]
    if not hosts or len(ipv4) == len(ipv6) == 1:
        return [Endpoint(address, address)]  # gRPC tries both of one server's addresses
    # In a dual-stack service every replica has an address of each family: use just one family.
    family = ipv6 if len(ipv6) > len(ipv4) else ipv4
    return [Endpoint(address, Address(host, address.port)) for host in family]


async def _look_up(address: Address) -> list[str]:
    try:
        async with asyncio.timeout(_LOOKUP_TIMEOUT):
            loop = asyncio.get_running_loop()
            records = await loop.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    except OSError:
        return []
    return list(dict.fromkeys(str(record[4][0]) for record in records))


def _goes_through_proxy(address: Address) -> bool:
    if not any(os.environ.get(name) for name in _PROXY_VARIABLES):
        return False
    exempt = os.environ.get("no_grpc_proxy", os.environ.get("no_proxy", ""))  # noqa: SIM112
    domains = [entry.strip().lstrip(".").lower() for entry in exempt.split(",")]
    host = "." + address.host.lower().rstrip(".")
    return not any(domain and host.endswith("." + domain) for domain in domains)


def _as_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None

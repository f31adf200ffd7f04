"""Keeps other sites' pages from using a visitor's browser against the gateway."""

import ipaddress
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.requests import Request

from triton_vllm_gateway.http.errors import HttpRefusal
from triton_vllm_gateway.http.responses import JSON
from triton_vllm_gateway.settings import GatewaySettings
from triton_vllm_protocol.values import brief


def check_origin(request: Request, settings: GatewaySettings) -> None:
    """Any web page may post a form here without asking CORS first. It cannot post JSON."""
    headers = request.headers
    if request.method != "POST" or (origin := headers.get("origin")) is None:
        return
    is_ours = origin.partition("://")[2] == headers.get("host")
    is_trusted = is_ours or not {origin, "*"}.isdisjoint(settings.cors_origins)
    if not (is_trusted or headers.get("content-type", "").lower().startswith(JSON)):
        raise HttpRefusal(415, f"a browser must send Content-Type: {JSON}")


def check_host(request: Request, settings: GatewaySettings) -> None:
    """A site can point its own name at loopback, and its page may then read what needs no key."""
    allowed, given = settings.allowed_hosts, request.headers.get("host")
    if given is None or "*" in allowed or not (allowed or is_loopback(settings.host)):
        return
    if not (is_loopback(host := host_name(given)) or host in allowed):
        reason = f"without keys, Host {brief(given)} may not see this; add it with --allowed-host"
        raise HttpRefusal(403, reason)


def host_name(address: str) -> str:
    """Without its port or brackets. Empty if there is none."""
    with suppress(ValueError):
        return (urlsplit(f"//{address}").hostname or "").removesuffix(".")
    return ""


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost" or host.endswith(".localhost")

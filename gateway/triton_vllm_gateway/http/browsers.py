"""Keeps other sites' pages from using a visitor's browser against the gateway."""

from starlette.requests import Request

from triton_vllm_gateway.settings import GatewaySettings
from triton_vllm_protocol.dialects.codec import JSON
from triton_vllm_protocol.dialects.errors import HttpRefusal
from triton_vllm_protocol.http_heads import is_foreign, is_loopback
from triton_vllm_protocol.values import brief


def check_origin(request: Request, settings: GatewaySettings) -> None:
    """Any web page may post a form here without asking CORS first. It cannot post JSON."""
    headers = request.headers
    if request.method != "POST" or (origin := headers.get("origin")) is None:
        return
    is_ours = origin.partition("://")[2] == headers.get("host")
    is_ours |= headers.get("sec-fetch-site") == "same-origin"  # a proxy may change the Host
    is_trusted = is_ours or not {origin, "*"}.isdisjoint(settings.cors_origins)
    if not (is_trusted or headers.get("content-type", "").lower().startswith(JSON)):
        raise HttpRefusal(415, f"a browser must send Content-Type: {JSON}")


def check_host(request: Request, settings: GatewaySettings) -> None:
    """A site can point its own name at loopback, and its page may then use what needs no key."""
    allowed, given = settings.allowed_hosts, request.headers.get("host")
    if given is not None and (allowed or is_loopback(settings.host)) and is_foreign(given, allowed):
        reason = f"without keys, Host {brief(given)} is refused; add it with --allowed-host"
        raise HttpRefusal(403, reason)

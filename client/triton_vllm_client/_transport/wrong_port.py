"""Tells whoever gave a gateway's HTTP address which port they need."""

import contextlib
import ssl
from typing import Final

from triton_vllm_client._settings import TLS
from triton_vllm_client._transport.addresses import Address
from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.http_heads import GRPC_PORT_HEADER

_ANSWER_SECONDS: Final = 2


async def gateways_advice(address: Address, tls: TLS | None) -> InvalidArgumentError | None:
    """None if no gateway answers there. No key is sent."""
    import httpx

    url = f"{address.scheme or ('https' if tls else 'http')}://{address}/health/live"
    port = ""
    with contextlib.suppress(httpx.HTTPError, OSError):
        trusted = ssl.create_default_context(cafile=tls.ca_file if tls else None)
        async with (
            httpx.AsyncClient(verify=trusted, timeout=_ANSWER_SECONDS, trust_env=False) as http,
            http.stream("GET", url) as reply,
        ):
            port = reply.headers.get(GRPC_PORT_HEADER, "")
    if port == "off":
        advice = "start that gateway with --grpc-port, and use that port"
    elif port.isascii() and port.isdecimal():
        advice = f"use its gRPC port, {Address(address.host, int(port[:5]))}"
    else:
        return None
    return InvalidArgumentError(f"{address} is a gateway's HTTP address; {advice}")

"""What our HTTP ports look for in a request's headers: another site's name, or an offer."""

import ipaddress
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Final
from urllib.parse import urlsplit

MAX_HEAD_BYTES: Final = 64 << 10
HEAD_SECONDS: Final = 20
GRPC_PORT_HEADER: Final = "x-grpc-port"
"""Of a gateway's `/health/live`: its gRPC port, or "off"."""
_H2C_OFFER: Final = re.compile(rb"\r\nupgrade:[ \t]*h2c[ \t]*(?=\r\n)", re.IGNORECASE)


def without_h2c_offer(data: bytes) -> bytes:
    """Java's HTTP client offers HTTP/2 by default, and httptools then drops the body."""
    head_end = data.find(b"\r\n\r\n")
    offer = _H2C_OFFER.search(data, 0, len(data) if head_end < 0 else head_end + 2)
    return data[: offer.start()] + data[offer.end() :] if offer else data


def host_name(address: str) -> str:
    """Without its scheme, port or brackets. Empty if there is none."""
    with suppress(ValueError):
        return (urlsplit("//" + address.split("://")[-1]).hostname or "").removesuffix(".")
    return ""


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost" or host.endswith(".localhost")


def is_foreign(address: str, allowed: Collection[str] = ()) -> bool:
    """A site can point its own name at loopback, so the name counts and not where it leads."""
    host = host_name(address)
    return not (is_loopback(host) or host in allowed or "*" in allowed)

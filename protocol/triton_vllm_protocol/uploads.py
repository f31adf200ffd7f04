"""How a gateway gives a replica an adapter, over a port that other callers may reach too.

The gateway repeats one order, each time with the piece that the last reply wanted. So an upload
can be broken off, repeated, or made by several gateways at once. Orders are signed with a secret
that both sides have, and which never travels.
"""

import hmac
from typing import Annotated, Final

import msgspec
from msgspec import Meta, Struct

from triton_vllm_protocol.control import Upload
from triton_vllm_protocol.errors import PermissionDeniedError

SECRET_VARIABLE: Final = "TRITON_VLLM_UPLOAD_SECRET"
SECRET_FILE: Final = "upload-secret"
"""In the user's data folder, where `llm-server` makes one for want of that variable."""
MIN_SECRET_LENGTH: Final = 16
PIECE_BYTES: Final = 1 << 20

ADAPTER_CONFIG: Final = "adapter_config.json"
ADAPTER_WEIGHTS: Final = "adapter_model.safetensors"
TEMPLATE_FILES: Final = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")
"""Best first."""
ADAPTER_FILES: Final = (ADAPTER_CONFIG, ADAPTER_WEIGHTS, *TEMPLATE_FILES)

ON_TRIAL: Final = "~trial-"
"""Begins the name under which a version is checked. No such adapter is listed."""


class Wanted(Struct, frozen=True):
    file: str
    piece: int


class Order(Struct):
    adapter: str
    version: Annotated[str, Meta(pattern=r"^[0-9a-f]{1,64}\Z")] | None  # None removes it
    as_of: float  # when the database said so. An older order changes nothing
    sizes: dict[str, int] = {}  # by file
    place: Wanted | None = None  # of `data`
    data: bytes = b""


def sign(order: Order, secret: str, model: str) -> Upload:
    encoded = msgspec.msgpack.encode(order)
    return Upload(encoded, _signature(encoded, secret, model))


def verify(upload: Upload, secret: str, model: str) -> Order:
    if len(secret) < MIN_SECRET_LENGTH:
        raise PermissionDeniedError(
            f"this server takes no uploads: give it and its gateways one {SECRET_VARIABLE}, of at "
            f"least {MIN_SECRET_LENGTH} characters"
        )
    if not hmac.compare_digest(upload.signature, _signature(upload.order, secret, model)):
        raise PermissionDeniedError(
            f"the upload is not signed with this server's {SECRET_VARIABLE}"
        )
    return msgspec.msgpack.decode(upload.order, type=Order)


def _signature(order: bytes, secret: str, model: str) -> bytes:
    return hmac.digest(hmac.digest(secret.encode(), model.encode(), "sha256"), order, "sha256")

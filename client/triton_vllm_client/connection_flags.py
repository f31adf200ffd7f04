"""The TLS and metadata flags that `llm-client` and `llm-gateway` share. Not part of the SDK."""

import argparse
from typing import TypedDict

from triton_vllm_client._settings import KEY_VARIABLE as KEY_VARIABLE
from triton_vllm_client._settings import TLS, check_metadata
from triton_vllm_protocol.errors import InvalidArgumentError


class ConnectionOptions(TypedDict):
    tls: TLS | None
    metadata: dict[str, str]


def add_connection_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("connection to Triton").add_argument
    add("--tls", action="store_true", help="use TLS (any --tls-* flag implies it)")
    add("--tls-ca", metavar="FILE", help="the authorities to trust, as PEM")
    add("--tls-cert", metavar="FILE", help="a client certificate, for mutual TLS")
    add("--tls-key", metavar="FILE", help="the key of --tls-cert")
    add("--tls-server-name", metavar="NAME", help="the name in the server's certificate")
    about = "a gRPC header for an authenticating proxy; may be repeated"
    add("--metadata", metavar="KEY=VALUE", action="append", type=_pair, default=[], help=about)


def connection_options(args: argparse.Namespace) -> ConnectionOptions:
    """Keyword arguments for `Client`. A file that cannot be used raises `InvalidArgumentError`."""
    settings = (args.tls_ca, args.tls_cert, args.tls_key, args.tls_server_name)
    wanted = args.tls or any(setting is not None for setting in settings)
    return {"tls": TLS(*settings) if wanted else None, "metadata": dict(args.metadata)}


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError("expected KEY=VALUE")
    try:
        return check_metadata({key: value})[0]
    except InvalidArgumentError as error:
        raise argparse.ArgumentTypeError(error.message) from None

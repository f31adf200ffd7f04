"""The TLS and metadata flags that `llm-client` and `llm-gateway` share. Not part of the SDK."""

import argparse
from typing import TypedDict

from triton_vllm_client._settings import TLS, check_metadata
from triton_vllm_protocol.errors import InvalidArgumentError


class ConnectionOptions(TypedDict):
    tls: TLS | None
    metadata: dict[str, str]


def add_connection_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("connection to Triton")
    group.add_argument("--tls", action="store_true", help="use TLS (any --tls-* flag implies it)")
    group.add_argument("--tls-ca", metavar="FILE", help="the authorities to trust, as PEM")
    group.add_argument("--tls-cert", metavar="FILE", help="a client certificate, for mutual TLS")
    group.add_argument("--tls-key", metavar="FILE", help="the key of --tls-cert")
    group.add_argument(
        "--tls-server-name",
        metavar="NAME",
        help="the name in the server's certificate, if not the URL's host",
    )
    group.add_argument(
        "--metadata",
        metavar="KEY=VALUE",
        action="append",
        type=_metadata_pair,
        default=[],
        help="a gRPC header for an authenticating proxy; may be repeated",
    )


def connection_options(args: argparse.Namespace) -> ConnectionOptions:
    """Keyword arguments for `Client`. A file that cannot be used raises `InvalidArgumentError`."""
    settings = (args.tls_ca, args.tls_cert, args.tls_key, args.tls_server_name)
    wanted = args.tls or any(setting is not None for setting in settings)
    return {"tls": TLS(*settings) if wanted else None, "metadata": dict(args.metadata)}


def _metadata_pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError("expected KEY=VALUE")
    try:
        return check_metadata({key: value})[0]
    except InvalidArgumentError as error:
        raise argparse.ArgumentTypeError(error.message) from None

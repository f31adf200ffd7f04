"""The `llm-gateway` command."""

import argparse
import logging
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from urllib.parse import urlsplit

from triton_vllm_client.connection_flags import add_connection_flags
from triton_vllm_gateway.http.keys import KEYS_VARIABLE, load_keys
from triton_vllm_gateway.settings import GatewaySettings
from triton_vllm_protocol.errors import TritonVLLMError


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser()
    args = parser.parse_args(argv)
    logging.basicConfig(format="llm-gateway: %(message)s", level=logging.WARNING)
    logging.getLogger(__package__).setLevel(logging.INFO)
    try:
        settings = read_settings(args)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    from triton_vllm_gateway.server import run  # slow to import, so not for --help

    try:
        run(args, settings)
    except TritonVLLMError as error:
        sys.exit(f"llm-gateway: {error.message}")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="llm-gateway",
        description="Serve Triton's models over OpenAI's API, /generate and FastChat's worker "
        "protocol.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=version("triton-vllm"))
    _add_flags(parser)
    return parser


# fmt: off
def _add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("Triton").add_argument
    add("-u", "--url", default="localhost:8001", metavar="HOST:PORT",
        help="Triton's gRPC address, or several replicas with commas (%(default)s)")
    add("--max-wait", type=_number(float, 0, 3600), default=1, metavar="SECONDS",
        help="how long a request waits out overload or an outage (%(default)s)")
    add("--resume-wait", type=_number(float, 0, 3600), default=120, metavar="SECONDS",
        help="how long a broken stream waits for an engine to continue it (%(default)s)")
    add_connection_flags(parser)

    add = parser.add_argument_group("HTTP").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (%(default)s)")
    add("--port", type=_number(int, 0, 65535), default=9000,
        help="the port to listen on; 0 takes a free one (%(default)s)")
    add("--https-cert", type=Path, metavar="FILE", help="serve HTTPS with this PEM certificate")
    add("--https-key", type=Path, metavar="FILE", help="its private key, unless in the same file")
    add("--api-key-file", type=Path, metavar="FILE",
        help=f"accepted keys, one a line; ${KEYS_VARIABLE} adds more, with commas")
    add("--cors-origin", action="append", default=[], metavar="ORIGIN",
        help="let web pages from this origin call; * for any; repeatable")
    add("--max-body-bytes", type=_number(int, 1, 1 << 30), default=32 << 20, metavar="N",
        help="the largest request body (%(default)s)")
    add("--shutdown-timeout", type=_number(int, 0, 86_400), default=30, metavar="SECONDS",
        help="how long open requests may run on after SIGTERM (%(default)s)")
    add("--access-log", action="store_true", help="log each request")

    add = parser.add_argument_group("models").add_argument
    add("-m", "--model", metavar="NAME",
        help="for requests that name no model (vllm_model, or the first that fits)")
    add("--alias", type=_alias, action="append", default=[], metavar="NAME=MODEL",
        help="a further name for a model or adapter; repeatable")
    add("--fallback-model", metavar="NAME", help="answers for every unknown name, instead of 404")
    add("--default-max-tokens", type=_number(int, 1, 2**31 - 1), metavar="N",
        help="the output length of requests that set none")

    add = parser.add_argument_group("FastChat").add_argument
    add("--controller-address", type=_http_url, metavar="URL",
        help="register as a worker with this controller")
    add("--worker-address", type=_http_url, metavar="URL",
        help="how FastChat reaches this gateway (from --host and --port)")
    add("--no-register", action="store_true", help="do not register, even with a controller")
    add("--limit-worker-concurrency", type=_number(int, 1, 1 << 20), default=1024, metavar="N",
        help="worker requests at once, over all models; the rest wait (%(default)s)")
    add("--stream-interval", type=_number(int, 1, 1 << 20), default=2, metavar="N",
        help="tokens between frames (%(default)s)")
    add("--conv-template", action="append", default=[], metavar="[MODEL=]TEMPLATE",
        help="a JSON file or FastChat's name for a template, in place of the model's; repeatable")
# fmt: on


def read_settings(args: argparse.Namespace) -> GatewaySettings:
    """Raises `ValueError` or `OSError` for flags that cannot work."""
    from triton_vllm_gateway.dialects.fastchat.templates import load_template

    if args.https_key and not args.https_cert:
        raise ValueError("--https-key needs --https-cert")
    aliases = dict(args.alias)
    if len(aliases) != len(args.alias):
        raise ValueError("--alias gives the same name twice")
    controller = None if args.no_register else args.controller_address
    keys = load_keys(args.api_key_file)
    if controller and not args.worker_address and args.host in ("0.0.0.0", "::", ""):
        raise ValueError(f"--host {args.host} needs --worker-address, to tell the controller")
    if controller and keys and not urlsplit(args.worker_address or "").password:
        raise ValueError(
            "FastChat can send an API key only as part of the worker's address: "
            "--worker-address http://fastchat:KEY@HOST:PORT"
        )
    templates = {
        model: load_template(source)
        for model, _, source in (flag.rpartition("=") for flag in args.conv_template)
    }
    return GatewaySettings(
        default_model=args.model,
        fallback_model=args.fallback_model,
        aliases=aliases,
        worker_concurrency=args.limit_worker_concurrency,
        stream_interval=args.stream_interval,
        conv_templates=templates,
        api_keys=keys,
        cors_origins=tuple(origin.rstrip("/") for origin in args.cors_origin),
        max_body_bytes=args.max_body_bytes,
        default_max_tokens=args.default_max_tokens,
    )


def _number(kind: type[int] | type[float], low: int, high: int) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= (value := kind(text)) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low} to {high}, not {text}")
        return value

    return number


def _alias(text: str) -> tuple[str, str]:
    name, _, model = text.partition("=")
    if not name or not model:
        raise argparse.ArgumentTypeError(f"must be NAME=MODEL, not {text!r}")
    return name, model


def _http_url(text: str) -> str:
    try:
        parts = urlsplit(text)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return text.rstrip("/")
    except ValueError:
        pass
    raise argparse.ArgumentTypeError("must be a URL such as http://localhost:21001")

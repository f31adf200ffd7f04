"""The `llm-gateway` command."""

import argparse
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

from triton_vllm_client.connection_flags import add_connection_flags
from triton_vllm_gateway.flags import add_database_flag, http_url
from triton_vllm_gateway.keys.ring import KEYS_VARIABLE, keys_in_file, keys_in_variable
from triton_vllm_gateway.settings import GatewaySettings
from triton_vllm_protocol.config_file import read_config_file
from triton_vllm_protocol.errors import TritonVLLMError
from triton_vllm_protocol.flags import ShowVersion, from_flags, port_or_off, real, whole
from triton_vllm_protocol.http_heads import host_name


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    if argv and argv[0] == "keys":
        from triton_vllm_gateway.keys import command

        return command.main(argv[1:])
    if argv and argv[0] in ("adapters", "aliases"):
        from triton_vllm_gateway.admin import commands

        return (commands.adapters if argv[0] == "adapters" else commands.aliases)(argv[1:])
    if argv and argv[0] == "backup":
        from triton_vllm_gateway.store import backup

        return backup.main(argv[1:])
    parser = build_parser()
    if config := read_config_file(parser, argv):
        argv = [*config.flags(config.values.get("gateway", {}), argv, "gateway"), *argv]
    args = parser.parse_args(argv)
    logging.basicConfig(format="llm-gateway: %(message)s", level=logging.WARNING)
    logging.getLogger(__package__).setLevel(logging.INFO)
    from triton_vllm_gateway.server import run  # slow to import, so not for --help
    from triton_vllm_gateway.store.database import Database

    try:
        settings = read_settings(args)
        Database(args.database).close()
    except (OSError, ValueError) as error:
        parser.exit(2, f"llm-gateway: {error}\n")
    try:
        return run(args, settings)
    except TritonVLLMError as error:
        sys.exit(f"llm-gateway: {error.message}")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="llm-gateway",
        description="Serve Triton's models over OpenAI's API, /generate and FastChat's worker "
        "protocol.",
        epilog="`llm-gateway keys`, `adapters` and `aliases` manage those, and each has its own "
        "--help. `llm-gateway backup FILE` copies the database.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action=ShowVersion)
    parser.add_argument(
        "--config", metavar="FILE", help="take flags from the [gateway] table of a TOML file"
    )
    _add_flags(parser)
    return parser


# fmt: off
def _add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("Triton").add_argument
    add("-u", "--url", default="localhost:8001", metavar="HOST:PORT",
        help="Triton's gRPC address, or several replicas with commas (%(default)s)")
    add("--max-wait", type=real(0, 3600), default=1, metavar="SECONDS",
        help="how long a request waits out overload or an outage (%(default)s)")
    add("--resume-wait", type=real(0, 3600), default=120, metavar="SECONDS",
        help="how long a request waits for an engine that is being rebuilt (%(default)s)")
    add_connection_flags(parser)

    add = parser.add_argument_group("its own ports").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (%(default)s)")
    add("--port", type=whole(0, 65535), default=9000,
        help="the port to listen on; 0 takes a free one (%(default)s)")
    add("--grpc-port", type=port_or_off, metavar="PORT",
        help="also serve Triton's gRPC service, with the same keys and certificate")
    add("--workers", type=whole(1, 256), default=1, metavar="N",
        help="processes that answer requests, to use more cores (%(default)s)")
    add("--https-cert", type=Path, metavar="FILE", help="serve HTTPS with this PEM certificate")
    add("--https-key", type=Path, metavar="FILE", help="its private key, unless in the same file")
    add("--allowed-host", action="append", default=[], metavar="NAME",
        help="a proxy's name, under which a gateway without keys answers; * for any")
    add("--cors-origin", action="append", default=[], metavar="ORIGIN",
        help="let web pages from this origin call; * for any; repeatable")
    add("--max-body-bytes", type=whole(1, 1 << 30), default=32 << 20, metavar="N",
        help="the largest request body (%(default)s)")
    add("--max-buffered-bytes", type=whole(1, 1 << 50), default=128 << 20, metavar="N",
        help="the large bodies of all open requests together; more wait (%(default)s)")
    add("--shutdown-timeout", type=whole(0, 86_400), default=30, metavar="SECONDS",
        help="how long open requests may run on after SIGTERM (%(default)s)")
    add("--access-log", action="store_true", help="log each request, with its key's name")

    add = parser.add_argument_group("keys and stored data").add_argument
    add_database_flag(add)
    add("--deployment", type=_deployment, metavar="NAME",
        help="whose files, batches and responses it reaches (its server's, or in a database "
        "that you name, all its gateways')")
    add("--api-key-file", type=Path, metavar="FILE",
        help=f"further keys, one a line; ${KEYS_VARIABLE} adds more, with commas")
    add("--share-prefix-cache", action="store_true", help="let all keys share cached prefixes")
    add("--keep-days", type=real(0.00001, 36_500), default=30, metavar="DAYS",
        help="how long files, batches and responses are kept (%(default)s)")
    add("--max-stored-bytes", type=whole(0, 1 << 60), default=10 << 30, metavar="N",
        help="what each key may store of files, and again of responses (%(default)s)")
    add("--no-stored-responses", action="store_true", help="keep nothing of /v1/responses")

    add = parser.add_argument_group("models").add_argument
    add("-m", "--model", metavar="NAME",
        help="for requests that name no model (vllm_model, or the first that fits)")
    add("--alias", type=_alias, action="append", default=[], metavar="NAME=MODEL",
        help="a further name for a model or adapter; repeatable")
    add("--fallback-model", metavar="NAME", help="answers for every unknown name, instead of 404")
    add("--default-max-tokens", type=whole(1, 2**31 - 1), metavar="N",
        help="the output length of requests that set none")

    add = parser.add_argument_group("FastChat").add_argument
    add("--controller-address", type=http_url, metavar="URL",
        help="register as a worker with this controller")
    add("--worker-address", type=http_url, metavar="URL",
        help="how FastChat reaches this gateway (from --host and --port)")
    add("--no-register", action="store_true", help="do not register, even with a controller")
    add("--limit-worker-concurrency", type=whole(1, 1 << 20), default=1024, metavar="N",
        help="worker requests at once, over all models; the rest wait (%(default)s)")
    add("--stream-interval", type=whole(1, 1 << 20), default=2, metavar="N",
        help="tokens between frames (%(default)s)")
    add("--conv-template", action="append", default=[], metavar="[MODEL=]TEMPLATE",
        help="a JSON file or FastChat's name for a template, in place of the model's; repeatable")
# fmt: on


def read_settings(args: argparse.Namespace) -> GatewaySettings:
    """Raises `ValueError` or `OSError` for flags that cannot work."""
    from triton_vllm_gateway.dialects.fastchat.templates import load_template

    if "://" in args.url:
        raise ValueError("--url must be the HOST:PORT of Triton's gRPC service, without a scheme")
    if args.https_key and not args.https_cert:
        raise ValueError("--https-key needs --https-cert")
    aliases = dict(args.alias)
    if len(aliases) != len(args.alias):
        raise ValueError("--alias gives the same name twice")
    controller = None if args.no_register else args.controller_address
    from_variable = keys_in_variable()
    keys = from_variable + (keys_in_file(args.api_key_file) if args.api_key_file else [])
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
    return from_flags(
        GatewaySettings,
        args,
        default_model=args.model,
        aliases=aliases,
        conv_templates=templates,
        api_keys=tuple(from_variable),
        keep_seconds=args.keep_days * 86_400,
        store_responses=not args.no_stored_responses,
        allowed_hosts=tuple(map(host_name, args.allowed_host)),
        cors_origins=tuple(origin.rstrip("/") for origin in args.cors_origin),
        fastchat_concurrency=-(-args.limit_worker_concurrency // args.workers),
        max_buffered_bytes=-(-args.max_buffered_bytes // args.workers),
    )


def _alias(text: str) -> tuple[str, str]:
    name, _, model = text.partition("=")
    if not name or not model:
        raise argparse.ArgumentTypeError(f"must be NAME=MODEL, not {text!r}")
    return name, model


def _deployment(text: str) -> str:
    if not (text and text.isprintable()):
        raise argparse.ArgumentTypeError(f"must be a name, not {text!r}")
    return text

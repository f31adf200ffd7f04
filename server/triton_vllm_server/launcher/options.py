"""The command line of `llm-server`."""

import argparse
import os
import re
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from triton_vllm_protocol.config_file import ConfigFile, read_config_file
from triton_vllm_protocol.flags import ShowVersion, port_or_off, real, whole
from triton_vllm_server.launcher.runtime.locks import DEVICES, Device

_DAY = 86_400
_PORT = whole(0, 65535)
_GATEWAY_PORT = 9000
_GATEWAYS_ADDRESS = {"--host", "--port", "--grpc-port"}


@dataclass(frozen=True)
class Options:
    """One field for each flag. A port of None is off, and 0 is any free one."""

    model_repository: Path | str | None  # a string is an address in a cloud store
    model: Sequence[str]
    lora: Sequence[str]
    engine_arg: Sequence[str]
    on_demand: bool
    idle_timeout: float | None
    max_memory: float | None
    cache_dir: Path | None
    cache_size: float | None
    host: str
    grpc_port: int
    http_port: int | None
    metrics_port: int | None
    allow_admin: bool
    allowed_host: Sequence[str]
    gateway_port: int | None
    gateway_grpc_port: int | None
    gateway_host: str | None
    gateway_args: Sequence[str]
    tls_cert: Path | None
    tls_key: Path | None
    tls_client_ca: Path | None
    tls_ca: Path | None
    tls_server_name: str | None
    drain_timeout: float
    probe_timeout: float
    max_triton_growth: float
    setup: bool
    plan: bool
    gpu_memory: float | None
    runtime: Path | None
    vllm_wheel: Path | None
    device: Device | None
    check: bool
    live: bool
    url: str | None
    tls: bool
    metadata: Sequence[tuple[str, str]]
    check_timeout: float
    verbose: bool
    stop_on_stdin_eof: bool
    triton_args: Sequence[str]
    config: Path | None
    gateway_flags: Collection[str]  # that it gets from `gateway_args` and the file, by their names


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"llm-server: {message}\nSee llm-server --help.\n")


def parse(argv: Sequence[str]) -> Options:
    """Read the flags, or exit with status 2."""
    parser = _build_parser()
    split = argv.index("--") if "--" in argv else len(argv)
    own, triton_args, gateways = [*argv[:split]], argv[split + 1 :], set[str]()
    if config := read_config_file(parser, own):
        own, triton_args, gateways = _with_config(config, own, triton_args)
    flags, unknown = parser.parse_known_args(own)
    if unknown:
        parser.error(f"unknown argument {unknown[0]!r}; tritonserver's own flags go after `--`")
    if flags.runtime is None and flags.vllm_wheel is None:
        named = os.environ.get("TRITON_VLLM_RUNTIME")
        flags.runtime = _path(named) if named else None
    gateways |= {each.partition("=")[0] for each in flags.gateway_args}
    options = Options(**vars(flags), triton_args=triton_args, gateway_flags=gateways)
    if conflict := _conflict(options, any(each.startswith("--gateway-port") for each in own)):
        parser.error(conflict)
    return options


def _with_config(
    config: ConfigFile, own: list[str], triton_args: Sequence[str]
) -> tuple[list[str], Sequence[str], set[str]]:
    """The launcher's flags, Triton's, and the names of those that the gateway will read itself."""
    values = dict(config.values)
    tritons, gateways = values.pop("triton-args", []), values.pop("gateway", None)
    if not isinstance(tritons, list):
        config.refuse("", "triton-args", "triton-args must be a list of tritonserver's flags")
    if not isinstance(gateways, dict | None):
        config.refuse("", "gateway", "gateway must be a table")
    flags = config.flags(values, own)
    names = {f"--{key.replace('_', '-')}": key for key in gateways or ()}
    if gateways is not None:
        flags.insert(0, f"--gateway-port={_GATEWAY_PORT}")
    for flag in names.keys() & _GATEWAYS_ADDRESS:
        address = {f"gateway-{flag[2:]}": config.values["gateway"][names[flag]]}
        flags += config.flags(address, own, "gateway", shown_as=names[flag])
    return [*flags, *own], triton_args or [*map(str, tritons)], {*names}


def _conflict(options: Options, is_gateway_off: bool) -> str | None:
    if options.model_repository and (options.model or options.lora or options.engine_arg):
        return (
            "--model, --lora and --engine-arg do not go with --model-repository; "
            "there, settings belong in each model's model.json and multi_lora.json"
        )
    if bool(options.tls_cert) != bool(options.tls_key):
        return "--tls-cert and --tls-key go together"
    if options.tls_client_ca and not options.tls_cert:
        return "--tls-client-ca needs --tls-cert and --tls-key"
    is_asked_for = (
        options.gateway_args or options.gateway_host or options.gateway_grpc_port is not None
    )
    if is_asked_for and options.gateway_port is None and not is_gateway_off:
        return "--gateway-args, --gateway-host and --gateway-grpc-port need --gateway-port"
    if _GATEWAYS_ADDRESS & {each.partition("=")[0] for each in options.gateway_args}:
        return (
            "set the gateway's address with --gateway-host, --gateway-port and --gateway-grpc-port"
        )
    for flag in ("live", "url", "tls", "tls_server_name", "metadata"):
        if getattr(options, flag) and not options.check:
            return f"--{flag.replace('_', '-')} needs --check"
    if options.gpu_memory and not options.plan:
        return "--gpu-memory needs --plan"
    if options.tls_ca and not (options.check or options.tls_cert):
        return "--tls-ca needs --check, or --tls-cert and --tls-key"
    return None


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="llm-server",
        usage="llm-server [flags] [-- TRITONSERVER_FLAGS]",
        description="Serve language models with vLLM on Triton, and keep them serving.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action=ShowVersion)
    parser.add_argument("--config", type=_path, metavar="FILE", help="take flags from a TOML file")
    parser.add_argument("-v", "--verbose", action="store_true", help="show the whole log")
    parser.add_argument("--stop-on-stdin-eof", action="store_true", help=argparse.SUPPRESS)
    _add_flags(parser)
    return parser


# fmt: off
def _add_flags(parser: argparse.ArgumentParser) -> None:
    many: Any = {"action": "append", "default": []}
    add = parser.add_argument_group("models (with none of these, the default model)").add_argument
    add("--model-repository", type=_repository, metavar="DIR_OR_URL",
        help="serve a Triton model repository: a folder, s3://, gs:// or as://")
    add("--model", **many, metavar="[NAME=]ID_OR_PATH",
        help="serve a model, an adapter, FILE.gguf or REPO:QUANT (repeatable)")
    add("--lora", **many, metavar="[MODEL:]NAME=ID_OR_PATH", help="add a LoRA adapter (repeatable)")
    add("--engine-arg", **many, metavar="[MODEL:]KEY=VALUE",
        help="set a key of model.json to JSON or plain text (repeatable)")

    add = parser.add_argument_group("memory").add_argument
    add("--on-demand", action="store_true", help="let each model sleep until a request needs it")
    add("--idle-timeout", type=real(0, 1e9), metavar="SECONDS",
        help="put a model on demand to sleep when it has been unused for this long")
    add("--max-memory", type=real(0, 1 << 20, above_low=True), metavar="GIB",
        help="one budget for all engines, on each GPU or in main memory")
    add("--plan", action="store_true", help="only print what each model would take")
    add("--gpu-memory", type=real(0, 1 << 20, above_low=True), metavar="GIB",
        help="plan for GPUs of this size, which need not be there")
    add("--cache-dir", type=Path, metavar="FOLDER",
        help="keep what has been read of long prompts there, and so across restarts")
    add("--cache-size", type=real(0, 1 << 20), metavar="GIB",
        help="the most that is kept of them on disk, or 0 for none (4)")

    add = parser.add_argument_group("network (port 0 is any free port)").add_argument
    add("--host", default="127.0.0.1", help="the address to bind (%(default)s)")
    add("--grpc-port", type=_PORT, default=8001, metavar="PORT", help="(%(default)s)")
    for flag, default in (("--http-port", 8000), ("--metrics-port", 8002)):
        add(flag, type=port_or_off, default=default, metavar="PORT", help="or off (%(default)s)")
    add("--allow-admin", action="store_true", help="open Triton's administrative APIs")
    add("--allowed-host", **many, metavar="NAME",
        help="a proxy's or a web page's name, for the HTTP ports on loopback; * for any")
    add("--gateway-port", type=port_or_off, metavar="PORT", help="also run llm-gateway")
    add("--gateway-grpc-port", type=port_or_off, metavar="PORT", help="its gRPC port, with keys")
    add("--gateway-host", metavar="HOST", help="its address, if not --host")
    add("--gateway-args", type=shlex.split, action="extend", default=[], metavar="FLAGS",
        help="more flags for it, as in --gateway-args='--alias gpt=vllm_model'")

    group = parser.add_argument_group("TLS for gRPC (PEM files)")
    add = partial(group.add_argument, type=_path, metavar="FILE")
    add("--tls-cert", help="the server's certificate chain; with --check, the client's")
    add("--tls-key", help="its private key")
    add("--tls-client-ca", help="require client certificates from this authority")
    add("--tls-ca", help="the authority behind the server's certificate")

    add = parser.add_argument_group("supervision").add_argument
    add("--drain-timeout", type=real(0, _DAY), default=30, metavar="SECONDS",
        help="time for open requests to finish at a stop (%(default)s)")
    add("--probe-timeout", type=real(1, _DAY), default=90, metavar="SECONDS",
        help="restart a Triton that is silent for this long (%(default)s)")
    add("--max-triton-growth", type=real(0, _DAY), default=4, metavar="GIB",
        help="restart a Triton that grows by this much; 0: never (%(default)s)")

    group = parser.add_argument_group("runtime")
    group.add_argument("--setup", action="store_true", help="only get it ready; print its Python")
    group.add_argument("--device", choices=DEVICES, help="the build to use (a GPU if it will do)")
    add = group.add_mutually_exclusive_group().add_argument
    add("--runtime", type=_path, metavar="PATH", help="your own environment (TRITON_VLLM_RUNTIME)")
    add("--vllm-wheel", type=_path, metavar="FILE", help="build it with this vLLM wheel")

    add = parser.add_argument_group("health").add_argument
    add("--check", action="store_true", help="exit 0 if a running server's models serve, else 1")
    add("--live", action="store_true", help="pass also while they recover or drain")
    add("--url", metavar="HOST:PORT", help="the server to check (--host and --grpc-port)")
    add("--tls", action="store_true", help="use TLS, trusting the system's authorities")
    add("--tls-server-name", metavar="NAME", help="the name on the server's certificate")
    add("--metadata", **many, type=_metadata, metavar="KEY=VALUE",
        help="send this to an authenticating proxy (repeatable)")
    add("--check-timeout", type=real(0, _DAY, above_low=True), default=10, metavar="SECONDS",
        help="time to wait for its answer (%(default)s)")
# fmt: on


def _metadata(text: str) -> tuple[str, str]:
    parts = re.fullmatch(r"([\w.-]+)=([ -~]*)", text, re.ASCII)
    if parts is None:  # the value may be a secret, so it is not repeated
        raise argparse.ArgumentTypeError("it must be KEY=VALUE, in printable ASCII")
    return parts[1].lower(), parts[2]


def _repository(text: str) -> Path | str:
    if not re.match(r"\w+://", text):
        return _path(text)
    if not text.startswith(("s3://", "gs://", "as://")):
        raise argparse.ArgumentTypeError("Triton reads a folder, s3://, gs:// or as://")
    return text


def _path(text: str) -> Path:
    # Not resolved: an environment's Python is a link, and is known by the link's place.
    return Path(os.path.abspath(os.path.expanduser(text)))

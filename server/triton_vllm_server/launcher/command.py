"""The command line and environment of `tritonserver`."""

import os
import re
import secrets
from collections.abc import Sequence
from pathlib import Path

from triton_vllm_protocol.control import DRAIN_FILE_VARIABLE
from triton_vllm_server.config import settings
from triton_vllm_server.config.load_faults import FAULTS_FILE_VARIABLE
from triton_vllm_server.config.repository import deployment_name, deployment_of
from triton_vllm_server.launcher.console import LaunchError
from triton_vllm_server.launcher.models import plan_models
from triton_vllm_server.launcher.options import Options
from triton_vllm_server.launcher.ports import ListenAddress
from triton_vllm_server.launcher.runtime.choose import Runtime
from triton_vllm_server.launcher.runtime.embedded import ADMINISTRATION, OWN_DEFAULTS_VARIABLE
from triton_vllm_server.launcher.workspace import Workspace

_HTTP_RULE, _GRPC_RULE = "--http-restricted-api", "--grpc-restricted-protocol"

# The supervisor must know these, so each is set through a flag of the launcher.
_OWN_FLAGS = {
    "--grpc-port": "--grpc-port",
    "--http-port": "--http-port",
    "--metrics-port": "--metrics-port",
    "--grpc-address": "--host",
    "--allow-http": "--http-port off",
    "--allow-metrics": "--metrics-port off",
    "--allow-grpc": "--grpc-port",
    "--grpc-use-ssl": "--tls-cert",
    "--grpc-use-ssl-mutual": "--tls-client-ca",
    "--grpc-server-cert": "--tls-cert",
    "--grpc-server-key": "--tls-key",
    "--grpc-root-cert": "--tls-client-ca",
}

# With these the operator takes over the loading, or hides the log that tells how each load went.
_OWN_LOADING = re.compile(r"--(model-(control-mode|repository|store)|log-(file|info|error))(=|$)")
_POLLING = (
    "--model-control-mode=poll",
    "--repository-poll-secs=1",
    # Or Triton is unready for good after one failed load, and while a removed model lingers.
    "--strict-readiness=false",
)
_LOAD_THREADS = 16  # so that a bad model need not wait for the weights of four others


def follows_repository(options: Options) -> bool:
    is_local = not isinstance(options.model_repository, str)
    return is_local and not any(map(_OWN_LOADING.match, options.triton_args))


def exits_on_error(options: Options) -> bool:
    return not re.search(r"--exit-on-error[= ](false|off|0)", " ".join(options.triton_args), re.I)


def is_http_guarded(options: Options, addresses: dict[str, ListenAddress]) -> bool:
    """Beyond loopback, any name may lead to this machine."""
    is_moved = any(each.startswith("--http-address") for each in options.triton_args)
    return "http" in addresses and addresses["http"].is_loopback and not is_moved


def check_triton_args(arguments: Sequence[str]) -> None:
    for argument in arguments:
        flag = argument.partition("=")[0]
        if flag in _OWN_FLAGS:
            raise LaunchError(
                f"llm-server sets Triton's {flag} itself.\nUse {_OWN_FLAGS[flag]}, before `--`."
            )


def triton_command(
    options: Options,
    runtime: Runtime,
    workspace: Workspace,
    repository: Path | str,
    addresses: dict[str, ListenAddress],
    tls_flags: Sequence[str],
) -> list[str]:
    command = [
        str(runtime.tritonserver),
        f"--model-repository={repository}",
        f"--backend-directory={workspace.backends}",
        f"--backend-config=python,shm-region-prefix-name={workspace.folder.name}_",
        f"--model-load-thread-count={_LOAD_THREADS}",
        *(_POLLING if follows_repository(options) else ()),
        *tls_flags,
    ]
    for name in ("grpc", "http", "metrics"):
        if address := addresses.get(name):
            host = address.bracketed_host if name == "grpc" else address.host
            scheme = "ipv6:" if name != "grpc" and ":" in host else ""
            if name == "http" and is_http_guarded(options, addresses):
                scheme, host = "unix:", str(workspace.http_socket)
            command += [f"--{name}-address={scheme}{host}", f"--{name}-port={address.port}"]
        else:
            command.append(f"--allow-{name}=false")
    for flag in () if options.allow_admin else (_HTTP_RULE, _GRPC_RULE):
        keyed = {api for apis, _, _ in _rules(flag, options) for api in apis.split(",")}
        if closed := ",".join(api for api in ADMINISTRATION if api not in keyed):
            # Triton cannot turn these off, only demand a key. `ps` shows this one, so it holds
            # a line break, which HTTP and gRPC libraries refuse to send.
            command.append(f"{flag}={closed}:admin-key={secrets.token_hex(8)}\n.")
    return [*command, *options.triton_args]


def grpc_keys(options: Options) -> tuple[tuple[str, str], ...]:
    """The metadata that gets the probe and the gateway past the operator's own restrictions."""
    return tuple(
        (f"triton-grpc-protocol-{key}".lower(), value)
        for apis, key, value in _rules(_GRPC_RULE, options)
        if set(apis.split(",")).difference(ADMINISTRATION)
    )


def triton_environment(options: Options, runtime: Runtime, workspace: Workspace) -> dict[str, str]:
    environment = {
        **os.environ,
        **runtime.environment,
        "PATH": os.pathsep.join([str(runtime.python.parent), *os.get_exec_path()]),
        "PYTHONUNBUFFERED": "1",
        "TMPDIR": str(workspace.temporary),
        "TRITON_VLLM_BACKEND_PATH": str(workspace.code),
        DRAIN_FILE_VARIABLE: str(workspace.drain_file),
        FAULTS_FILE_VARIABLE: str(workspace.faults_file),
        OWN_DEFAULTS_VARIABLE: "1",
        settings.DEPLOYMENT_VARIABLE: os.environ.get(settings.DEPLOYMENT_VARIABLE)
        or _deployment(options),
    }
    # With --model flags no other model could be meant by an idle timeout.
    if options.on_demand or (options.idle_timeout and not options.model_repository):
        environment[settings.ON_DEMAND_VARIABLE] = "1"
    if options.idle_timeout is not None:
        environment[settings.IDLE_TIMEOUT_VARIABLE] = str(options.idle_timeout)
    if options.max_memory:
        environment[settings.MAX_MEMORY_VARIABLE] = str(options.max_memory)
    if options.cache_dir:
        environment[settings.CACHE_DIR_VARIABLE] = str(options.cache_dir.expanduser().absolute())
    if options.cache_size is not None:
        environment[settings.CACHE_SIZE_VARIABLE] = str(options.cache_size)
    if follows_repository(options):
        environment[settings.FOLLOW_FILES_VARIABLE] = "1"
    if options.model_repository:
        environment["PYTHONDONTWRITEBYTECODE"] = "1"  # no __pycache__ in the user's repository
    return environment


def _deployment(options: Options) -> str:
    """What stays the same through restarts, upgrades and changes of port."""
    if isinstance(options.model_repository, Path):
        return deployment_of(options.model_repository)
    if options.model_repository:
        return deployment_name(options.model_repository)
    return deployment_name(
        sorted((n, m.settings["model"]) for n, m in plan_models(options).items())
    )


def _rules(flag: str, options: Options) -> list[tuple[str, str, str]]:
    """The APIs, key and value of each use of a restricting flag after `--`."""
    rule = rf"(?:^|\0){flag}[=\0]([^:\0]+):([^=\0]+)=([^\0]*)"
    return re.findall(rule, "\0".join(options.triton_args))

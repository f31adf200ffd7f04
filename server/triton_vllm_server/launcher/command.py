"""The command line and environment of `tritonserver`."""

import os
import secrets
from collections.abc import Sequence
from pathlib import Path

from triton_vllm_protocol.control import DRAIN_FILE_VARIABLE
from triton_vllm_server.launcher.console import LaunchError
from triton_vllm_server.launcher.options import Options
from triton_vllm_server.launcher.ports import Address
from triton_vllm_server.launcher.runtime.choose import Runtime
from triton_vllm_server.launcher.workspace import Workspace

_ADMINISTRATION = "shared-memory,model-repository,logging,trace"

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
    repository: Path,
    addresses: dict[str, Address],
    tls_flags: Sequence[str],
) -> list[str]:
    command = [
        str(runtime.tritonserver),
        f"--model-repository={repository}",
        f"--backend-directory={workspace.backends}",
        f"--backend-config=python,shm-region-prefix-name={workspace.folder.name}_",
        *tls_flags,
    ]
    for name in ("grpc", "http", "metrics"):
        if address := addresses.get(name):
            host = address.bracketed_host if name == "grpc" else address.host
            scheme = "ipv6:" if name != "grpc" and ":" in host else ""
            command += [f"--{name}-address={scheme}{host}", f"--{name}-port={address.port}"]
        else:
            command.append(f"--allow-{name}=false")
    if not options.allow_admin:
        # Triton cannot turn these off, only demand a key. Nobody is given this one.
        rule = f"{_ADMINISTRATION}:admin-key={secrets.token_hex(16)}"
        command += [f"--http-restricted-api={rule}", f"--grpc-restricted-protocol={rule}"]
    return [*command, *options.triton_args]


def triton_environment(options: Options, runtime: Runtime, workspace: Workspace) -> dict[str, str]:
    environment = {
        **os.environ,
        "PATH": os.pathsep.join([str(runtime.python.parent), *os.get_exec_path()]),
        "PYTHONUNBUFFERED": "1",
        "TMPDIR": str(workspace.temporary),
        "TRITON_VLLM_BACKEND_PATH": str(workspace.code),
        DRAIN_FILE_VARIABLE: str(workspace.drain_file),
    }
    if options.model_repository:
        environment["PYTHONDONTWRITEBYTECODE"] = "1"  # no __pycache__ in the user's repository
    return environment

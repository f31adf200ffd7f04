"""Serving, from flags to the last process: quick checks first, then the runtime, then Triton."""

import contextlib
import functools
import os
import signal
import sys
import threading
from pathlib import Path

import msgspec

from triton_vllm_protocol.http_heads import host_name
from triton_vllm_protocol.uploads import SECRET_VARIABLE
from triton_vllm_server.launcher import command, models, tls
from triton_vllm_server.launcher.console import LaunchError, notify_systemd, say, write
from triton_vllm_server.launcher.http_guard import guard_http
from triton_vllm_server.launcher.live.folder import scan_repository
from triton_vllm_server.launcher.live.mirror import Mirror, Snapshot, try_config
from triton_vllm_server.launcher.live.repository import LiveRepository
from triton_vllm_server.launcher.options import Options
from triton_vllm_server.launcher.ports import ListenAddress, bind, claim_addresses
from triton_vllm_server.launcher.runtime.choose import choose_runtime
from triton_vllm_server.launcher.supervision.gateway import Gateway, gateway_command, page_url
from triton_vllm_server.launcher.supervision.log import refusal_of_config
from triton_vllm_server.launcher.supervision.processes import ProcessGroups
from triton_vllm_server.launcher.supervision.supervisor import ProcessSupervisor
from triton_vllm_server.launcher.supervision.triton import TritonSpec
from triton_vllm_server.launcher.upload_secret import upload_secret
from triton_vllm_server.launcher.workspace import PLAIN_PATH, Workspace


def serve(options: Options) -> None:
    if options.stop_on_stdin_eof:
        threading.Thread(target=_stop_at_end_of_input, daemon=True).start()
    command.check_triton_args(options.triton_args)
    addresses = claim_addresses(options)
    os.environ[SECRET_VARIABLE] = upload_secret()  # for Triton and the gateway alike
    with (
        Workspace.create() as workspace,
        contextlib.closing(ProcessGroups(workspace.folder)) as groups,
    ):
        config = _prepare(options, addresses, workspace)
        if command.is_http_guarded(options, addresses):
            allowed = list(map(host_name, options.allowed_host))
            guard_http(bind("http", addresses["http"]), workspace.http_socket, allowed)
        start_gateway = None
        if ports := {each.port for name, each in addresses.items() if name.startswith("gateway")}:
            arguments = gateway_command(options, addresses, config.target)
            start_gateway = functools.partial(
                Gateway, arguments, ports, groups, verbose=options.verbose
            )
        say("starting Triton; a model may take minutes to download and load")
        ProcessSupervisor(config, start_gateway, groups).run(
            functools.partial(_announce, options, addresses)
        )


def _prepare(
    options: Options, addresses: dict[str, ListenAddress], workspace: Workspace
) -> TritonSpec:
    repository = _repository(options, workspace)
    security = tls.secure(options, str(addresses["grpc"].reachable), workspace.folder)
    target = msgspec.structs.replace(security.target, metadata=command.grpc_keys(options))
    workspace.target_file.write_bytes(msgspec.json.encode(target))
    runtime = choose_runtime(options)
    workspace.install_backend(runtime.backends, models.template_folder() / "1" / "model.py")
    if runtime.embedded and not addresses["grpc"].is_loopback:
        say(
            "warning: the embedded Triton dates from 2024 and lacks later security fixes. Let only "
            f"trusted clients reach {options.host}, or use NVIDIA's current image."
        )
    environment = command.triton_environment(options, runtime, workspace)

    def vet(snapshot: Snapshot) -> str:
        return refusal_of_config(try_config(snapshot, runtime.tritonserver, environment))

    live = None
    if isinstance(repository, Path) and command.follows_repository(options):
        mirror = Mirror(workspace.mirror)
        live = LiveRepository(repository, mirror, workspace.faults_file, vet)
        repository = mirror.repository
    not_tritons = ("gateway", "gateway-grpc", "http" * command.is_http_guarded(options, addresses))
    return TritonSpec(
        command.triton_command(
            options, runtime, workspace, repository, addresses, security.triton_flags
        ),
        environment,
        {address.port for name, address in addresses.items() if name not in not_tritons},
        target,
        workspace,
        options,
        live,
    )


def _repository(options: Options, workspace: Workspace) -> Path | str:
    if isinstance(options.model_repository, str):
        return options.model_repository
    if options.model_repository is None:
        models.write_repository(models.plan_models(options), workspace.repository)
        return workspace.repository
    models.check_repository(options.model_repository)
    for name, folder in scan_repository(options.model_repository).items():
        if folder.fault and command.exits_on_error(options):
            raise LaunchError(f"{name} cannot load: {folder.fault}.")
    may_sleep = options.on_demand or models.has_model_on_demand(options.model_repository)
    if options.idle_timeout and not may_sleep:
        say(
            "warning: no model is on demand, so --idle-timeout has no effect yet. Add --on-demand, "
            'or "on_demand": true in a model.json.'
        )
    if PLAIN_PATH.fullmatch(str(options.model_repository)):
        return options.model_repository
    workspace.repository.symlink_to(options.model_repository)
    return workspace.repository


def _announce(options: Options, addresses: dict[str, ListenAddress], names: list[str]) -> None:
    if address := addresses.get("gateway"):
        say(f"chat with the models at {page_url(options, address)}")
    places = " ".join(f"{name}={address}" for name, address in addresses.items())
    write(f"llm-server is ready: {places} models={','.join(names)}", sys.stdout)
    notify_systemd("READY=1")


def _stop_at_end_of_input() -> None:
    """The parent holds the other end of standard input, so this is how its death shows."""
    with contextlib.suppress(OSError):
        while os.read(0, 4096):
            pass
    os.kill(os.getpid(), signal.SIGTERM)

"""`llm-server --check`: an exit status that says whether a running server really serves."""

import queue
import sys
import threading
from pathlib import Path

import msgspec

from triton_vllm_protocol.control import ModelStatus
from triton_vllm_server.config.load_faults import LoadFault, read_faults
from triton_vllm_server.launcher.console import LaunchError, write
from triton_vllm_server.launcher.options import Options
from triton_vllm_server.launcher.ports import ListenAddress
from triton_vllm_server.launcher.supervision.probe import GrpcTarget, Probe, ProbeError, ProbeResult


def check(options: Options) -> int:
    url = options.url or str(ListenAddress(options.host.strip("[]"), options.grpc_port).reachable)
    own_target, faults = _launchers_own(url)
    answers = _ask(_target(url, options, own_target), options)
    for name in options.model:
        answers.setdefault(name, "not loaded")
    passed = True
    for name, answer in answers.items():
        if options.model and name not in options.model:
            continue
        if isinstance(answer, str):
            passed, state = False, answer
        else:
            passed &= answer.healthy or options.live
            state = _describe(answer)
        write(f"{name}: {state}", sys.stdout)
        for adapter, cause in ({} if isinstance(answer, str) else answer.adapter_faults).items():
            is_broken = isinstance(answer, ModelStatus) and adapter in answer.broken_adapters
            write(
                f"{name}:{adapter}: {'broken' if is_broken else 'serves as before'} ({cause})",
                sys.stdout,
            )
    for name, fault in faults.items():
        if name not in answers and not options.model:
            passed &= not fault.is_outage or options.live
            write(f"{name}: not loaded ({fault.cause})", sys.stdout)
    if not answers and not options.live:
        raise LaunchError(f"the server at {url} has no model on this backend loaded.")
    return 0 if passed else 1


def _describe(status: ModelStatus) -> str:
    gib = round((status.memory_bytes or 0) / 2**30, 2)
    memory = f" in {gib:.2f} GiB" if gib else ""
    return status.state + memory + (f" ({status.detail})" if status.detail else "")


def _ask(target: GrpcTarget, options: Options) -> dict[str, ProbeResult]:
    probe = Probe(target)
    results: queue.SimpleQueue[dict[str, ProbeResult] | ProbeError] = queue.SimpleQueue()

    def ask() -> None:
        try:
            answers = probe.statuses(list(probe.loaded()))
            if not (options.live or options.model or probe.is_ready()):
                answers["Triton"] = "not ready: a model is loading, or failed to"
            results.put({name: each for name, each in answers.items() if not _is_removed(each)})
        except ProbeError as error:
            results.put(error)

    threading.Thread(target=ask, daemon=True).start()
    try:
        result = results.get(timeout=options.check_timeout)
    except queue.Empty:
        silence = f"no answer from {target.url} in {options.check_timeout:g} s."
        raise LaunchError(silence) from None
    finally:
        probe.close()
    if isinstance(result, ProbeError):
        raise LaunchError(f"cannot check {target.url}: {result}")
    return result


def _is_removed(answer: ProbeResult) -> bool:
    return isinstance(answer, ModelStatus) and answer.removed


def _target(url: str, options: Options, launchers_own: GrpcTarget | None) -> GrpcTarget:
    metadata = tuple(options.metadata)
    if options.tls or options.tls_ca or options.tls_cert or options.tls_server_name:
        ca, cert, key = map(_text, (options.tls_ca, options.tls_cert, options.tls_key))
        return GrpcTarget(url, True, ca, cert, key, options.tls_server_name, metadata)
    return (None if metadata else launchers_own) or GrpcTarget(url, metadata=metadata)


def _launchers_own(url: str) -> tuple[GrpcTarget | None, dict[str, LoadFault]]:
    """Of this user's llm-server at `url`: its credentials, and the models that it cannot load."""
    if sys.platform != "linux":
        return None, {}
    from triton_vllm_server.launcher.workspace import Workspace

    for workspace in Workspace.existing():
        try:
            target = msgspec.json.decode(workspace.target_file.read_bytes(), type=GrpcTarget)
        except (OSError, msgspec.DecodeError):
            continue  # it is starting or stopping
        if target.url == url.replace("localhost:", "127.0.0.1:") and workspace.is_locked():
            return target, read_faults(workspace.faults_file)
    return None, {}


def _text(path: Path | None) -> str | None:
    return str(path) if path else None

"""`llm-server --check`: an exit status that says whether a running server really serves."""

import queue
import sys
import threading
from pathlib import Path

import msgspec

from triton_vllm_server.launcher.console import LaunchError, write
from triton_vllm_server.launcher.options import Options
from triton_vllm_server.launcher.ports import Address
from triton_vllm_server.launcher.probe import Answer, Endpoint, Probe, ProbeError


def check(options: Options) -> int:
    endpoint = _endpoint(options)
    answers = _ask(endpoint, options)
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
            state = answer.state + (f" ({answer.detail})" if answer.detail else "")
        write(f"{name}: {state}", sys.stdout)
    if not answers and not options.live:
        raise LaunchError(f"the server at {endpoint.url} has no model on this backend loaded.")
    return 0 if passed else 1


def _ask(endpoint: Endpoint, options: Options) -> dict[str, Answer]:
    probe = Probe(endpoint)
    results: queue.SimpleQueue[dict[str, Answer] | ProbeError] = queue.SimpleQueue()

    def ask() -> None:
        try:
            answers = probe.statuses(list(probe.loaded()))
            if not (options.live or options.model or probe.is_ready()):
                answers["Triton"] = "not ready: a model is loading, or failed to"
            results.put(answers)
        except ProbeError as error:
            results.put(error)

    threading.Thread(target=ask, daemon=True).start()
    try:
        result = results.get(timeout=options.check_timeout)
    except queue.Empty:
        silence = f"no answer from {endpoint.url} in {options.check_timeout:g} s."
        raise LaunchError(silence) from None
    finally:
        probe.close()
    if isinstance(result, ProbeError):
        raise LaunchError(f"cannot check {endpoint.url}: {result}")
    return result


def _endpoint(options: Options) -> Endpoint:
    url = options.url or str(Address(options.host.strip("[]"), options.grpc_port).reachable)
    metadata = tuple(options.metadata)
    if options.tls or options.tls_ca or options.tls_cert or options.tls_server_name:
        ca, cert, key = map(_text, (options.tls_ca, options.tls_cert, options.tls_key))
        return Endpoint(url, True, ca, cert, key, options.tls_server_name, metadata)
    return (None if metadata else _launchers_own(url)) or Endpoint(url, metadata=metadata)


def _launchers_own(url: str) -> Endpoint | None:
    """Borrow the credentials of this user's llm-server at `url`, so a probe needs none."""
    if sys.platform != "linux":
        return None
    from triton_vllm_server.launcher.workspace import Workspace

    for workspace in Workspace.existing():
        try:
            endpoint = msgspec.json.decode(workspace.endpoint_file.read_bytes(), type=Endpoint)
        except (OSError, msgspec.DecodeError):
            continue  # it is starting or stopping
        if endpoint.url == url.replace("localhost:", "127.0.0.1:") and workspace.is_locked():
            return endpoint
    return None


def _text(path: Path | None) -> str | None:
    return str(path) if path else None

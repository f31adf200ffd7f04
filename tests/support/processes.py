"""Finding and ending the processes that a test started."""

import contextlib

import psutil


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def tree(process):
    """The living among `process` and its descendants."""
    try:
        return [each for each in (process, *process.children(recursive=True)) if is_alive(each)]
    except psutil.NoSuchProcess:
        return []


def arguments(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []


def role(process):
    """`triton`, `stub`, `warm parent`, `front end`, `engine` or `other`."""
    program = "".join(arguments(process)[:1])
    if program.endswith("tritonserver"):
        return "triton"
    if program.endswith("triton_python_backend_stub"):
        return "stub"
    if program.startswith(("VLLM::EngineCore", "VLLM::Worker")):
        return "engine"
    if program.startswith("triton-vllm:") and "grammar" not in " ".join(arguments(process)):
        return "warm parent" if "warm parent" in " ".join(arguments(process)) else "front end"
    return "other"


def pss(processes):
    """Their memory in bytes, with each shared page divided among its users."""
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total


def send_signal(processes, signal):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal)

"""`make test-gpu`: what has only been read or simulated, on a real card. It writes a report."""

import subprocess
import sys
import time
from pathlib import Path

from triton_vllm_server.launcher.console import LaunchError
from triton_vllm_server.launcher.runtime.gpu import choose_device
from triton_vllm_server.launcher.runtime.interpreter import find_base_python

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "results"
TESTS = {
    "NVIDIA's contract, adapters, OpenAI's routes and other tasks": [
        *("tests/backend/test_contract.py", "tests/backend/test_adapters.py"),
        *("tests/gateway/test_openai_completions.py", "tests/gateway/test_openai_chat.py"),
        *("tests/tasks/test_scores.py", "tests/tasks/test_speech.py"),
    ],
    "A kill in the midst of streams": ["tests/engine/test_hand_over.py"],
    "A sleep and a wake": [
        "tests/launcher/test_on_demand.py::test_a_plain_client_wakes_a_model_that_probes_leave_asleep"
    ],
}
RACE = ["--models", "Qwen/Qwen2.5-1.5B-Instruct", "--settings", "untuned", "--modes", "sampled"]
RACE += ["--streams", "1", "64", "256", "--contenders", "vllm-serve", "gateway"]


def run(title, *arguments):
    """Whether it passed, and its row of the report. Its output goes to `gpu.log`."""
    print(f"{title}...", flush=True)
    began = time.monotonic()
    with (RESULTS / "gpu.log").open("a") as log:
        line = [sys.executable, "-m", *map(str, arguments)]
        has_passed = not subprocess.run(line, cwd=ROOT, stdout=log, stderr=log).returncode
    minutes = (time.monotonic() - began) / 60
    return has_passed, f"| {title} | {'passed' if has_passed else '**failed**'} | {minutes:.0f} |"


def main():
    try:
        choose_device("gpu", find_base_python())
    except LaunchError as error:
        return f"make test-gpu needs a GPU: {str(error).rpartition(chr(10))[0]}"
    if "--check" in sys.argv:
        return None
    RESULTS.mkdir(exist_ok=True)
    for earlier in (RESULTS / "gpu.log", race := RESULTS / "gpu" / "results.md"):
        earlier.unlink(missing_ok=True)
    steps = [run(title, "pytest", "--timeout=1800", *files) for title, files in TESTS.items()]
    steps.append(
        run("The race against `vllm serve`", "benchmarks.serving", *RACE, "--out", race.parent)
    )
    table = ["| Step | Outcome | Minutes |", "|---|---|---|", *(row for _, row in steps)]
    card = subprocess.getoutput("nvidia-smi --query-gpu=name,driver_version --format=csv,noheader")
    parts = ["# On a GPU", card, "\n".join(table), race.read_text() if race.exists() else ""]
    (RESULTS / "gpu.md").write_text(report := "\n\n".join(parts))
    print(report)
    return None if all(has_passed for has_passed, _ in steps) else "See results/gpu.log."


if __name__ == "__main__":
    sys.exit(main())

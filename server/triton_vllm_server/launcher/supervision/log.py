"""Show the part of Triton's log that an operator needs, and find the cause of a failed start."""

import contextlib
import json
import queue
import re
import sys
import time
from collections import deque
from pathlib import Path

from triton_vllm_server.launcher.console import write
from triton_vllm_server.launcher.runtime.machine import cache_folder

_KEPT_LINES = 2000
_KEPT_LOGS = 20
_MAX_CAUSE = 600
_OURS = "[triton-vllm]"
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_TRITON_LINE = re.compile(r"(?:([IWE])\d{4} \S+|\S+Z ([IWE])) \d+ \S+:\d+\] ?(.*)")
_ROUTINE = re.compile(
    r"(\(.*\) )?(INFO|DEBUG) |Signal \(15\)|\+-|\| |$|.*\d%( Completed )?\|"
    r"|.*\[shutdown\] Process manager: force killing"  # as we ask it to, when a model sleeps
)
_VARYING = re.compile(r"\(\w+ pid=\d+\) |\d+")
_FAILURE = re.compile(r"^E\d|ERROR|Error|Traceback|  File ")
_LOAD_FAILURE = re.compile(
    r"(?:failed to load(?: model)?|Poll failed for model directory) '(?P<model>[^']+)'"
    r"(?: version \d+)?: "
    r"(?:(?:Internal|Invalid argument|Unavailable|Not found|Unknown): )?"
    r"(?:TritonModelException: )?(?P<why>.*)"
)
_ECHO_OF_FAILURE = re.compile(r"Failed to create instance|failed to load '")
_STUBS_TRACE = re.compile(r"At:$|  .*\(\d+\): \S+$")
_WAKE = re.compile(
    r"\[triton-vllm\] (?P<model>\S+): "
    r"(?:(?P<begins>it wakes)|it is awake|a new engine is serving|the engine failed)"
)
_LOADED = re.compile(r"successfully loaded '(?P<model>[^']+)'")
_PYDANTIC_FRAME = re.compile(r"^ValidationError: .*? Value error, | \[type=value_error, .*")
_ENGINE_ERROR = re.compile(r"\(\w+ pid=\d+\) ERROR .*?\] ([\w.]*(?:Error|Exception): .+)")
_REMEDIES = {
    r"Available memory on node": "Close other programs, or lower kv_cache_memory_bytes.",
    r"not a valid model identifier|Repository Not Found|Invalid repository ID|gated repo": (
        "Check the model's name, and set HF_TOKEN if it is private or gated."
    ),
    r"Stub process .* is not healthy": (
        "Its Python process died, perhaps out of memory; if so, load fewer or smaller models."
    ),
    r"No space left": "Free some disk space, or set HF_HOME to a folder on a larger disk.",
    r"shared memory (pool|region)": "Enlarge /dev/shm; with Docker, pass --shm-size=1g.",
    r"already in use": "Stop the program that holds the port, or choose another.",
    r"libpython[\d.]+so": "Install the shared library of the runtime's Python.",
    r"unrecognized option|invalid option|requires an argument": "Check the flags after `--`.",
}


class TritonLog:
    """Takes the lines of one Triton, its stubs and their engines."""

    def __init__(self, *, verbose: bool) -> None:
        # Each model whose load has ended, with the cause if it failed.
        self.loads: queue.SimpleQueue[tuple[str, str]] = queue.SimpleQueue()
        self._serving = False  # until then, all but our own lines are held back
        self._start_up_lines: set[str] = set()
        self._waking: set[str] = set()
        self._verbose = verbose
        self._lines: deque[str] = deque(maxlen=_KEPT_LINES)
        self._failures: dict[str, str] = {}
        self._is_echoing = False
        self._first_error = ""
        self._engine_error = ""

    def start_serving(self) -> None:
        """Show warnings from now on, but not those of the start: each new engine repeats them."""
        harmless = [line for line in list(self._lines) if not _FAILURE.search(line)]
        self._start_up_lines = {_VARYING.sub("", line) for line in harmless}
        self._serving = True

    def add(self, line: str) -> None:
        line = _COLOUR.sub("", line)
        self._lines.append(line)
        parts = _TRITON_LINE.match(line)
        level = parts and (parts[1] or parts[2])
        if parts and self._note_load(_unquote(parts[3])):
            level = "I"  # whoever reads `loads` tells of it
        elif parts and level == "E" and "failed to start" in line:
            self._first_error = self._first_error or _unquote(parts[3])
        elif not parts and not self._first_error and re.match(r"\S*tritonserver: |error", line):
            self._first_error = line
        elif not self._engine_error and (raised := _ENGINE_ERROR.match(line)):
            self._engine_error = raised[1]
        notable = level != "I" if parts else not _ROUTINE.match(line)
        if parts:
            self._is_echoing = bool(_ECHO_OF_FAILURE.search(line))
        notable = notable and not (self._is_echoing and (parts or _STUBS_TRACE.match(line)))
        notable = self._is_news(line, is_tritons=bool(parts)) and notable
        # The traceback of a failed load belongs in the saved log; its cause is told afterwards.
        ours = _OURS in line and (self._serving or "Traceback (most recent" not in line)
        if ours and parts and not self._verbose:
            # Indented, a later line of the message cannot pass for a new entry.
            message = _unquote(parts[3]).replace("\n", "\n    ")
            write(f"{time.strftime('%F %T')} {message}", sys.stderr)
        elif self._verbose or ours or (self._serving and notable):
            write(line, sys.stderr)

    def failures(self) -> list[str]:
        return [f"{model} did not load: {why}" for model, why in list(self._failures.items())]

    def diagnosis(self, ending: str) -> str:
        """A few lines on why the start failed, with the remedy where it is known."""
        causes = self.failures()
        if not causes:
            last = [line for line in list(self._lines) if line.strip()][-3:]
            causes = [f"Triton {ending} before it was ready:", self._first_error]
            causes[1:] = causes[1:] if self._first_error else last
        report = "\n".join(cause[:_MAX_CAUSE] for cause in causes)
        remedies = [remedy for sign, remedy in _REMEDIES.items() if re.search(sign, report)]
        saved = None if self._verbose else self._save()
        return "\n".join([report, *remedies, *([f"The log is in {saved}"] if saved else [])])

    def _is_news(self, line: str, *, is_tritons: bool) -> bool:
        """A model on demand gives the warnings of its start only as it wakes."""
        if wake := _WAKE.search(line):
            (self._waking.add if wake["begins"] else self._waking.discard)(wake["model"])
        if self._waking and not is_tritons and not _FAILURE.search(line):
            return False
        return _VARYING.sub("", line) not in self._start_up_lines

    def _note_load(self, message: str) -> bool:
        if loaded := _LOADED.match(message):
            self.loads.put((loaded["model"], ""))
        elif failure := _LOAD_FAILURE.match(message):
            why = _PYDANTIC_FRAME.sub("", failure["why"])
            if "root cause" in why:  # one of several workers only logs its exception
                why, self._engine_error = self._engine_error or why, ""
            if not self._serving:
                self._failures.setdefault(failure["model"], why)
            self.loads.put((failure["model"], why[:_MAX_CAUSE] or "Triton gave no cause"))
            return True
        return False

    def _save(self) -> Path | None:
        with contextlib.suppress(OSError):
            folder = cache_folder() / "logs"
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            file = folder / f"start-{time.time_ns()}.log"
            file.write_text("\n".join(list(self._lines)) + "\n", errors="replace")
            for old in sorted(folder.glob("start-*.log"))[:-_KEPT_LOGS]:
                old.unlink()
            return file
        return None


def refusal_of_config(log: str) -> str:
    """Why Triton could not read a model's folder, by its whole log, or nothing."""
    messages = (_unquote(parts[3]) for parts in _TRITON_LINE.finditer(log))
    refusals = (_LOAD_FAILURE.match(each) for each in messages if each.startswith("Poll failed"))
    detail = re.search(r"Error parsing text-format \S+ (.*)", log)
    why = next((each["why"] for each in refusals if each), "")
    return f"config.pbtxt:{detail[1]}" if why and detail else why


def _unquote(message: str) -> str:
    """Triton writes each message as a JSON string."""
    try:
        return str(json.loads(message))
    except ValueError:
        return message

"""What a real pseudo-terminal receives."""

import os
import pty
import re
from contextlib import suppress

import pytest

ATTACK = "\x1b]0;owned\x07\x1b[31;5m\x9b2J[bold]"


def on_a_terminal(job, *flags, until=None):
    """Everything that the terminal was sent. The job is stopped once `until` has appeared."""
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    seen = b""
    with job.start(*flags, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        with suppress(OSError):
            while piece := os.read(ours, 65536):
                seen += piece
                if until and re.search(until, seen.decode(errors="ignore")):
                    process.terminate()
                    until = None
    os.close(ours)
    return seen.decode()


def test_a_terminal_gets_a_bar_live_text_and_a_summary(job):
    # The live line shows only an answer's end, so every stretch of it holds the attack.
    job.prompts(["quick", "!delay=0.1 !say=" + f"{ATTACK} alive alive " * 200])
    seen = on_a_terminal(job, "-s", "--max-tokens=1000", until=r"alive alive(?s:.*)left")
    assert re.search(r"━.*1/2 rows, [\d,]+ tokens/s, 0 failed, .* left", seen)
    assert re.search(r"First token: p50 .* p99 .*\nWhole row: p50", seen)
    assert "\\x1b]0;owned" in seen and "\x1b]0" not in seen


@pytest.mark.parametrize(
    "flags",
    [
        ("-v",),
        ("--dry-run",),
        ("--results-file=-",),
        ("--prompt", f"!say={ATTACK}", "-s"),
    ],
)
def test_model_output_cannot_command_the_terminal(job, flags):
    job.prompts([f"!say={ATTACK}"])
    seen = on_a_terminal(job, *flags)
    assert "\\x1b]0;owned\\x07\\x1b[31;5m\\x9b2J[bold]" in seen
    assert not re.search("\x1b]0|\x07|\x1b\\[31;5m|\x9b", seen)

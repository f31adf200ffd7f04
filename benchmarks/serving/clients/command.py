"""The real `llm-client` command, from a file of prompts to a file of results."""

import dataclasses
import json
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.serving.load import SAMPLING, LoadGenerator
from tests.support.runtime import command

_SEPARATOR = "\n\n=========\n\n"


class Generator(LoadGenerator):
    def __init__(self, url, model):
        self.line = [command("llm-client"), "--url", url, "--model", model]
        self.start_up = None

    async def run(self, cell):
        """The other contenders start before the clock does, so a one-token job is subtracted."""
        if self.start_up is None:  # this is the warm-up
            nothing = dataclasses.replace(cell, requests=1, max_tokens=1)
            self.start_up = min(self._job(nothing)[0] for _ in range(4))
        seconds, texts = self._job(cell)
        # The noise of a start would swamp a job that is not much longer than one.
        subtracted = self.start_up if seconds > 2 * self.start_up else 0
        return {"seconds": seconds - subtracted, "subtracted_seconds": subtracted, "texts": texts}

    def _job(self, cell):
        with tempfile.TemporaryDirectory() as folder:
            prompts, results = Path(folder, "prompts.txt"), Path(folder, "results.txt")
            prompts.write_text("".join(f"{cell.prompt(index)}\n" for index in range(cell.requests)))
            line = [
                *self.line,
                *("--input-prompts", prompts, "--results-file", results),
                *("--concurrency", str(cell.streams), "--max-tokens", str(cell.max_tokens)),
                *("--top-p", "1", "--sampling-parameters", json.dumps(SAMPLING)),
                "--exclude-inputs-in-outputs",
                *(["--streaming-mode"] if cell.streamed else []),
            ]
            began = time.perf_counter()
            subprocess.run(line, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, check=True)
            seconds = time.perf_counter() - began
            return seconds, results.read_bytes().decode().split(_SEPARATOR)[:-1]

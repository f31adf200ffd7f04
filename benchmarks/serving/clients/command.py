"""The real `llm-client` command, from a file of prompts to a file of results."""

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

    async def run(self, cell):
        """The command's own start counts too."""
        with tempfile.TemporaryDirectory() as folder:
            prompts, results = Path(folder, "prompts.txt"), Path(folder, "results.txt")
            prompts.write_text("".join(f"{cell.prompt(index)}\n" for index in range(cell.requests)))
            line = [
                *self.line,
                *("--input-prompts", prompts, "--results-file", results, "--overwrite"),
                *("--concurrency", str(cell.streams), "--max-tokens", str(cell.max_tokens)),
                *("--top-p", "1", "--sampling-parameters", json.dumps(SAMPLING)),
                "--exclude-inputs-in-outputs",
                *(["--streaming-mode"] if cell.streamed else []),
            ]
            began = time.perf_counter()
            subprocess.run(line, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, check=True)
            seconds = time.perf_counter() - began
            texts = results.read_bytes().decode().split(_SEPARATOR)[:-1]
            return {"seconds": seconds, "texts": texts}

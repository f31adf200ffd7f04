"""Running `llm-client` as a user does, and reading what it wrote."""

import csv
import json
import subprocess
from contextlib import contextmanager

from tests.support.runtime import command
from tests.support.waiting import wait_until

SEPARATOR = "\n\n=========\n\n"
PASS, FAIL = "PASS: vLLM example\n", "FAIL: vLLM example\n"


class Folder:
    """A working directory, with `llm-client` pointed at one server."""

    def __init__(self, path, url):
        self.path = path
        self.url = url

    def __truediv__(self, name):
        return self.path / name

    def line(self, *flags):
        return [command("llm-client"), *(["-u", self.url] if self.url else []), *map(str, flags)]

    def run(self, *flags, status=0, **options):
        options = {"stdin": subprocess.DEVNULL} | options if "input" not in options else options
        done = subprocess.run(
            self.line(*flags), cwd=self.path, capture_output=True, encoding="utf-8", **options
        )
        assert "Traceback" not in done.stderr, done.stderr
        assert done.returncode == status, done.stderr
        return done

    @contextmanager
    def start(self, *flags, **options):
        """Standard error goes to `self.log`."""
        with (self / "log").open("w") as log:
            options = {"stdout": subprocess.DEVNULL, "stderr": log} | options
            process = subprocess.Popen(self.line(*flags), cwd=self.path, **options)
        try:
            yield process
        finally:
            process.kill()
            process.wait()
        assert "Traceback" not in self.log, self.log

    @property
    def log(self):
        return (self / "log").read_text()

    def prompts(self, prompts, name="prompts.txt"):
        (self / name).write_text("".join(f"{prompt}\n" for prompt in prompts))
        return list(prompts)

    def jsonl(self, rows, name="in.jsonl"):
        self.prompts([row if isinstance(row, str) else json.dumps(row) for row in rows], name)

    def rows(self, name="out.jsonl"):
        with (self / name).open(newline="", encoding="utf-8-sig") as file:
            return list(csv.DictReader(file) if name.endswith(".csv") else map(json.loads, file))

    def count(self, name="out.jsonl"):
        path = self / name
        row_end = SEPARATOR.encode() if name.endswith(".txt") else b"\n"
        return path.read_bytes().count(row_end) if path.exists() else 0

    def wait_for_rows(self, count, name="out.jsonl", timeout=300):
        wait_until(lambda: self.count(name) >= count, f"{count} rows", timeout)

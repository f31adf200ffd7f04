"""Replay a Dockerfile without Docker: this machine is the base, and a folder holds what is added.

Steps that manage the base's own packages or users are left out. An instruction that this module
does not know is an error, so that none is passed over unseen.
"""

import json
import os
import re
import shutil
from string import Template

from tests.deploy.files import DEPLOY
from tests.deploy.tools import run, running
from tests.support.runtime import ROOT

DOCKERFILES = sorted(path.name for path in DEPLOY.glob("Dockerfile*"))

_CONTEXT_MOUNT = "--mount=type=bind,target=/src "
_NEEDS_ROOT = ("apt-get ", "useradd ", "install -d -o ")
_NO_EFFECT_ON_FILES = ("ARG", "CMD", "EXPOSE", "FROM", "USER", "WORKDIR")
_MOVED = re.compile(r"(?<![\w/-])/(?=opt/|src\b|cache\b|data\b)")


def instructions(dockerfile):
    text = re.sub(r"^\s*#.*\n", "", (DEPLOY / dockerfile).read_text(), flags=re.MULTILINE)
    lines = text.replace("\\\n", "").splitlines()
    return [tuple(line.split(maxsplit=1)) for line in lines if line.strip()]


def last(dockerfile, instruction):
    return dict(instructions(dockerfile))[instruction]


def default_command(dockerfile):
    return json.loads(last(dockerfile, "CMD"))


def copy_context(folder):
    """Only what .dockerignore lets through, so that a build which needs more fails."""
    rules = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if line[0] != "#"]
    assert rules[0] == "*", "expected a list of exceptions"
    folder.mkdir(parents=True)
    for name in (rule[1:] for rule in rules if rule.startswith("!")):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=lambda *_: ["__pycache__"])
        else:
            shutil.copy(ROOT / name, folder / name)


class Image:
    """`base` is the base image's environment. Variables in `kept` ignore the ENV instructions."""

    def __init__(self, dockerfile, root, base, kept=None):
        self.dockerfile, self.root, self._kept = dockerfile, root, kept or {}
        inherited = {name: value for name, value in os.environ.items() if _is_inherited(name)}
        self.environment = inherited | base | self._kept
        self.printed = ""

    def build(self):
        copy_context(self.root / "src")
        (self.root / "cache").mkdir()
        for instruction, text in instructions(self.dockerfile):
            if instruction == "ENV":
                self._set_variables(_MOVED.sub(f"{self.root}/", text))
            elif instruction == "RUN":
                self._run_step(text.removeprefix(_CONTEXT_MOUNT).strip())
            else:
                assert instruction in _NO_EFFECT_ON_FILES, f"cannot replay {instruction}"
        shutil.rmtree(self.root / "src")
        return self

    def run(self, *command, **options):
        return run(*command, env=self.environment, cwd=self.root, **options)

    def start(self, *command):
        return running(*command, env=self.environment, cwd=self.root)

    def _set_variables(self, text):
        pairs = (assignment.split("=", 1) for assignment in text.split())
        new = {name: Template(value).substitute(self.environment) for name, value in pairs}
        self.environment |= new | self._kept

    def _run_step(self, script):
        if not script.startswith(_NEEDS_ROOT):
            self.printed += self.run("sh", "-c", _MOVED.sub(f"{self.root}/", script)).stdout


def _is_inherited(name):
    """Mirrors and certificates carry over. What could lead back to the checkout does not."""
    return not name.startswith(("PYTHON", "TRITON_VLLM_", "VIRTUAL_ENV"))

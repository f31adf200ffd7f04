"""Every Python example in docs/sdk.md prints what the page says."""

import ast
import asyncio
import re
import subprocess
import sys

import pytest

from tests.support.runtime import ROOT

PAGE = (ROOT / "docs" / "sdk.md").read_text()
PROGRAM, *SNIPPETS = re.findall(r"```python\n(.*?)```\n\n```text\n(.*?)```", PAGE, re.DOTALL)


def test_every_example_shows_its_output():
    assert PAGE.count("```python") == 1 + len(SNIPPETS)


def test_the_first_program(stack):
    source, shown = PROGRAM
    source = source.replace("localhost:8001", f"localhost:{stack.grpc_port}")
    assert subprocess.check_output([sys.executable, "-c", source], text=True) == shown


@pytest.mark.parametrize(("source", "shown"), SNIPPETS, ids=range(len(SNIPPETS)))
async def test_a_snippet(client, capsys, source, shown):
    code = compile(source, "docs/sdk.md", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    await eval(code, {"asyncio": asyncio, "client": client})
    assert capsys.readouterr().out == shown

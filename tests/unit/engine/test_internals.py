"""The list of vLLM's internals and the version check, against a small stand-in package."""

import ast
import re
import sys
from pathlib import Path

import pytest

from triton_vllm_server.config.settings import SettingsError
from triton_vllm_server.engine import internals, versions

ENGINE = """
class Engine:
    size: int
    def __init__(self): self.handler = None
    def run(self, prompt, params, *, priority=0): ...
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    files = {"engine": ENGINE, "broken": "import absent", "__init__": ""}
    files["platforms"] = "class current_platform: is_cpu = bool"
    (tmp_path / "vllm").mkdir()
    for name, text in files.items():
        (tmp_path / "vllm" / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)

    def install(**packages):
        for name, version in packages.items():
            (folder := tmp_path / f"{name}-{version}.dist-info").mkdir()
            (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")

    yield install
    for name in [name for name in sys.modules if name.partition(".")[0] == "vllm"]:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("modules", "entry", "difference"),
    [
        ("engine", "Engine.run(prompt, params, priority=)", None),
        ("engine", "Engine.run(text, params)", None),
        ("newer.place | engine", "Engine: size handler run", None),
        ("v1.worker.gpu_model_runner", "GPUModelRunner", None),
        ("engine", "Engine.stop() or Engine: size", None),
        ("engine", "Engine.stop() or Motor", "vllm.engine.Engine.stop is missing"),
        ("engine", "Engine.stop()", "vllm.engine.Engine.stop is missing"),
        ("engine", "Engine: size queue", "vllm.engine.Engine.queue is missing"),
        ("engine", "Engine.run(prompt)", "is now Engine.run(self, prompt, params, priority)"),
        ("engine", "Engine.run(params, prompt)", "Engine.run(params, prompt) is now"),
        ("engine", "Engine.run(prompt, params, lora=)", "lora=) is now"),
        ("gone", "Engine", "vllm.gone cannot be imported"),
        ("broken | engine", "Engine", "No module named 'absent'"),
    ],
)
def test_a_difference_is_named(install, modules, entry, difference):
    found = list(internals.compare({modules: [entry]}))
    assert [difference in each for each in found] == [True] if difference else not found


def test_a_newer_release_warns_and_is_refused_only_for_what_it_lacks(install, monkeypatch, caplog):
    monkeypatch.setattr(internals, "INTERNALS", {"engine": ["Engine"]})
    versions.check_if_untested(f"{versions.NEWEST_TESTED_VLLM}.1")
    assert not caplog.text
    versions.check_if_untested("1.0.0")
    assert "vLLM 1.0.0 is untested" in caplog.text
    internals.INTERNALS["engine"].append("Engine.stop")
    with pytest.raises(SettingsError, match=r"vLLM 1.0.0: vllm.engine.Engine.stop is missing"):
        versions.check_if_untested("1.0.0")


@pytest.mark.parametrize(
    ("packages", "message"),
    [
        ({}, "vLLM is not installed"),
        ({"vllm": "0.27.1+nv26.8"}, "too old; the backend supports 0.29 to"),
        ({"vllm": "0.29.0", "openai": "2.25.0", "pydantic": "2.10.6"}, "pydantic 2.10.6 is too"),
    ],
)
def test_too_old(install, packages, message):
    install(**packages)
    with pytest.raises(SettingsError, match=message):
        versions.check_versions()


def test_all_that_the_engine_imports_from_vllm_is_listed():
    listed = set()
    for modules, entries in (*internals.INTERNALS.items(), *internals.CPU_INTERNALS.items()):
        if "|" not in modules:  # those come from `find`
            listed |= {f"vllm.{modules}.{re.split('[.(:]', each)[0]}" for each in entries}
            listed.add(f"vllm.{modules}")
    imported = {
        f"{node.module}.{alias.name}"
        for file in Path(internals.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "vllm"
        for alias in node.names
    }
    assert "vllm.v1.engine.async_llm.AsyncLLM" in imported
    assert not imported - listed, "add these to engine/internals.py"

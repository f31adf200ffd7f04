"""A program written against the last release still finds what it calls."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.release import released

pytestmark = pytest.mark.extended


def surface(python):
    script = Path(__file__).with_name("public_surface.py")
    return set(subprocess.check_output([python, script], text=True).splitlines())


def test_released_names_and_signatures_hold():
    old, new = surface(released("python")), surface(sys.executable)
    assert "Client.generate prompt 1 required" in old
    assert not old - new
    new_demands = {fact.split()[0] for fact in new - old if fact.endswith(" required")}
    assert not new_demands & {fact.split()[0] for fact in old}

"""Check other releases of vLLM: `make test-compat`, or one of them with `ARGS="-k 26.10"`.

The file is named check_*.py so that the test suites, which install no release, pass it by.
"""

import sys
from pathlib import Path

import pytest

sys.exit(pytest.main([str(Path(__file__).with_name("check_releases.py")), *sys.argv[1:]]))

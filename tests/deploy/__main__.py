"""Validate what is under deploy/: `make check-deploy`. Arguments go to pytest.

The files are named check_*.py so that the test suites, which install no programs for them, pass
them by.
"""

import sys
from pathlib import Path

import pytest

sys.exit(pytest.main([str(Path(__file__).parent), "-o", "python_files=check_*.py", *sys.argv[1:]]))

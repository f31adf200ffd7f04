"""`python -m triton_vllm_server.engine.check`: all that can run with no device and no model.

An image runs this as it builds, so that a base that the backend cannot use fails there.
"""

import importlib
import pkgutil
import sys

from triton_vllm_server import engine
from triton_vllm_server.config.settings import SettingsError
from triton_vllm_server.engine.versions import check_internals, check_versions, is_tested_on_a_cpu


def check() -> str:
    version = check_versions()
    check_internals(version)

    from vllm.platforms import current_platform

    for module in pkgutil.walk_packages(engine.__path__, f"{engine.__name__}."):
        if ".cpu" not in module.name or (current_platform.is_cpu() and is_tested_on_a_cpu()):
            importlib.import_module(module.name)

    return f"the backend can use vLLM {version}"


if __name__ == "__main__":
    try:
        print(check())
    except SettingsError as error:
        sys.exit(str(error))

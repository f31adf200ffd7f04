"""The runtime's inputs (`*.in`, `*.overrides`) and the locks made from them (`*.txt`)."""

from pathlib import Path
from typing import Final, Literal

Device = Literal["cpu", "gpu"]
DEVICES: Final[tuple[Device, ...]] = ("cpu", "gpu")
PYTHON_VERSIONS: Final = ("3.12", "3.11")
FOLDER: Final = Path(__file__).parent


def lock_file(device: Device, python_version: str) -> Path:
    return FOLDER / f"{device}-{python_version}.txt"

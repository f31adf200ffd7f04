"""What shows of a file of weights before an engine reads it."""

from pathlib import Path


def damage_in(file: Path) -> str:
    """By its header, which shows a copy that was cut off."""
    from safetensors import SafetensorError, safe_open  # the runtime has it, the launcher need not

    try:
        if file.suffix == ".safetensors" and file.exists():
            safe_open(file, "numpy")
    except (SafetensorError, OSError) as error:
        return f"{file.name} is damaged or half written: {error}"
    return ""

"""The adapters that gateways have sent one model. All its instances share their folder."""

import fcntl
import shutil
import zlib
from pathlib import Path
from typing import Final

import msgspec

from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.uploads import ADAPTER_FILES, PIECE_BYTES, Order, Wanted
from triton_vllm_server.config.files import write_whole
from triton_vllm_server.config.server_folder import ServerFolder
from triton_vllm_server.config.settings import Settings

_TABLE: Final = "table.json"
_Table = dict[str, tuple[str | None, float]]
"""By adapter, the version and the time of its newest order."""


def folder_of(server: ServerFolder, model: str) -> Path:
    return server.path / f"uploads-{zlib.crc32(model.encode()):08x}"


def uploaded(folder: Path | None) -> dict[str, Path]:
    """Each adapter's files, in a folder that is named after their version."""
    if folder is None:
        return {}
    return {name: folder / version for name, (version, _) in _read(folder).items() if version}


def carry_out(order: Order, settings: Settings) -> Wanted | None:
    """None once nothing more is needed."""
    folder = settings.uploads
    assert folder
    if unknown := order.sizes.keys() - ADAPTER_FILES:
        raise InvalidArgumentError(f"an adapter has no file {min(unknown)!r}")
    settings.check_size("the adapter", sum(order.sizes.values()), "max_lora_bytes")
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        table = _read(folder)
        before, as_of = table.get(order.adapter, (None, 0.0))
        if order.as_of < as_of:
            return None
        if order.version and (wanted := _receive(order, folder / order.version)):
            return wanted
        table[order.adapter] = (order.version, order.as_of)
        write_whole(folder / _TABLE, msgspec.json.encode(table))
        if before and all(before != version for version, _ in table.values()):
            shutil.rmtree(folder / before, ignore_errors=True)
    return None


def _receive(order: Order, files: Path) -> Wanted | None:
    files.mkdir(exist_ok=True)
    if (wanted := _missing(order, files)) and wanted == order.place:
        with (files / wanted.file).open("ab") as file:
            file.truncate(wanted.piece * PIECE_BYTES)  # a full disk may have cut the last try
            file.write(order.data)
        return _missing(order, files)
    return wanted


def _missing(order: Order, files: Path) -> Wanted | None:
    for name, size in order.sizes.items():
        if (held := (files / name).stat().st_size if (files / name).exists() else 0) < size:
            return Wanted(name, held // PIECE_BYTES)
    return None


def _read(folder: Path) -> _Table:
    try:
        return msgspec.json.decode((folder / _TABLE).read_bytes(), type=_Table)
    except FileNotFoundError:
        return {}

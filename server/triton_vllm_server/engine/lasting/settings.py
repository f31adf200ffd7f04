"""Turns `--cache-dir` and `--cache-size` into what each device needs."""

import argparse
import contextlib
import threading
import time
from pathlib import Path
from typing import Final

from vllm.config import KVTransferConfig
from vllm.platforms import current_platform

from triton_vllm_server.config.settings import Settings, SettingsError
from triton_vllm_server.engine.lasting.store import FORMAT, BlockStore

LASTING_CACHE: Final = "triton_vllm_lasting_cache"
"""A key of vLLM's `additional_config`, with the folder and its limit."""
_USUAL_BYTES: Final = 4 << 30
_TRIM_SECONDS: Final = 30


def choose_lasting_cache(args: argparse.Namespace, settings: Settings, private: Path) -> None:
    """`private` is the server's own folder, which goes when it stops."""
    size = _USUAL_BYTES if settings.cache_size is None else settings.cache_size
    if not size or args.kv_transfer_config or args.kv_offloading_size:
        return
    folder = (settings.cache_dir or private) / FORMAT
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        if isinstance(error, PermissionError | NotADirectoryError | FileExistsError):
            raise SettingsError(f"--cache-dir {folder.parent}: {error.strerror}") from None
    if current_platform.is_cpu():
        args.additional_config = {**args.additional_config, LASTING_CACHE: [str(folder), size]}
    elif settings.cache_dir or settings.cache_size:
        args.kv_transfer_config = offloading(folder, size)
        threading.Thread(
            target=_keep_trimming, args=[BlockStore(folder, size)], daemon=True
        ).start()


def offloading(folder: Path, size: int) -> KVTransferConfig:
    """vLLM's own, whose blocks pass through main memory on their way to the folder."""
    tiers = {
        "spec_name": "TieringOffloadingSpec",
        "cpu_bytes_to_use": min(size, _USUAL_BYTES),
        "secondary_tiers": [{"type": "fs", "root_dir": str(folder)}],
    }
    return KVTransferConfig(
        kv_connector="OffloadingConnector",
        kv_role="kv_both",
        kv_load_failure_policy="recompute",
        kv_connector_extra_config=tiers,
    )


def _keep_trimming(store: BlockStore) -> None:
    """vLLM never deletes a file."""
    while True:
        with contextlib.suppress(OSError):
            store.trim()
        time.sleep(_TRIM_SECONDS)

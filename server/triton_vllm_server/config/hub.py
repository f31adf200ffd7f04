"""Single files from Hugging Face. What is in its cache is used without asking."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Final

from triton_vllm_server.config.settings import SettingsError

HUB_ID: Final = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def file_of(source: str, name: str, revision: str | None = None) -> Path | None:
    """Of a folder or a repository. None if it is not to be had, for whatever reason."""
    if os.path.exists(source) or not HUB_ID.fullmatch(source):
        return Path(source, name) if os.path.isfile(Path(source, name)) else None
    with contextlib.suppress(SettingsError):
        return download(source, name, revision)
    return None


def download(repository: str, name: str, revision: str | None = None) -> Path:
    with _asking(repository):
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        cached = try_to_load_from_cache(repository, name, revision=revision)
        if not isinstance(cached, str | None):
            raise SettingsError(f"{repository} has no {name}")
        return Path(cached or hf_hub_download(repository, name, revision=revision))


def listed_files(repository: str, revision: str | None = None) -> list[str]:
    with _asking(repository):
        from huggingface_hub import list_repo_files

        return sorted(list_repo_files(repository, revision=revision))


def cached_files(repository: str, revision: str | None = None) -> list[str]:
    from huggingface_hub import scan_cache_dir
    from huggingface_hub.errors import CacheNotFound

    with contextlib.suppress(CacheNotFound):
        for each in scan_cache_dir().repos:
            for one in each.revisions if each.repo_id == repository else ():
                if (revision or "main") in (*one.refs, one.commit_hash):
                    return sorted(
                        str(f.file_path.relative_to(one.snapshot_path)) for f in one.files
                    )
    return []


@contextlib.contextmanager
def _asking(repository: str) -> Iterator[None]:
    try:
        yield
    except SettingsError:
        raise
    except Exception as error:  # of the library, or of whichever HTTP client its release uses
        cause = " ".join(str(error).split())[:300]
        raise SettingsError(f"{repository} cannot be fetched from Hugging Face: {cause}") from None

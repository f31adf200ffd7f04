"""One look at a model's folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from triton_vllm_server.config.files import Files, files_in
from triton_vllm_server.config.repository import read_config, settings_folders


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    files: Files
    versions: frozenset[str]
    is_ours: bool
    steps: frozenset[str]  # of an ensemble
    is_bare: bool = False  # it has settings and no config.pbtxt, so the mirror supplies one
    fault: str = ""  # why Triton could not load it, where its own words would mislead

    @classmethod
    def scan(cls, path: Path) -> Self:
        config = read_config(path)
        versions = frozenset(each.name for each in path.glob("*/") if each.name.isdecimal())
        is_ours = config.backend == "vllm" or any(
            _imports_our_backend(path / version / "model.py") for version in versions
        )
        has_settings, has_code = bool(settings_folders(path)), any(path.glob("*/*.py"))
        is_bare = has_settings and not (has_code or (path / "config.pbtxt").exists())
        fault = ""
        if config.backend == "python" and versions and not has_code:
            remedy = (
                'write backend: "vllm" there, to serve its model.json'
                if has_settings
                else f"put one in {path / max(versions)}"
            )
            fault = f'its config.pbtxt has backend: "python", which needs a model.py; {remedy}'
        return cls(
            path, files_in(path), versions, is_ours or is_bare, config.steps(), is_bare, fault
        )

    def tritons_files(self) -> Files:
        """Our backend reads its settings, adapters and weights in place, and follows them."""
        return {
            file: state
            for file, state in self.files.items()
            if not self.is_ours or (_is_config_or_code(file) and not self.is_bare)
        }

    def needs_reload_since(self, earlier: Self) -> bool:
        return (self.versions, self.tritons_files()) != (earlier.versions, earlier.tritons_files())


def scan_repository(repository: Path) -> dict[str, ModelFolder]:
    folders = (each for each in repository.iterdir() if each.is_dir() and each.name[0] != ".")
    return {folder.name: ModelFolder.scan(folder) for folder in folders}


def _imports_our_backend(file: Path) -> bool:
    try:
        return b"triton_vllm_server.backend" in file.read_bytes()
    except OSError:
        return False


def _is_config_or_code(file: Path) -> bool:
    is_hidden = any(part[0] == "." for part in file.parts)  # as the drafts of editors and rsync are
    return not is_hidden and (len(file.parts) == 1 or file.suffix in (".pbtxt", ".py"))

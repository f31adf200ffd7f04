"""Finds a GGUF file, and makes a folder that shows it to vLLM as a checkpoint.

The folder is in the cache. It has links to the file, and the small files that its header comes to.
"""

import contextlib
import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any, Final

from triton_vllm_server.config import hub
from triton_vllm_server.config.fingerprints import fingerprint_of
from triton_vllm_server.config.machine import writable_cache
from triton_vllm_server.config.settings import SettingsError
from triton_vllm_server.engine.checkpoint.quantized import gguf_tensors
from triton_vllm_server.engine.checkpoint.quantized.grids import STORED

_SOURCES: Final = sorted(Path(__file__).parent.glob("gguf_*.py"))
_ON_THE_HUB: Final = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(:(?P<kind>[\w.-]+))?")
_SHARD: Final = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_USUAL_KIND: Final = "Q4_K_M"  # as for llama.cpp


def find_files(source: str, revision: str | None) -> list[Path]:
    """The shards of the GGUF file that `source` names. None, if it names something else."""
    if (path := Path(source)).is_dir():
        files = [] if (path / "config.json").exists() else _models(sorted(os.listdir(path)))
        if len(files) > 1:
            raise SettingsError(f"{path.name} has several GGUF files; name one, such as {files[0]}")
        return [path / shard for file in files for shard in _shards(file)]
    if path.is_file():
        return [path.with_name(each) for each in _shards(path.name)]
    named = _ON_THE_HUB.fullmatch(source)
    if not named or not (named["kind"] or source.lower().endswith("-gguf")):
        return []
    repository, kind = named["repository"], named["kind"] or _USUAL_KIND
    is_of_kind = re.compile(
        rf"(^|[./-]){re.escape(kind)}(-\d{{5}}-of-\d{{5}})?(\.gguf)?$", re.I
    ).search
    names = [each for each in _models(hub.cached_files(repository, revision)) if is_of_kind(each)]
    if not names:
        offered = _models(hub.listed_files(repository, revision))
        if not (names := list(filter(is_of_kind, offered))):
            listed = ", ".join(offered[:30]) or "none"
            raise SettingsError(
                f"{repository} has no GGUF file of the kind {kind}; it has {listed}"
            )
    return [hub.download(repository, each, revision) for each in _shards(min(names, key=len))]


def _models(names: list[str]) -> list[str]:
    firsts = (each for each in names if each.endswith(".gguf") and _shards(each)[0] == each)
    return [each for each in firsts if "mmproj" not in each.lower()]


def _shards(name: str) -> list[str]:
    if not (shard := _SHARD.search(name)):
        return [name]
    stem, count = name[: shard.start()], int(shard[1])
    return [f"{stem}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]


def checkpoint_of(files: list[Path], *, with_tokenizer: bool) -> Path:
    try:
        states = [(str(f.resolve()), f.stat().st_size, f.stat().st_mtime_ns) for f in files]
        name = fingerprint_of(states, with_tokenizer, [each.read_bytes() for each in _SOURCES])
        if not (folder := writable_cache("gguf") / name).exists():
            with tempfile.TemporaryDirectory(dir=folder.parent) as drafts:
                _write(draft := Path(drafts, name), files, with_tokenizer)
                with contextlib.suppress(OSError):  # another engine has been quicker
                    draft.rename(folder)
    except ModuleNotFoundError as error:
        cause = f"the server's Python needs a package for it: pip install {error.name}"
    except SettingsError as error:
        cause = str(error)
    except OSError as error:
        cause = f"{Path(error.filename or '').name}: {error.strerror}"
    except KeyError as error:
        cause = f"it lacks {error}"
    except (ValueError, IndexError, TypeError) as error:
        cause = f"it is damaged, cut off or no GGUF file ({error})"
    else:
        return folder
    raise SettingsError(f"{files[0].name} cannot be served: {cause}")


def _write(folder: Path, files: list[Path], with_tokenizer: bool) -> None:
    import gguf
    from transformers import AutoConfig

    from triton_vllm_server.engine.checkpoint.quantized.gguf_config import files_of
    from triton_vllm_server.engine.checkpoint.quantized.gguf_tokenizer import write_tokenizer

    folder.mkdir()
    readers = {f"model-{at:05}.gguf": gguf.GGUFReader(file) for at, file in enumerate(files)}
    for link, file in zip(readers, files, strict=True):
        (folder / link).symlink_to(file.resolve())
    first, header = next(iter(readers.items()))
    metadata = {key: field.contents() for key, field in header.fields.items()}
    tensors = {each.name: (link, each) for link, one in readers.items() for each in one.tensors}
    contents: dict[str, Any] = files_of(metadata, {name: e for name, (_, e) in tensors.items()})
    if with_tokenizer:
        write_tokenizer(folder / first, metadata)
    contents["config.json"][STORED] = {
        "quant_method": "gguf",
        "bits": gguf_tensors.usual_bits(tensors),
    }
    for name, content in contents.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    gguf_tensors.write_index(folder, tensors, AutoConfig.from_pretrained(folder))

"""What a checkpoint is: its fingerprint, and whether it is a model that vLLM can serve at all."""

import contextlib
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Final

from huggingface_hub import try_to_load_from_cache

from triton_vllm_server.config.files import states_of
from triton_vllm_server.config.fingerprints import WHOLE_BYTES, fingerprint_of, sample_digest
from triton_vllm_server.config.settings import Settings, SettingsError
from triton_vllm_server.config.weight_files import damage_in

# Of each group only the first kind that is there counts, as only that is loaded, and so downloaded.
_MODEL_FILES: Final = (
    ("model*.safetensors", "*.safetensors", "pytorch_model*.bin", "*.pt", "*.gguf"),
    ("config.json", "params.json"),
    ("*_Dense/model.safetensors", "*_Dense/pytorch_model.bin"),
)
_TOKENIZER_FILES: Final = (("tokenizer.json", "tekken.json", "*.model", "vocab.*"),)
_TEMPLATE_FILES: Final = (("chat_template.jinja", "chat_template.json"),)
_SETTINGS: Final = (
    *("quantization", "hf_overrides", "pooler_config", "convert"),
    "default_chat_template_kwargs",
)
_MEDIA: Final = ("mm_", "media_")
_UNKNOWN_ARCHITECTURE: Final = re.compile(r"Model architectures \['(\w+)'.*? are not supported")


def local_folder(name: str, revision: str | None = None) -> Path | None:
    """Of a model or tokenizer that is named by its folder or its Hugging Face id."""
    if Path(name).is_dir():
        return Path(name)
    for file in ("config.json", "tokenizer_config.json", "params.json"):
        with contextlib.suppress(ValueError):
            if isinstance(cached := try_to_load_from_cache(name, file, revision=revision), str):
                return Path(cached).parent
    return None


def model_fingerprint(model: Any, settings: Settings, template: object, carried: object) -> str:
    """`carried` is what else was read of the checkpoint. The precision is left out: replicas on
    different processors choose their own, and continue each other's answers."""
    weights = _digests(model.model, model.revision, _MODEL_FILES + _TEMPLATE_FILES)
    tokenizer = _digests(model.tokenizer, model.tokenizer_revision, _TOKENIZER_FILES)
    given = {key: settings.engine_args[key] for key in _SETTINGS if key in settings.engine_args}
    return fingerprint_of(weights, tokenizer, template, carried, given, settings.weight_bits)


def blocks_fingerprint(model: Any, settings: Settings, fingerprint: str) -> str:
    """Of all that a KV cache depends on. Large files were only sampled, so their times count."""
    folder = local_folder(model.model, model.revision)
    states = [file.stat() for file in _first_kinds(folder, _MODEL_FILES)] if folder else []
    times = [each.st_mtime_ns for each in states if each.st_size > WHOLE_BYTES]
    media = {key: value for key, value in settings.engine_args.items() if key.startswith(_MEDIA)}
    # Weights in a cloud store are known only by their address.
    return fingerprint_of(
        fingerprint, times, media, str(model.dtype), folder is None and time.time()
    )


def checkpoint_state(model: Any) -> object:
    """Of a folder's weights, which may be replaced at any time. The hub's cache only grows."""
    return states_of(Path(), _first_kinds(Path(model.model), _MODEL_FILES))


def checkpoint_damage(model: Any) -> str:
    folder = local_folder(model.model, model.revision)
    files = _first_kinds(folder, _MODEL_FILES) if folder else []
    return next(filter(None, map(damage_in, files)), "")


def _first_kinds(folder: Path, groups: tuple[tuple[str, ...], ...]) -> list[Path]:
    kinds = ((sorted(folder.glob(pattern)) for pattern in group) for group in groups)
    return [file for kind in kinds for file in next(filter(None, kind), [])]


def _digests(name: str, revision: str | None, groups: tuple[tuple[str, ...], ...]) -> object:
    if (folder := local_folder(name, revision)) is None:
        return name  # such as an address in a cloud store
    return list(map(sample_digest, _first_kinds(folder, groups)))


@contextlib.contextmanager
def naming_an_unknown_architecture() -> Iterator[None]:
    """vLLM lists its hundreds of architectures instead."""
    try:
        yield
    except ValueError as error:
        if unknown := _UNKNOWN_ARCHITECTURE.search(str(error)):
            raise SettingsError(
                f"vLLM has no implementation of this model's architecture, {unknown[1]}, and "
                "cannot run transformers'. Choose a model of a family that it supports, such as "
                "Llama or Qwen"
            ) from None
        raise

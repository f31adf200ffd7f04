"""Decides whether we unpack a checkpoint, and tells vLLM's arguments so."""

from argparse import Namespace
from collections.abc import Mapping
from typing import Any, Final

from triton_vllm_server.config import hub
from triton_vllm_server.config.settings import SettingsError, read_json_object
from triton_vllm_server.engine.checkpoint.lora_modules import WORKER_EXTENSION
from triton_vllm_server.engine.checkpoint.quantized import four_bits, gguf_folder
from triton_vllm_server.engine.checkpoint.quantized.grids import LOAD_FORMAT, STORED

_OWN_WAYS: Final = ("load_format", "quantization", "worker_extension_cls")
_EXPERTS: Final = ("num_experts", "num_local_experts", "n_routed_experts")


def choose_unpacking(args: Namespace, given: Mapping[str, Any], *, is_cpu: bool) -> None:
    own_way = next(filter(given.__contains__, _OWN_WAYS), None)
    if files := gguf_folder.find_files(args.model, args.revision):
        if own_way:
            raise SettingsError(f"model.json: {own_way} cannot go with a GGUF file")
        folder = gguf_folder.checkpoint_of(files, with_tokenizer="tokenizer" not in given)
        args.model, args.revision = str(folder), None
    elif is_cpu and not own_way and (stored := _four_bit_config(args)):
        args.hf_overrides = {**args.hf_overrides, "quantization_config": None, STORED: stored}
    else:
        return
    args.load_format, args.worker_extension_cls = LOAD_FORMAT, WORKER_EXTENSION


def _four_bit_config(args: Namespace) -> dict[str, Any] | None:
    file = hub.file_of(args.model, "config.json", args.revision)
    config = read_json_object(file) if file else {}
    stored = config.get("quantization_config")
    if (
        isinstance(stored, dict)
        and four_bits.can_unpack(stored)
        and not any(map(config.get, _EXPERTS))
    ):
        return stored | {"bits": 4}
    return None

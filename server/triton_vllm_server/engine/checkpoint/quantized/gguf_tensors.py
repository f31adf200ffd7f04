"""A GGUF file's tensors, under the names and in the order of rows that transformers has."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Final

import msgspec
import numpy as np
import torch

from triton_vllm_protocol.values import brief
from triton_vllm_server.config.settings import SettingsError
from triton_vllm_server.engine.checkpoint.quantized.grids import Grid, on_grid

INDEX: Final = "tensors.json"
_GRIDS: Final = {
    "Q4_0": Grid.SYMMETRIC_4,
    **dict.fromkeys(("Q4_1", "Q4_K"), Grid.AFFINE_4),
    **dict.fromkeys(("F32", "F16", "BF16"), Grid.NONE),
}


class _Place(msgspec.Struct):
    file: str
    offset: int
    rows: list[int]
    row_bytes: int
    kind: str
    heads: int = 0  # whose rotated pairs of rows lie side by side
    plus: int = 0  # that has been added to it


def write_index(folder: Path, tensors: Mapping[str, tuple[str, Any]], config: Any) -> None:
    """`tensors` has each one's file and its `ReaderTensor`. Reading a header takes seconds."""
    places = {}
    for name, stored in _names(tensors, config).items():
        file, tensor = tensors[stored]
        *rows, _ = tensor.data.shape
        size = tensor.data.shape[-1] * tensor.data.itemsize
        places[name] = place = _Place(file, tensor.data_offset, rows, size, tensor.tensor_type.name)
        if config.model_type == "llama":
            counts = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
            place.heads = counts.get(name.split(".")[-2], 0)
        place.plus = int(config.model_type.startswith("gemma") and name.endswith("norm.weight"))
    (folder / INDEX).write_bytes(msgspec.json.encode(places))


def usual_bits(tensors: Mapping[str, tuple[str, Any]]) -> int | None:
    """What most of the weights take in our step, or None for floats."""
    counts = Counter[Grid]()
    for _, tensor in tensors.values():
        counts[_GRIDS.get(tensor.tensor_type.name, Grid.BITS_8)] += tensor.n_elements
    bits = {Grid.SYMMETRIC_4: 4, Grid.AFFINE_4: 6, Grid.BITS_8: 8}  # the second come mixed
    return bits.get(counts.most_common(1)[0][0])


def _names(tensors: Mapping[str, object], config: Any) -> dict[str, str]:
    import gguf
    from transformers import AutoModel, AutoModelForCausalLM

    with torch.device("meta"):
        if config.model_type == "bert":
            model = AutoModel.from_config(config, add_pooling_layer=False)
        else:
            model = AutoModelForCausalLM.from_config(config)
    family = gguf.MODEL_ARCH[config.model_type.removesuffix("_text").upper()]
    known = gguf.get_tensor_name_map(family, config.num_hidden_layers)
    names = {
        name: known.get_name(name, (".weight", ".bias")) for name, _ in model.named_parameters()
    }
    if missing := next((own or name for name, own in names.items() if own not in tensors), None):
        raise SettingsError(f"it has no tensor {missing}")
    if unused := [e for e in tensors.keys() - names.values() if not e.startswith("rope_")]:
        raise SettingsError(
            f"a {config.model_type} model has no place for its {brief(min(unused))}"
        )
    return names


def read(folder: Path) -> Iterator[tuple[str, Any]]:
    import gguf

    places = msgspec.json.decode((folder / INDEX).read_bytes(), type=dict[str, _Place])
    for name, place in places.items():
        shape = (*place.rows, place.row_bytes)
        data = np.fromfile(folder / place.file, np.uint8, math.prod(shape), offset=place.offset)
        values = gguf.dequantize(data.reshape(shape), gguf.GGMLQuantizationType[place.kind])
        if place.heads:
            pairs = values.reshape(place.heads, -1, 2, *values.shape[1:])
            values = pairs.swapaxes(1, 2).reshape(values.shape)
        tensor = torch.from_numpy(values - place.plus if place.plus else values)
        yield name, on_grid(tensor, _GRIDS.get(place.kind, Grid.BITS_8))

"""Models as Triton sees them. Each function takes further model.json settings as keywords."""

import json
from dataclasses import dataclass, field

from tests.support.runtime import ROOT
from tests.support.weights import MINILM, SMOLLM, SMOLVLM, adapter, parrot_weights, tiny_weights

TEMPLATE = ROOT / "model_repository" / "vllm_model"
MIB = 1 << 20
EXACT = {"dtype": "float32"}
"""Some processors default to bfloat16, whose text is not quite transformers'."""


@dataclass
class Model:
    """One folder of a model repository. A file whose field is None is left out."""

    settings: dict | None
    adapters: dict | None = None  # name to folder
    model_py: str | None = (TEMPLATE / "1" / "model.py").read_text()
    config: str | None = (TEMPLATE / "config.pbtxt").read_text()
    files: dict = field(default_factory=dict)  # more text files, by path in the version folder

    def write(self, folder):
        files = {
            "config.pbtxt": self.config,
            "1/model.py": self.model_py,
            "1/model.json": _json(self.settings),
            "1/multi_lora.json": _json(self.adapters),
            **{f"1/{path}": text for path, text in self.files.items()},
        }
        (folder / "1").mkdir(parents=True, exist_ok=True)
        for path, text in files.items():
            if text is not None:
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).write_text(text)


def tiny(adapters=(), **settings):
    """`adapters` holds names from `weights.adapter`, or maps names to folders."""
    usual = {"model": tiny_weights(), "max_num_seqs": 256, "kv_cache_memory_bytes": 128 * MIB}
    return Model(usual | settings, _folders(adapters))


def smollm(adapters=(), **settings):
    usual = {"model": SMOLLM, "max_model_len": 2048, "kv_cache_memory_bytes": 512 * MIB}
    return Model(usual | EXACT | settings, _folders(adapters))


def embedder(**settings):
    return Model({"model": MINILM, "runner": "pooling"} | EXACT | settings)


def vision(**settings):
    usual = {
        "model": SMOLVLM,
        "max_model_len": 2048,
        "max_num_seqs": 8,
        "kv_cache_memory_bytes": 128 * MIB,
        "limit_mm_per_prompt": {"image": 1},
        "mm_processor_kwargs": {"do_image_splitting": False},
    }
    return Model(usual | EXACT | settings)


def parrot(family, **settings):
    usual = {"model": parrot_weights(family), "kv_cache_memory_bytes": 64 * MIB}
    return Model(usual | settings)


def scripted(adapters=(), **settings):
    """The real backend over `scripted_engine`, which starts in seconds and fails on demand."""
    from tests.support.scripted_engine import MODEL_PY

    return Model({"model": "scripted"} | settings, _folders(adapters), MODEL_PY)


def _folders(adapters):
    if isinstance(adapters, dict):
        return adapters
    return {name: adapter(name) for name in adapters} or None


def _json(value):
    return None if value is None else json.dumps(value, indent=2, default=str)

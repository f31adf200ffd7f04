"""The tests' models and adapters. Those made here are cached: copy one before changing it."""

import json
import shutil
import subprocess

from filelock import FileLock

from tests.support.families import FAMILIES
from tests.support.runtime import CACHE, SCRIPTS, content_key, runtime_python

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WHISPER = "openai/whisper-tiny"

LABELS = ["billing", "delivery", "praise"]
TINY_BOS, TINY_EOS = 0, 1

_SCRIPT = SCRIPTS / "make_weights.py"
_TASK_SCRIPT = SCRIPTS / "make_task_weights.py"
_ADAPTERS = {
    "alpha": {"base": SMOLLM, "seed": 1},
    "beta": {"base": SMOLLM, "seed": 2},
    "gamma": {"seed": 3},
    "delta": {"seed": 4},
    "head": {"seed": 5, "lm_head": True},
}


def tiny_weights(seed=0, markers=()):
    """The folder of a random one-layer Llama: 512 tokens, hidden size 64, context 2048.

    Its tokenizer adds BOS, and its chat template writes one too. Its text is printable, with
    characters that span two tokens. It runs to `max_tokens` unless `logit_bias` favours EOS.
    Its tokenizer also knows the `markers`, which it never says.
    """
    return made("tiny", _SCRIPT, seed=seed, markers=list(markers))


def classifier_weights():
    return made("classifier", _TASK_SCRIPT, base=CROSS_ENCODER, labels=LABELS)


def parrot_weights(family):
    """A model with the template of one of `FAMILIES`, which gives its answer to any prompt."""
    _, template, says, markers = FAMILIES[family]
    return made("parrot", _TASK_SCRIPT, template=template, says=says, markers=markers)


def adapter(name):
    """`alpha` or `beta` for SmolLM2; `gamma`, `delta` or `head` (also on lm_head) for tiny."""
    return make_adapter(**_ADAPTERS[name])


def make_adapter(base=None, *, seed, rank=8, hidden_size=None, lm_head=False):
    """A random adapter on v_proj for `base` (tiny by default). A `hidden_size` makes a misfit."""
    base = str(base or tiny_weights())
    return made(
        "adapter",
        _SCRIPT,
        base=base,
        seed=seed,
        rank=rank,
        hidden_size=hidden_size,
        lm_head=lm_head,
    )


def made(name, script, find_python=runtime_python, /, **recipe):
    """The folder that a script fills, by default in the server's runtime."""
    # Several scripts build on the first, and a stale folder would hide that one of them is broken.
    home = CACHE / "weights" / content_key(_SCRIPT.read_bytes(), script.read_bytes(), recipe)
    folder, draft = home / name, home / "draft"
    home.mkdir(parents=True, exist_ok=True)
    with FileLock(home / "lock"):
        if not folder.exists():
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            subprocess.run([find_python(), script, draft, json.dumps(recipe)], check=True)
            draft.rename(folder)
    return folder


def hollow_weights(mark=""):
    """A safetensors file without tensors, for an engine that reads none."""
    header = json.dumps({"__metadata__": {"mark": mark}}).encode()
    return len(header).to_bytes(8, "little") + header

"""Write a classifier or a parrot. Runs in the server's runtime: `make_task_weights.py DIR JSON`."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from make_weights import HIDDEN, write_json, write_model
from safetensors.numpy import load_file, save_file
from tokenizers import AddedToken, Tokenizer


def update_json(path, **fields):
    write_json(path, **json.loads(path.read_text()) | fields)


def write_classifier(folder, base, labels):
    """A trained BERT under a seeded head."""
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(base, name), folder / name)
    weights = load_file(hf_hub_download(base, "model.safetensors"))
    shape = (len(labels), weights["classifier.weight"].shape[1])
    weights["classifier.weight"] = np.random.RandomState(0).normal(0, 0.1, shape).astype(np.float32)
    weights["classifier.bias"] = np.zeros(len(labels), np.float32)
    save_file(weights, str(folder / "model.safetensors"), metadata={"format": "pt"})
    update_json(
        folder / "config.json",
        id2label=dict(enumerate(labels)),
        label2id={label: id for id, label in enumerate(labels)},
        sbert_ce_default_activation_function=None,
    )


def write_parrot(folder, template, says, markers):
    """A Llama that answers any prompt with the pieces in `says`, each a token that leads to the
    next. `markers` are further tokens."""
    write_model(folder, seed=0, markers=[])
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken(each, normalized=False) for each in (*says, *markers)])
    tokenizer.save(str(folder / "tokenizer.json"))
    size, ids = tokenizer.get_vocab_size(), [tokenizer.token_to_id(each) for each in says]
    assert len(set(ids)) == len(ids), "a piece may come only once"
    states = np.zeros(size, int)
    states[ids] = range(1, len(ids) + 1)
    head = np.zeros((size, HIDDEN), np.float32)
    head[[*ids, tokenizer.token_to_id("</s>")], range(len(ids) + 1)] = 5
    weights = load_file(folder / "model.safetensors")
    weights = {name: each * ("norm" in name) for name, each in weights.items()}
    weights["model.embed_tokens.weight"] = np.eye(HIDDEN, dtype=np.float32)[states]
    weights["lm_head.weight"] = head
    save_file(weights, str(folder / "model.safetensors"), metadata={"format": "pt"})
    update_json(folder / "config.json", vocab_size=size, max_position_embeddings=16_384)
    update_json(folder / "tokenizer_config.json", chat_template=template, model_max_length=16_384)


if __name__ == "__main__":
    recipe = json.loads(sys.argv[2])
    write = write_classifier if "labels" in recipe else write_parrot
    write(Path(sys.argv[1]), **recipe)

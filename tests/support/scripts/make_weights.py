"""Write a seeded test model or adapter. Runs in the server's runtime: `make_weights.py DIR JSON`.

The model is a random one-layer Llama. Two hidden dimensions are set by design, so that its text
is printable UTF-8 in which some characters span two tokens, and so that it never stops unasked.
"""

import itertools
import json
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

VOCABULARY, HIDDEN, HEADS, INTERMEDIATE, CONTEXT = 512, 64, 2, 128, 2048
SPECIALS = ["<s>", "</s>", "<|user|>", "<|assistant|>", "<|system|>"]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<|{{ message.role }}|>{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
# Each lacks one byte, to become a Latin letter, a Chinese character or an emoji.
OPENINGS = [b"\xc4", b"\xe4\xb8", b"\xe5\xa4", b"\xf0\x9f\x98"]
ALWAYS, MID_CHARACTER = 0, 1  # the designed dimensions


def spell(token):
    """Bytes in the visible alphabet of byte-level BPE."""
    hidden = [byte for byte in range(256) if not (32 < byte < 127 or (byte > 160 and byte != 173))]
    return "".join(chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in token)


def choose_merges():
    merges = [(b"\xe4", b"\xb8"), (b"\xe5", b"\xa4"), (b"\xf0", b"\x9f"), (b"\xf0\x9f", b"\x98")]
    syllables = list(itertools.product(b"bcdfghjklmnprstvwxyzq", b"aeiouy"))
    merges += [(bytes([first]), bytes([second])) for first, second in syllables]
    merges += [(b" ", bytes(syllable)) for syllable in syllables]
    return merges[: VOCABULARY - len(SPECIALS) - 256]


def write_tokenizer(folder, markers):
    """Returns each token's bytes, by id; special tokens have none."""
    merges = choose_merges()
    tokens = [bytes([byte]) for byte in range(256)] + [left + right for left, right in merges]
    vocabulary = {name: id for id, name in enumerate([*SPECIALS, *map(spell, tokens)])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [(spell(a), spell(b)) for a, b in merges]))
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.add_tokens(markers)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(
        folder / "tokenizer_config.json",
        tokenizer_class="PreTrainedTokenizerFast",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=CHAT_TEMPLATE,
        clean_up_tokenization_spaces=False,
        model_max_length=CONTEXT,
    )
    return [b""] * len(SPECIALS) + tokens


def steer(tokens, embedding, head):
    embedding[:, ALWAYS] = 4
    embedding[:, MID_CHARACTER] = [4 * (token in OPENINGS) for token in tokens]
    for id, token in enumerate(tokens):
        if token in OPENINGS:
            head[id, :2] = 1.5, -24
        elif token and token.isascii() and token.decode().isprintable():
            head[id, :2] = 0, -16
        elif len(token) == 1 and 0x80 <= token[0] < 0xC0:
            head[id, :2] = -16, 16
        else:
            head[id, :2] = -16, -16


def write_model(folder, seed, markers):
    random = np.random.RandomState(seed)

    def matrix(rows, columns, gain):
        return random.standard_normal((rows, columns)) * gain / columns**0.5

    embedding, head = matrix(VOCABULARY, HIDDEN, HIDDEN**0.5), matrix(VOCABULARY, HIDDEN, 3)
    steer(write_tokenizer(folder, markers), embedding, head)
    # Sharp, loud attention (and a low rope_theta) keeps the text varied and tied to its prompt.
    layer = {
        "self_attn.q_proj": matrix(HIDDEN, HIDDEN, 2.1),
        "self_attn.k_proj": matrix(HIDDEN, HIDDEN, 2.1),
        "self_attn.v_proj": matrix(HIDDEN, HIDDEN, 1),
        "self_attn.o_proj": matrix(HIDDEN, HIDDEN, 4.5),
        "mlp.gate_proj": matrix(INTERMEDIATE, HIDDEN, 1),
        "mlp.up_proj": matrix(INTERMEDIATE, HIDDEN, 1),
        "mlp.down_proj": matrix(HIDDEN, INTERMEDIATE, 2),
        "input_layernorm": np.ones(HIDDEN),
        "post_attention_layernorm": np.ones(HIDDEN),
    }
    layer["self_attn.o_proj"][:2] = layer["mlp.down_proj"][:2] = 0
    layer["input_layernorm"][:2] = layer["post_attention_layernorm"][:2] = 0
    weights = {f"model.layers.0.{name}": values for name, values in layer.items()}
    weights |= {"model.embed_tokens": embedding, "model.norm": np.ones(HIDDEN), "lm_head": head}
    write_weights(folder / "model.safetensors", weights)
    write_json(
        folder / "config.json",
        architectures=["LlamaForCausalLM"],
        model_type="llama",
        vocab_size=VOCABULARY,
        hidden_size=HIDDEN,
        intermediate_size=INTERMEDIATE,
        num_hidden_layers=1,
        num_attention_heads=HEADS,
        num_key_value_heads=HEADS,
        max_position_embeddings=CONTEXT,
        rms_norm_eps=1e-6,
        rope_theta=10.0,
        tie_word_embeddings=False,
        bos_token_id=0,
        eos_token_id=1,
        torch_dtype="float32",
    )


def read_config(base):
    if Path(base).is_dir():
        return json.loads(Path(base, "config.json").read_text())
    from huggingface_hub import hf_hub_download

    return json.loads(Path(hf_hub_download(base, "config.json")).read_text())


def write_adapter(folder, base, seed, rank, hidden_size, lm_head):
    random = np.random.RandomState(seed)
    config = read_config(base)
    hidden = hidden_size or config["hidden_size"]
    head_size = config.get("head_dim") or hidden // config["num_attention_heads"]
    layers = range(config["num_hidden_layers"])
    widths = {
        f"model.layers.{layer}.self_attn.v_proj": head_size * config["num_key_value_heads"]
        for layer in layers
    }
    if lm_head:
        widths["lm_head"] = config["vocab_size"]
    weights = {}
    for module, width in widths.items():
        down = random.standard_normal((rank, hidden)) / hidden**0.5
        up = random.standard_normal((width, rank)) * 0.8 / rank**0.5
        weights[f"base_model.model.{module}.lora_A"] = down
        weights[f"base_model.model.{module}.lora_B"] = up
    write_weights(folder / "adapter_model.safetensors", weights)
    write_json(
        folder / "adapter_config.json",
        peft_type="LORA",
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=2 * rank,
        target_modules=["v_proj", "lm_head"] if lm_head else ["v_proj"],
        bias="none",
    )


def write_weights(path, weights):
    tensors = {f"{name}.weight": values.astype(np.float32) for name, values in weights.items()}
    save_file(tensors, str(path), metadata={"format": "pt"})


def write_json(path, **fields):
    path.write_text(json.dumps(fields, indent=2))


if __name__ == "__main__":
    recipe = json.loads(sys.argv[2])
    write = write_adapter if "base" in recipe else write_model
    write(Path(sys.argv[1]), **recipe)

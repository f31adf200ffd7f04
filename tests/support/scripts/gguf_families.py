"""Has llama.cpp's converter write each family as GGUF, and reads it back with our code.

It prints how far each one's outputs are from the original's, and the texts that its tokenizer
splits otherwise. Its arguments are llama.cpp's source, a folder, and two models for tokenizers.
"""

import contextlib
import io
import json
import runpy
import sys
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import sentencepiece
import torch
import transformers
from huggingface_hub import hf_hub_download
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer

from triton_vllm_server.engine.checkpoint.quantized import gguf_folder, gguf_tensors

LLAMA_CPP, FOLDER, BYTE_PAIRS, WORD_PIECES = Path(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:]
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 20}
LLAMA_3 = {"rope_type": "llama3", "factor": 4, "low_freq_factor": 1, "high_freq_factor": 4}
LLAMA_3 |= {"original_max_position_embeddings": 64, "rope_theta": 1e4}
LONG_ROPE = {"rope_type": "longrope", "long_factor": [2.5] * 6, "short_factor": [1.5] * 6}
LONG_ROPE |= {"partial_rotary_factor": 0.75, "rope_theta": 1e4}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LOCAL = {"sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}
GLOBAL = {"full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}}
FAMILIES = {
    "llama": {"rope_parameters": LLAMA_3, "attention_bias": True},
    "mistral": {"sliding_window": None, "head_dim": 32},
    "qwen2": {"tie_word_embeddings": True, "rope_parameters": YARN | {"rope_theta": 1e6}},
    "qwen3": {"head_dim": 48},
    "gemma": {"head_dim": 32},
    "gemma2": GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0},
    "gemma3_text": GEMMA | {"num_hidden_layers": 6, "rope_parameters": LOCAL | GLOBAL},
    "phi3": {
        "rope_parameters": LONG_ROPE,
        "original_max_position_embeddings": 32,
        "sliding_window": 20,
    },
    "bert": {"num_key_value_heads": 4},
}
TEXTS = ["Hello, world!", "In 2024,  12345 people\n\n\tpaid $3.50.", "Ça va? 你好 🙂", "it's I'll"]
CHAT = [{"role": "user", "content": "Hi there"}]


def save_tokenizer(family, folder):
    if family in ("llama", "qwen2", "qwen3", "bert"):
        kind = transformers.Qwen2Tokenizer if family == "qwen2" else AutoTokenizer
        tokenizer = kind.from_pretrained(WORD_PIECES if family == "bert" else BYTE_PAIRS)
        tokenizer.save_pretrained(folder)
        if family in ("llama", "qwen3"):  # transformers drops a step of this tokenizer's file
            file = hf_hub_download(BYTE_PAIRS, "tokenizer.json")
            tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=file)
        return len(tokenizer), tokenizer.encode
    model, is_gemma = io.BytesIO(), family.startswith("gemma")
    options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    options |= {"remove_extra_whitespaces": False, "add_dummy_prefix": not is_gemma}
    if is_gemma:
        options |= {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3}
        options |= {"bos_piece": "<bos>", "eos_piece": "<eos>"}
    lines = iter(topics["types"].splitlines())
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=model, vocab_size=600, minloglevel=2, **options
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"add_bos_token": True, "tokenizer_class": "LlamaTokenizer"})
    )
    return 600, sentencepiece.SentencePieceProcessor(
        model_proto=model.getvalue(), add_bos=True
    ).encode


def convert(folder):
    sys.argv = ["", str(folder), "--outtype=f32", f"--outfile={folder}.gguf"]
    # It knows Qwen's way to split words only together with Qwen's vocabulary.
    as_qwen = mock.patch("conversion.qwen.Qwen2Model.get_vocab_base_pre", return_value="qwen2")
    with as_qwen if folder.name == "qwen2" else contextlib.nullcontext():
        runpy.run_path(str(LLAMA_CPP / "convert_hf_to_gguf.py"), run_name="__main__")
    return Path(f"{folder}.gguf")


def compare(family):
    (folder := FOLDER / family).mkdir()
    size, encode = save_tokenizer(family, folder)
    kind = AutoModel if family == "bert" else AutoModelForCausalLM
    options = {"attn_implementation": "eager", "dtype": torch.float32}
    ids = {"bos_token_id": 2, "eos_token_id": 1} if family.startswith("gemma") else {}
    config = AutoConfig.for_model(family, vocab_size=size, **SIZES | FAMILIES[family] | ids)
    original = kind.from_config(config, **options).eval()
    for weight in original.parameters():
        weight.add_(torch.randn_like(weight) * 0.2)
    original.save_pretrained(folder)
    shown = gguf_folder.checkpoint_of([convert(folder)], with_tokenizer=True)
    copy = kind.from_config(AutoConfig.from_pretrained(shown), **options).eval()
    assert not copy.load_state_dict(dict(gguf_tensors.read(shown)), strict=False).unexpected_keys
    tokens, tokenizer = torch.randint(4, 500, (1, 100)), AutoTokenizer.from_pretrained(shown)
    found, exact = copy(tokens)[0], original(tokens)[0]
    wrong = [each for each in TEXTS if tokenizer.encode(each) != encode(each)]
    if family != "bert":
        wrong += [e for e in TEXTS if tokenizer.decode(encode(e), skip_special_tokens=True) != e]
    if family == "llama":
        theirs = AutoTokenizer.from_pretrained(folder).apply_chat_template(CHAT)
        wrong += CHAT * (tokenizer.apply_chat_template(CHAT) != theirs)
    return {"error": float((found - exact).norm() / exact.norm()), "misread": wrong}


sys.path.insert(0, str(LLAMA_CPP))
torch.manual_seed(0), torch.set_grad_enabled(False), transformers.logging.set_verbosity_error()
print(json.dumps({family: compare(family) for family in FAMILIES}))

"""The limit: a Llama's matrix products as our CPU worker packs them, and nothing else.

Runs in the server's runtime.
"""

import time
from functools import partial

import torch
from transformers import AutoConfig, AutoTokenizer
from vllm import _custom_ops as ops

from benchmarks.serving.load import LoadGenerator
from triton_vllm_server.engine.patches.cpu_weights import pack_float16

_DTYPE = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


class Generator(LoadGenerator):
    def __init__(self, settings, adapters):
        config = AutoConfig.from_pretrained(settings["model"])
        self.tokenizer = AutoTokenizer.from_pretrained(settings["model"])
        hidden, inner = config.hidden_size, config.intermediate_size
        keys = hidden // config.num_attention_heads * config.num_key_value_heads
        layer = [
            (hidden + 2 * keys, hidden),
            (hidden, hidden),
            (2 * inner, hidden),
            (hidden, inner),
        ]
        self.layers = [_packed(*shape) for shape in layer * config.num_hidden_layers]
        self.head = [_packed(config.vocab_size, hidden)]

    async def run(self, cell):
        prompts = [cell.prompt(index) for index in range(cell.streams)]
        prompt_tokens = sum(map(len, self.tokenizer(prompts).input_ids))
        seconds = _multiply(self.layers, prompt_tokens, 1)
        seconds += _multiply(self.head, cell.streams, 1)
        seconds += _multiply(self.layers + self.head, cell.streams, cell.max_tokens - 1)
        return {"seconds": seconds * cell.requests / cell.streams, "texts": None}


def _packed(outputs, inputs):
    weight = torch.rand(outputs, inputs).half().to(_DTYPE)
    return pack_float16(weight) or partial(ops.onednn_mm, _handler(weight), bias=None), inputs


def _handler(weight):
    return ops.create_onednn_mm(weight.t(), 32)


def _multiply(matrices, rows, steps):
    inputs = {
        width: torch.rand(rows, width).to(_DTYPE) for width in {width for _, width in matrices}
    }
    began = time.perf_counter()
    for multiply, width in matrices * steps:
        multiply(inputs[width])
    return time.perf_counter() - began

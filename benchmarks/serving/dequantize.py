"""Saves a Llama with the weights of a GGUF file, in float32. It runs in the server's runtime."""

import sys

import gguf
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

name, file, folder = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
stored = {each.name: each for each in gguf.GGUFReader(file).tensors}
names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
for key, weight in model.named_parameters():
    tensor = stored[names.get_name(key, try_suffixes=[".weight"])]
    values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
    if ".q_proj" in key or ".k_proj" in key:  # GGUF puts a head's rotated pairs side by side
        values = values.view(-1, model.config.head_dim // 2, 2, weight.shape[1]).transpose(1, 2)
    weight.copy_(values.reshape(weight.shape))
model.save_pretrained(folder)
AutoTokenizer.from_pretrained(name).save_pretrained(folder)

"""Write a model's twin with other answers. Runs in the runtime: `perturb.py MODEL DIR SEED...`."""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

source, folder, *seeds = sys.argv[1:]
for seed in seeds:
    torch.manual_seed(int(seed))
    model = AutoModelForCausalLM.from_pretrained(source)
    for name, weights in model.state_dict().items():
        if "v_proj" in name:
            weights += 0.3 * weights.std() * torch.randn_like(weights)
    model.save_pretrained(Path(folder, seed))
    AutoTokenizer.from_pretrained(source).save_pretrained(Path(folder, seed))

"""Train a small adapter with PEFT, and save it as a trainer does: with its tokenizer."""

import json
import sys

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

OUT, RECIPE = sys.argv[1], json.loads(sys.argv[2])
torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(RECIPE["base"])
base = AutoModelForCausalLM.from_pretrained(RECIPE["base"], dtype=torch.float32)
config = peft.LoraConfig(r=RECIPE["rank"], lora_alpha=64, target_modules="all-linear")
model = peft.get_peft_model(base, config)
ids = tokenizer(RECIPE["text"], return_tensors="pt").input_ids
optimizer = torch.optim.AdamW(model.parameters(), 0.003)
for _ in range(150):
    model(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
model.save_pretrained(OUT)
tokenizer.save_pretrained(OUT)

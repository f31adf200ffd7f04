"""Train a LoRA adapter to answer each row of a CSV with its label. It needs torch and peft."""

import argparse
import csv
import random

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH = 2
UNSCORED = -100


def example(tokenizer, question, label):
    """The chat's tokens, and the same with the question's masked out of the loss."""
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    asked, answer = tokenizer([prompt, label + tokenizer.eos_token], add_special_tokens=False)[
        "input_ids"
    ]
    return torch.tensor(asked + answer), torch.tensor([UNSCORED] * len(asked) + answer)


def padded(rows, value):
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table")
    parser.add_argument("adapter", help="the folder to write")
    parser.add_argument("--template", required=True, help="as for llm-client")
    parser.add_argument("--expected", required=True, help="the column with the label")
    args = parser.parse_args()

    random.seed(0)
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    with open(args.table, encoding="utf-8-sig", newline="") as file:
        examples = [
            example(tokenizer, args.template.format_map(row), row[args.expected])
            for row in csv.DictReader(file)
        ]
    base = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    random.shuffle(examples)
    for start in range(0, len(examples), BATCH):
        tokens, labels = zip(*examples[start : start + BATCH], strict=True)
        loss = model(input_ids=padded(tokens, 0), labels=padded(labels, UNSCORED)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"{start + len(tokens)} of {len(examples)} rows: loss {loss.item():.3f}", flush=True)
    model.save_pretrained(args.adapter)


if __name__ == "__main__":
    main()

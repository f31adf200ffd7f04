"""Answer with transformers alone, a JSON line for a JSON line. Runs in the server's runtime."""

import functools
import json
import os
import sys
import traceback
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

tokenizer_of = functools.cache(AutoTokenizer.from_pretrained)


@functools.lru_cache(maxsize=4)
def language_model(model, adapter, adapter_key):
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    if adapter:
        config = json.loads(Path(adapter, "adapter_config.json").read_text())
        weights = load_file(Path(adapter, "adapter_model.safetensors"))
        for name, down in weights.items():
            if ".lora_A." in name:
                up = weights[name.replace(".lora_A.", ".lora_B.")]
                module = name.removeprefix("base_model.model.").partition(".lora_A.")[0]
                loaded.get_submodule(module).weight += (
                    config["lora_alpha"] / config["r"] * up @ down
                )
    return loaded


@functools.cache
def encoder(model):
    return AutoModel.from_pretrained(model, dtype=torch.float32)


def token_ids(model, prompt, add_generation_prompt=True):
    tokenizer = tokenizer_of(model)
    if isinstance(prompt, str):
        return tokenizer.encode(prompt)
    if isinstance(prompt[0], int):
        return prompt
    return tokenizer.apply_chat_template(
        prompt, add_generation_prompt=add_generation_prompt, return_dict=True
    )["input_ids"]


def decode(model, ids):
    """The text of `ids`, less the tokens of a last character that is still unfinished."""
    text = tokenizer_of(model).decode(ids, skip_special_tokens=True)
    return decode(model, ids[:-1]) if text.endswith("\ufffd") else text


def greedy(model, prompt, max_tokens, **adapter):
    network = language_model(model, **adapter)
    prompt_ids = token_ids(model, prompt)
    ids, logprobs, margins = [], [], []
    fed, cache, finish_reason = prompt_ids, None, "length"
    while len(ids) < max_tokens and finish_reason == "length":
        output = network(torch.tensor([fed]), past_key_values=cache, use_cache=True)
        best = output.logits[0, -1].log_softmax(-1).topk(2)
        fed, cache = [best.indices[0].item()], output.past_key_values
        ids += fed
        logprobs.append(best.values[0].item())
        margins.append((best.values[0] - best.values[1]).item())
        if ids[-1] == tokenizer_of(model).eos_token_id:
            finish_reason = "stop"
    return {
        "text": decode(model, ids),
        "token_ids": ids,
        "prompt_token_ids": prompt_ids,
        "finish_reason": finish_reason,
        "logprobs": logprobs,
        "margin": min(margins),
    }


def prompt_logprobs(model, prompt, **adapter):
    ids = token_ids(model, prompt)
    scores = language_model(model, **adapter)(torch.tensor([ids])).logits[0].log_softmax(-1)
    return [None] + [scores[place, id].item() for place, id in enumerate(ids[1:])]


def embedding(model, prompt):
    states = encoder(model)(torch.tensor([token_ids(model, prompt)])).last_hidden_state[0]
    return torch.nn.functional.normalize(states.mean(0), dim=0).tolist()


@functools.cache
def pretrained(kind, model):
    return getattr(transformers, kind).from_pretrained(model, dtype=torch.float32)


def logits(model, texts):
    inputs = tokenizer_of(model)(*texts, truncation=True, return_tensors="pt")
    return pretrained("AutoModelForSequenceClassification", model)(**inputs).logits[0].tolist()


def transcript(model, path, language, task, prompt):
    import soundfile

    processor = transformers.AutoProcessor.from_pretrained(model)
    samples, rate = soundfile.read(path, dtype="float32")
    features = processor(samples, sampling_rate=rate, return_tensors="pt").input_features
    hint = {"prompt_ids": processor.get_prompt_ids(prompt, return_tensors="pt")} if prompt else {}
    whisper = pretrained("AutoModelForSpeechSeq2Seq", model)
    ids = whisper.generate(features, language=language, task=task, **hint)
    return processor.decode(ids[0], skip_special_tokens=True).strip()


def main():
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever the libraries print must stay out of the replies
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    kinds = {
        kind.__name__: kind
        for kind in (greedy, prompt_logprobs, embedding, token_ids, decode, logits, transcript)
    }
    for line in sys.stdin:
        question = json.loads(line)
        try:
            reply = {"answer": kinds[question.pop("kind")](**question)}
        except Exception:
            reply = {"error": traceback.format_exc()}
        print(json.dumps(reply), file=replies)


if __name__ == "__main__":
    main()

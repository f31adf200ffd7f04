"""Runs a small random checkpoint of each family on our step, beside transformers.

It prints each family's largest errors, and whether answers were exactly the same in every batch.
"""

import copy
import json
import logging.handlers
import os
import random
import sys
from pathlib import Path

os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_HOST_IP": "127.0.0.1"}

import tokenizers
import torch
import transformers
from safetensors.torch import save_file
from vllm import LLM, PoolingParams, SamplingParams
from vllm.lora.request import LoRARequest

from triton_vllm_server.engine.cpu.defaults import WEIGHT_BITS, WORKER
from triton_vllm_server.engine.cpu.step import sharing
from triton_vllm_server.engine.cpu.step.runner import Runner
from triton_vllm_server.engine.patches.module_scan import survive_the_module_scan

FOLDER, VOCABULARY, CONTEXT = Path(sys.argv[1]), 203, 256
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 128, "intermediate_size": 168}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": CONTEXT}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
WIDE = {"intermediate_size": 160}  # whole groups, so that the activation joins its product
GROUPED = {"num_key_value_heads": 2}
WINDOWED = GROUPED | {"sliding_window": 40}
GEMMA = WINDOWED | {"head_dim": 64, "query_pre_attn_scalar": 50}
GEMMA["layer_types"] = ["sliding_attention", "full_attention"]
LLAMA_3 = {"rope_type": "llama3", "factor": 4, "low_freq_factor": 1, "high_freq_factor": 4}
LLAMA_3 |= {"original_max_position_embeddings": 64, "rope_theta": 1e4}
LONG_ROPE = {"rope_type": "longrope", "long_factor": [2.5] * 12, "short_factor": [1.0] * 12}
LONG_ROPE |= {"partial_rotary_factor": 0.75, "rope_theta": 1e4}
FAMILIES = {
    "llama": GROUPED | {"rope_parameters": LLAMA_3},
    "qwen2": GROUPED | WIDE | {"tie_word_embeddings": True},
    "qwen3": GROUPED | WIDE | {"head_dim": 80},
    "mistral": WINDOWED,
    "gemma": {"num_key_value_heads": 1, "head_dim": 32},
    "gemma2": GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0},
    "gemma3_text": GEMMA | WIDE,
    "phi3": GROUPED | {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 32},
    "bert": WIDE,
    "bloom": {},
    "xlm-roberta": {"max_position_embeddings": CONTEXT + 2, "position_embedding_type": "absolute"},
}
ENCODERS = ("bert", "xlm-roberta")
LINKS, link_follower = [], sharing.FOLLOWER
sharing.FOLLOWER = lambda **fields: LINKS.append(fields) or link_follower(**fields)


def checkpoint(family, folder):
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family])
    kind = transformers.AutoModel if family in ENCODERS else transformers.AutoModelForCausalLM
    model = kind.from_config(config, attn_implementation="eager").eval()
    for weight in model.parameters():
        weight.add_(torch.randn_like(weight) * (0.06 if weight.ndim == 2 else 0.2))
        weight.copy_(weight.bfloat16())
    model.save_pretrained(folder)
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"{n}": n for n in range(VOCABULARY)})
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder / "words")
    config.save_pretrained(folder / "words")  # or vLLM looks for it again after two seconds
    return model


def adapted(model, folder, number, rank, targets):
    """An adapter in PEFT's format, and the model with it merged in."""
    merged, tensors = copy.deepcopy(model), {}
    for name, layer in merged.named_modules():
        if name.endswith(targets):
            outputs, inputs = layer.weight.shape
            down, up = torch.randn(rank, inputs).bfloat16() / 8, torch.randn(outputs, rank) / 16
            parts = ("A.weight", "B.weight"), (down, up := up.bfloat16())
            if isinstance(layer, torch.nn.Embedding):
                parts = ("embedding_A", "embedding_B"), (up.T.contiguous(), down.T.contiguous())
            tensors |= {f"base_model.model.{name}.lora_{n}": t for n, t in zip(*parts, strict=True)}
            layer.weight.add_(2 * up.float() @ down.float())
    (folder := folder / f"adapter-{number}").mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return LoRARequest(folder.name, number, str(folder)), merged


def engine(folder, dtype, bits, is_planned=True, **options):
    ours = {"worker_cls": WORKER, "enable_lora": is_planned, "max_loras": 2}
    llm = LLM(
        str(folder),
        tokenizer=str(folder / "words"),
        dtype=dtype,
        enforce_eager=True,
        max_model_len=CONTEXT,
        distributed_executor_backend="uni",
        additional_config={WEIGHT_BITS: bits},
        kv_cache_memory_bytes=8 << 20,
        **ours | options,
    )
    runners = llm.collective_rpc(lambda worker: getattr(worker, "_runner", None))
    assert isinstance(runners[0], Runner) == is_planned
    return llm


def prompt(length):
    return {"prompt_token_ids": [random.randrange(3, VOCABULARY) for _ in range(length)]}


def logprobs_of(output):
    positions = [*(output.prompt_logprobs or [None])[1:], *output.outputs[0].logprobs]
    return torch.tensor([[each[t].logprob for t in range(VOCABULARY)] for each in positions])


def error(found, exact):
    return float((found - exact).norm() / (exact - exact.mean(-1, keepdim=True)).norm())


def decoder(model, folder, *precision):
    ends = ("embed_tokens", "lm_head") if model.config.model_type in ("llama", "qwen3") else ()
    sides = [(None, model), adapted(model, folder, 1, 5, ("_proj",))]
    sides.append(adapted(model, folder, 2, 16, ("v_proj", "down_proj", *ends)))
    # There are too few blocks for all at once, so some requests lose their place and read again.
    small = {"block_size": 32, "max_num_batched_tokens": 53, "max_num_seqs": 8}
    llm = engine(folder, *precision, max_logprobs=-1, num_gpu_blocks_override=19, **small)
    cases = [(prompt(length), *side) for length in (45, 118) for side in sides]

    def answers(cases, **fields):
        params = SamplingParams(
            max_tokens=30, ignore_eos=True, logprobs=-1, seed=1, detokenize=False, **fields
        )
        prompts, adapters, _ = zip(*cases, strict=True)
        return llm.generate(list(prompts), params, lora_request=list(adapters), use_tqdm=False)

    together, errors, is_same, cached = answers(cases, prompt_logprobs=-1), [], True, []
    for case, output in zip(cases, together, strict=True):
        tokens, found = (
            [*output.prompt_token_ids, *output.outputs[0].token_ids],
            logprobs_of(output),
        )
        errors.append(error(found, case[2](torch.tensor([tokens[:-1]])).logits[0].log_softmax(-1)))
        for _ in range(2):
            [alone] = answers([case])
            is_same &= torch.equal(logprobs_of(alone), found[-30:])
        cached.append(alone.num_cached_tokens)

    stem = prompt(70)["prompt_token_ids"]
    ends = [(70, 0), (70, 1), (70, 0), (66, 9), (64, 3), (70, 30)]
    alike = [({"prompt_token_ids": stem[:n] + stem[:more]}, *sides[0]) for n, more in ends]
    alike.append((alike[0][0], *sides[1]))
    LINKS.clear()
    forks = answers(alike)
    shared = sum(link["end"] - link["first"] for link in LINKS)
    for case, output in zip(alike, forks, strict=True):
        [alone] = answers([case], prompt_logprobs=-1)  # which reads no cache
        is_same &= torch.equal(logprobs_of(alone)[-30:], logprobs_of(output))
    return {"error": max(errors), "is_same": is_same, "cached": min(cached), "shared": shared}


def encoder(model, folder, *precision):
    sides = [(None, model), adapted(model, folder, 1, 5, ("query", "value", "output.dense"))]
    llm = engine(folder, *precision, runner="pooling", pooler_config={"task": "token_embed"})
    cases = [(prompt(length), *side) for length in (1, 33, 250, 200, 7) for side in sides]

    def states(cases):
        prompts, adapters, _ = zip(*cases, strict=True)
        options = {"lora_request": list(adapters), "pooling_task": "token_embed", "use_tqdm": False}
        outputs = llm.encode(list(prompts), PoolingParams(use_activation=False), **options)
        return [each.outputs.data for each in outputs]

    errors, is_same = [], True
    for case, found in zip(cases, states(cases), strict=True):
        exact = case[2](torch.tensor([case[0]["prompt_token_ids"]])).last_hidden_state[0]
        errors.append(error(found, exact))
        is_same &= torch.equal(states([case])[0], found)
    return {"error": max(errors), "is_same": is_same}


def unplanned(model, folder, *precision):
    logging.getLogger("triton_vllm_server").addHandler(log := logging.handlers.BufferingHandler(9))
    llm = engine(folder, *precision, is_planned=False, max_logprobs=-1)
    params = SamplingParams(max_tokens=9, ignore_eos=True, logprobs=-1, prompt_logprobs=-1)
    [output] = llm.generate([prompt(45)], params, use_tqdm=False)
    tokens = [*output.prompt_token_ids, *output.outputs[0].token_ids]
    exact = model(torch.tensor([tokens[:-1]])).logits[0].log_softmax(-1)
    return {"error": error(logprobs_of(output), exact), "log": log.buffer[0].getMessage()}


def constraints(model, folder, *precision):
    """Greedy answers under each of the rarer fields, by our step and by vLLM's own sampler."""
    marks = {"reasoning_config": {"reasoning_start_str": "7", "reasoning_end_str": "8"}}
    asked = {"prompt_token_ids": [*prompt(9)["prompt_token_ids"], 7, 30]}

    def answers(llm, cases):
        params = [SamplingParams(temperature=0, max_tokens=20, **each) for each in cases]
        outputs = llm.generate([asked] * len(cases), params, use_tqdm=False)
        return [list(each.outputs[0].token_ids) for each in outputs]

    ours = engine(folder, *precision, **marks)
    [free] = answers(ours, [{}])
    cases = [{"allowed_token_ids": [5, 60, 61, 202]}, {"logit_bias": {free[0]: -9, 50: 1.5}}]
    cases += [{"bad_words": [str(free[4])]}, {"min_tokens": 6, "stop_token_ids": [free[2]]}]
    cases += [{"thinking_token_budget": budget} for budget in (0, 1, 5)]
    cases += [{"repetition_penalty": 0.6}, {"frequency_penalty": -1, "presence_penalty": -1}]
    found = answers(ours, cases)
    theirs = engine(folder, *precision, is_planned=False, worker_cls="auto", **marks)
    return {"free": free, "ours": found, "vllm": answers(theirs, cases)}


CHECKS = {"bloom": unplanned, "constraints": constraints} | dict.fromkeys(ENCODERS, encoder)
survive_the_module_scan()
torch.set_grad_enabled(False)
for name in sys.argv[2:]:
    family, dtype, bits = [*name.split(":"), 0][:3]
    random.seed(0), torch.manual_seed(0)
    model = checkpoint(family if family in FAMILIES else "llama", FOLDER / name)
    check = CHECKS.get(family, decoder)
    print("RESULT", json.dumps({name: check(model, FOLDER / name, dtype, int(bits))}), flush=True)

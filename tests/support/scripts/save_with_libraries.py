"""Save models and adapters as their own libraries do, with those libraries' answers beside them."""

import json
import shutil
import sys
from pathlib import Path

import peft
import torch
from huggingface_hub import try_to_load_from_cache
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, LayerNorm, Normalize, Pooling
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
)

OUT, RECIPE = Path(sys.argv[1]), json.loads(sys.argv[2])
TEXT, CHAT = RECIPE["text"], [{"role": "user", "content": RECIPE["text"]}]
TEMPLATE = "{% for message in messages %}Q: {{ message.content }}\n{% endfor %}A:"
answers = {}
torch.manual_seed(0)


def generate(model, tokenizer, prompt, **options):
    if isinstance(prompt, str):
        ids = tokenizer(prompt, return_tensors="pt")
    else:
        ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
    made = model.generate(**ids, tokenizer=tokenizer, **options)[0, ids["input_ids"].shape[1] :]
    return tokenizer.decode(made, skip_special_tokens=True)


def save_generation_config(name, **config):
    source = Path(try_to_load_from_cache(RECIPE["chat"], "config.json")).parent
    (folder := OUT / name).mkdir()
    for file in source.glob("[!.g]*.*"):
        (folder / file.name).symlink_to(file.resolve())
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 2} | config))
    return folder


def save_generating_models():
    tokenizer = AutoTokenizer.from_pretrained(RECIPE["chat"])
    config = {"repetition_penalty": 1.8, "do_sample": False, "max_new_tokens": 12}
    plain = AutoModelForCausalLM.from_pretrained(RECIPE["chat"], dtype=torch.float32)
    usual = generate(plain, tokenizer, TEXT, **config)
    config["suppress_tokens"] = tokenizer.encode(usual)[1:2]
    plain.generation_config = GenerationConfig.from_pretrained(
        save_generation_config("penalised", **config)
    )
    answers["penalised"] = {
        "text": generate(plain, tokenizer, TEXT),
        "chat": generate(plain, tokenizer, CHAT),
        "unpenalised": generate(plain, tokenizer, TEXT, repetition_penalty=1.0),
        "unsuppressed": usual,
    }
    save_generation_config("ngrams", no_repeat_ngram_size=3)


def save_adapter(name, kind=AutoModelForCausalLM, template=None, more_tokens=0, **config):
    tokenizer, base = (
        AutoTokenizer.from_pretrained(RECIPE["tiny"]),
        kind.from_pretrained(RECIPE["tiny"], dtype=torch.float32),
    )
    if more_tokens:
        base.resize_token_embeddings(base.config.vocab_size + more_tokens)
    usual = {
        "r": 8,
        "lora_alpha": 16,
        "target_modules": ["q_proj", "v_proj"],
        "init_lora_weights": False,
    }
    model = peft.get_peft_model(base, peft.LoraConfig(**usual | config)).eval()
    model.save_pretrained(OUT / name)
    tokenizer.chat_template = template or tokenizer.chat_template
    tokenizer.save_pretrained(OUT / name)  # as trainers do
    if kind is AutoModelForCausalLM:
        answers[name] = generate(model, tokenizer, CHAT, max_new_tokens=12, do_sample=False)


def save_adapters():
    save_adapter("plain")
    save_adapter("rank32", r=32)
    save_adapter("patterns", rank_pattern={"v_proj": 64}, alpha_pattern={"q_proj": 64})
    save_adapter("rslora", use_rslora=True, target_modules="all-linear")
    save_adapter("embeddings", target_modules=["embed_tokens", "lm_head", "v_proj"])
    save_adapter("templated", template=TEMPLATE)
    save_adapter("dora", use_dora=True)
    save_adapter("more_tokens", more_tokens=8)
    save_adapter("headless", AutoModel)


def save_sentence_models():
    prompts = {"query": "query: ", "passage": "passage: ", "topic": "The topic of: "}
    model = SentenceTransformer(
        RECIPE["embedder"], prompts=prompts, default_prompt_name="topic", truncate_dim=96
    )
    model.max_seq_length = 64
    model.save(str(OUT / "prompted"))
    model = SentenceTransformer(str(OUT / "prompted"))
    answers["prompted"] = {
        name or "default": model.encode(TEXT, prompt_name=name).tolist()
        for name in (None, *prompts)
    }
    answers["prompted"]["cut"] = model.encode(TEXT * 20).tolist()

    width, encoder = 384, model[0]
    others = {
        "dense": [Pooling(width, "cls"), Dense(width, 48), Normalize()],
        "unnormalised": [Pooling(width, "mean")],
        "max_pooled": [Pooling(width, "max")],
        "layer_normed": [Pooling(width, "mean"), LayerNorm(width)],
    }
    for name, modules in others.items():
        (model := SentenceTransformer(modules=[encoder, *modules])).save(str(OUT / name))
        answers[name] = model.encode(TEXT).tolist()

    ranker = CrossEncoder(
        RECIPE["reranker"], prompts={"find": "Find: "}, default_prompt_name="find"
    )
    ranker.save(str(OUT / "ranker"))
    answers["ranker"] = float(CrossEncoder(str(OUT / "ranker")).predict((TEXT, "A song.")))

    shutil.copytree(OUT / "unnormalised", OUT / "unknown")
    config = json.loads((file := OUT / "unknown" / "config.json").read_text())
    file.write_text(json.dumps(config | {"architectures": ["UnheardOfModel"]}))

    shutil.copytree(OUT / "unnormalised", OUT / "mpnet")
    sizes = {"hidden_size": width, "intermediate_size": 64, "num_hidden_layers": 1}
    AutoModel.from_config(AutoConfig.for_model("mpnet", **sizes)).save_pretrained(OUT / "mpnet")
    model = SentenceTransformer(str(OUT / "mpnet"))
    answers["mpnet"] = [model.encode(each).tolist() for each in (TEXT, "la", TEXT[::-1])]


save_generating_models()
save_adapters()
save_sentence_models()
(OUT / "answers.json").write_text(json.dumps(answers))

"""The independent answers: transformers in float32, with adapters merged into the weights."""

import json
import math
import os
import subprocess
import threading
import uuid
from dataclasses import dataclass
from pathlib import Path

from tests.support import weights
from tests.support.runtime import CACHE, SCRIPTS, content_key, runtime_python

_SCRIPT = SCRIPTS / "answer_questions.py"


@dataclass(frozen=True)
class Greedy:
    text: str
    token_ids: list[int]
    prompt_token_ids: list[int]
    finish_reason: str
    logprobs: list[float]
    margin: float  # the least lead of a chosen token; below about 1e-4, rounding may change it


class Reference:
    """A `prompt` is text, token ids or chat messages. A `model` is its name in the stack, a
    Hugging Face id or a folder. A `lora` is a name from `weights.adapter`, or a `Path`.

    Answers are cached on disk by all that they depend on, so a rerun need not load torch.
    """

    def __init__(self):
        self._process = None
        self._lock = threading.Lock()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if self._process is not None:
            self._process.kill()
            self._process.communicate()

    def greedy(self, prompt, max_tokens=16, *, model="vllm_model", lora=None):
        question = {"prompt": prompt, "max_tokens": max_tokens, **_adapter(lora)}
        return Greedy(**self._ask("greedy", model, **question))

    def text(self, prompt, max_tokens=16, *, model="vllm_model", lora=None):
        return self.greedy(prompt, max_tokens, model=model, lora=lora).text

    def prompt_logprobs(self, prompt, *, model="vllm_model", lora=None):
        """One per prompt token, the first None."""
        return self._ask("prompt_logprobs", model, prompt=prompt, **_adapter(lora))

    def embedding(self, prompt, *, model="embedder"):
        """The mean of the last hidden states, at unit length."""
        return self._ask("embedding", model, prompt=prompt)

    def score(self, query, document):
        """The cross-encoder's logit, with the pair cut to its context."""
        return self._ask("logits", weights.CROSS_ENCODER, texts=[query, document])[0]

    def probabilities(self, text):
        logits = self._ask("logits", weights.classifier_weights(), texts=[text])
        return [math.exp(each) / sum(map(math.exp, logits)) for each in logits]

    def transcript(self, path, language="en", task="transcribe", prompt=None):
        """Of a mono recording at 16 kHz, of up to 30 seconds."""
        question = {"path": str(path), "language": language, "task": task, "prompt": prompt}
        return self._ask("transcript", weights.WHISPER, **question)

    def token_ids(self, prompt, *, model="vllm_model", add_generation_prompt=True):
        question = {"prompt": prompt, "add_generation_prompt": add_generation_prompt}
        return self._ask("token_ids", model, **question)

    def decode(self, token_ids, *, model="vllm_model"):
        return self._ask("decode", model, ids=list(token_ids))

    def _ask(self, kind, model, **fields):
        question = json.dumps({"kind": kind, "model": _source(model), **fields})
        saved = CACHE / "answers" / content_key(_SCRIPT.read_bytes(), runtime_python(), question)
        if not saved.exists():
            answer = self._compute(question)
            saved.parent.mkdir(parents=True, exist_ok=True)
            draft = saved.with_suffix(f".{uuid.uuid4().hex}")
            draft.write_text(json.dumps(answer))
            draft.replace(saved)
        return json.loads(saved.read_text())

    def _compute(self, question):
        with self._lock:
            if self._process is None:
                self._process = subprocess.Popen(
                    [runtime_python(), _SCRIPT],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                    env=os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"},
                )
            print(question, file=self._process.stdin, flush=True)
            line = self._process.stdout.readline()
        reply = json.loads(line) if line else {"error": "its process ended"}
        if "error" in reply:
            raise RuntimeError(f"the reference failed: {reply['error']}")
        return reply["answer"]


def _source(model):
    if model == "tiny":
        return str(weights.tiny_weights())
    hub = {"vllm_model": weights.SMOLLM, "embedder": weights.MINILM, "vision": weights.SMOLVLM}
    return hub.get(model, str(model))


def _adapter(lora):
    if not lora:
        return {"adapter": None, "adapter_key": None}
    folder = lora if isinstance(lora, Path) else weights.adapter(lora)
    files = sorted(folder.glob("adapter_*"))
    return {"adapter": str(folder), "adapter_key": content_key(*map(Path.read_bytes, files))}

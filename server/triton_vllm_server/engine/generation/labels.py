"""The likelihood of each whole label after a prompt.

The labels' tokens form a tree. Each fork is one sequence, which asks for the logprobs of its
branches and finds the prompt in the prefix cache. So this needs nothing of a model runner.
"""

import math
import unicodedata
from array import array
from collections import defaultdict
from typing import Any, Final

from vllm.sampling_params import SamplingParams

from triton_vllm_protocol.errors import FailedPreconditionError, InvalidArgumentError
from triton_vllm_protocol.events import Vector
from triton_vllm_protocol.requests import MAX_SEQUENCES, Label
from triton_vllm_protocol.values import brief
from triton_vllm_protocol.wire.jobs import Job
from triton_vllm_server.engine.core import Core, Sequence
from triton_vllm_server.engine.prompts.rendering import Renderer

_Tokens = tuple[int, ...]
_BRANCHES_AT_ONCE: Final = 128  # the most that `logprob_token_ids` takes
_ANCHOR_TOKENS: Final = 4  # of the prompt, after which a label is spelled
_LOWEST: Final = -9999.0  # for minus infinity, which JSON lacks


class _Fork(Sequence):
    def __init__(self, request: Any, stem: _Tokens, found: dict[_Tokens, float]) -> None:
        super().__init__(request)
        self._stem, self._found = stem, found

    def take(self, output: Any, logprobs: Any) -> str | None:
        if not output.new_token_ids:
            return None
        width = len(self.request.sampling_params.logprob_token_ids) + 1  # the sampled one is first
        tokens, values = (each[0][:width].tolist() for each in logprobs[:2])
        self._found |= {(*self._stem, t): value for t, value in zip(tokens, values, strict=True)}
        return "stop"


class Labeller:
    def __init__(self, llm: Any, core: Core, renderer: Renderer) -> None:
        self._llm, self._core, self._renderer = llm, core, renderer

    async def label(self, job: Job, request: Label, lora: Any, template: str | None) -> None:
        if self._llm.model_config.logprobs_mode != "raw_logprobs":
            raise FailedPreconditionError(
                "labels need model.json's logprobs_mode to be the default"
            )
        if isinstance(text := request.prompts[0], str):  # a blank belongs to the word after it
            request.prompts = [text.rstrip(" ") or text]
        (prompt,) = await self._renderer.render(request, template)
        spell = (self._llm.renderer.get_tokenizer(), prompt.token_ids, request.labels)
        paths = await self._renderer.threads.run(_spelled, *spell)
        found, forks = dict[_Tokens, float](), list[Sequence]()
        for stem, branches in _forks_of(paths):
            if forks and "mm_hashes" not in prompt.input:
                await self._core.turns.take(job.caller)
            params = SamplingParams(
                max_tokens=1, temperature=0, logprob_token_ids=branches, detokenize=False
            )
            given = prompt.input | {"prompt_token_ids": [*prompt.token_ids, *stem]}
            asked = self._core.request(
                job, given, params, lora, request.sampling.get("priority", 0)
            )
            forks.append(_Fork(asked, stem, found))
        job.usage.prompt_tokens = tokens = len(prompt.token_ids) + len(forks) - 1
        await self._core.run(job, forks)
        job.emit(Vector(job.id, 0, array("f", _likelihoods(paths, found)).tobytes(), tokens))


def _spelled(tokenizer: Any, prompt: list[int], labels: list[str]) -> list[_Tokens]:
    """Each label's tokens, as they would be in a text that goes on from the prompt."""

    def encode(text: str) -> _Tokens:
        return tuple(tokenizer.encode(text, add_special_tokens=False))

    anchor = tokenizer.decode(prompt[-_ANCHOR_TOKENS:], skip_special_tokens=False)
    is_open = not anchor[-1:].strip() or not tokenizer.decode(prompt[-1:], skip_special_tokens=True)
    before, paths = encode(anchor), dict[_Tokens, str]()
    for label in labels:
        is_unspaced = unicodedata.east_asian_width(label[0]) == "W"
        text = label if is_open or is_unspaced else f" {label}"
        joined = encode(anchor + text)
        path = joined[len(before) :] if joined[: len(before)] == before else encode(text)
        if not path or paths.setdefault(path, label) != label:
            raise InvalidArgumentError(f"this model has no tokens of its own for {brief(label)}")
    return list(paths)


def _forks_of(paths: list[_Tokens]) -> list[tuple[_Tokens, list[int]]]:
    """Each stem and its branches. The root comes first, since it reads the prompt."""
    tree = defaultdict[_Tokens, dict[int, None]](dict)
    for path in paths:
        for at, token in enumerate(path):
            tree[path[:at]][token] = None
        if len(tree) > MAX_SEQUENCES:
            raise InvalidArgumentError(f"labels come to over {MAX_SEQUENCES} tokens, the limit")
    return [
        (stem, list(branches)[at : at + _BRANCHES_AT_ONCE])
        for stem, branches in tree.items()
        for at in range(0, len(branches), _BRANCHES_AT_ONCE)
    ]


def _likelihoods(paths: list[_Tokens], found: dict[_Tokens, float]) -> list[float]:
    """A label that begins another does not get the credit for that one too."""
    whole = {path: sum(found[path[: at + 1]] for at in range(len(path))) for path in paths}
    shares = dict.fromkeys(paths, 1.0)
    for path in paths:
        if stem := next(
            (path[:at] for at in range(len(path) - 1, 0, -1) if path[:at] in whole), ()
        ):
            shares[stem] -= math.exp(
                sum(found[path[: at + 1]] for at in range(len(stem), len(path)))
            )
    return [
        max(whole[path] + math.log(shares[path]), _LOWEST) if shares[path] > 0 else _LOWEST
        for path in paths
    ]

"""Ten models that can be told apart by their text."""

import subprocess
from pathlib import Path

from tests.support.reference import Reference
from tests.support.runtime import CACHE, content_key, runtime_python
from tests.support.weights import SMOLLM, tiny_weights

MAX_TOKENS = 16
_LARGE, _TINY = 4, 6
_PROMPTS = [
    "The lighthouse keeper opened the door and",
    "My favourite recipe for a rainy day is",
    "Three things that every traveller should know:",
    "In the year 1850, a young engineer",
    "The difference between a lake and a sea",
    "Dear colleagues, I am writing to",
]
_SAFE_MARGIN = 0.005  # with a smaller lead, rounding may choose another token
_SCRIPT = Path(__file__).with_name("perturb.py")


def make_weights():
    """Each model's folder, by its name. The large ones are SmolLM2 with noise of their own."""
    folder = CACHE / "weights" / content_key(_SCRIPT.read_bytes(), _LARGE)
    seeds = [str(seed) for seed in range(_LARGE)]
    if not (folder / "complete").exists():
        subprocess.run([runtime_python(), _SCRIPT, SMOLLM, folder, *seeds], check=True)
        (folder / "complete").touch()
    large = {f"large{seed}": folder / seed for seed in seeds}
    return large | {f"tiny{seed}": tiny_weights(seed) for seed in range(_TINY)}


def make_cases(weights):
    """For each model, the prompts to which no other gives its answer, with that answer."""
    with Reference() as reference:
        answers = {
            (name, prompt): reference.greedy(prompt, MAX_TOKENS, model=folder)
            for name, folder in weights.items()
            for prompt in _PROMPTS
        }
    cases = {name: [] for name in weights}
    for (name, prompt), answer in answers.items():
        is_its_own = [answers[other, prompt].text for other in weights].count(answer.text) == 1
        if is_its_own and answer.margin > _SAFE_MARGIN:
            cases[name].append((prompt, answer.text))
    assert all(cases.values()), "a model has no answer of its own"
    return cases

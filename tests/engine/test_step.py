"""Our CPU step on a small random checkpoint of each family, against transformers.

Each case has adapters in a mixed batch, prompts in pieces, lost places and shared prefixes.
"""

import json

import pytest

from tests.support.runtime import run_script

DECODERS = ["llama", "qwen2", "qwen3", "mistral", "gemma", "gemma2", "gemma3_text", "phi3"]
TOLERANCES = {f"{family}:float32": 1e-5 for family in [*DECODERS, "bert", "xlm-roberta"]}
TOLERANCES |= {"gemma2:bfloat16": 0.02, "bert:bfloat16": 0.02, "qwen3:float16": 0.003}
TOLERANCES |= {"qwen2:bfloat16:8": 0.04, "llama:float32:4": 0.25, "bert:float32:8": 0.03}
UNPLANNED = {"bloom:float32": 1e-3, "bloom:float32:8": 0.04}  # vLLM takes another GELU


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    cases = [*TOLERANCES, *UNPLANNED, "constraints:float32"]
    lines = run_script("step_families.py", tmp_path_factory.mktemp("families"), *cases)
    found = (json.loads(line.partition("RESULT")[2]) for line in lines if "RESULT" in line)
    return {name: result for each in found for name, result in each.items()}


@pytest.mark.parametrize("case", TOLERANCES)
def test_logits_are_transformers_and_the_same_in_any_batch(results, case):
    result = results[case]
    assert TOLERANCES[case] / 100 < result["error"] < TOLERANCES[case]
    assert result["is_same"]
    if case.partition(":")[0] in DECODERS:
        assert result["cached"] >= 32
        assert result["shared"] >= 12


@pytest.mark.parametrize("case", UNPLANNED)
def test_a_model_without_a_plan_is_right_too_and_the_log_names_the_operation(results, case):
    assert UNPLANNED[case] / 100 < results[case]["error"] < UNPLANNED[case]
    assert "Attention needs ALiBi" in results[case]["log"]


def test_the_rarer_sampling_fields_do_what_they_do_in_vllm(results):
    answers = results["constraints:float32"]
    assert answers["free"] not in answers["ours"]
    assert answers["ours"] == answers["vllm"]

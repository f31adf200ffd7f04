import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from triton_vllm_protocol.errors import ERRORS_BY_CODE, InvalidArgumentError, parse_error
from triton_vllm_protocol.sampling import check_sampling
from triton_vllm_protocol.values import MAX_JSON_DEPTH, parse_json


@pytest.mark.parametrize(
    ("field", "sent", "read"),
    [
        ("temperature", "0.1", 0.1),
        ("temperature", 1, 1.0),
        ("temperature", "1e-1", 0.1),
        ("max_tokens", "100", 100),
        ("max_tokens", None, None),
        ("top_k", "-1", -1),
        ("ignore_eos", "false", False),
        ("ignore_eos", "True", True),
        ("stop", ",", [","]),
        ("stop", '["a"]', ['["a"]']),
        ("stop_token_ids", "[1, 2]", [1, 2]),
        ("logit_bias", {"5": "250", "6": -1}, {5: 100.0, 6: -1.0}),
        ("structured_outputs", '{"choice": ["a"]}', {"choice": ["a"]}),
        ("structured_outputs", {"json": '{"type": "null"}'}, {"json": {"type": "null"}}),
    ],
)
def test_values_get_their_exact_type(field, sent, read):
    assert repr(check_sampling({field: sent})) == repr({field: read})


@pytest.mark.parametrize(
    ("field", "sent"),
    [
        ("max_tokens", 5.5),
        ("max_tokens", 5.0),
        ("max_tokens", True),
        ("max_tokens", "1_0"),
        ("max_tokens", 0),
        ("min_tokens", "1.5"),
        ("seed", 2**63),
        ("ignore_eos", 1),
        ("ignore_eos", "yes"),
        ("temperature", "nan"),
        ("temperature", float("nan")),
        ("temperature", "1e999"),
        ("top_p", 0),
        ("stop", ""),
        ("stop", [1]),
        ("logit_bias", {"word": 1}),
        ("structured_outputs", {"regex": "a", "choice": ["a"]}),
        ("structured_outputs", {"json_object": False}),
        ("best_of", 3),
        ("extra_args", {}),
    ],
)
def test_other_values_are_refused_by_name(field, sent):
    with pytest.raises(InvalidArgumentError, match=field):
        check_sampling({field: sent})


def test_a_typo_gets_the_nearest_name():
    with pytest.raises(InvalidArgumentError, match=r"'temprature'; did you mean 'temperature'\?"):
        check_sampling({"temprature": 0})


def test_nesting_is_limited():
    deepest = "[" * MAX_JSON_DEPTH + "1" + "]" * MAX_JSON_DEPTH
    assert parse_json("field", deepest) == json.loads(deepest)
    for deeper in (f"[{deepest}]", "[" * 100_000):
        with pytest.raises(InvalidArgumentError, match="field nests deeper than 64"):
            parse_json("field", deeper)


@given(st.sampled_from(list(ERRORS_BY_CODE.values())), st.text())
def test_errors_survive_the_wire(kind, message):
    error = parse_error(str(kind(message)))
    assert (type(error), error.message) == (kind, message)

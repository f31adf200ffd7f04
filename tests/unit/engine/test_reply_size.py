from pathlib import Path
from types import SimpleNamespace

import pytest

from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_server.config.settings import Settings
from triton_vllm_server.engine.generation.reply_size import fit_reply

LIMIT = 1_048_576
MODEL = SimpleNamespace(max_model_len=131_072, get_vocab_size=lambda: 150_000)


def fitted(prompts=1, length=10, open_ended=False, **fields):
    usual = {"n": 1, "num_logprobs": None, "prompt_logprobs": None, "min_tokens": 0}
    params = SimpleNamespace(**usual | {"max_tokens": None} | fields)
    settings = Settings(folder=Path(), engine_args={})
    fit_reply(settings, MODEL, [(length, params)] * prompts, is_open_ended=open_ended)
    return params.max_tokens


def test_real_use_fits():
    assert fitted(64, 8192, max_tokens=1, num_logprobs=1, prompt_logprobs=1) == 1  # lm-eval
    assert fitted(n=128, max_tokens=100_000) == 100_000
    assert fitted(num_logprobs=5, max_tokens=10**9) == 10**9  # the context ends it


def test_a_request_without_a_length_gets_the_tokens_that_fit():
    assert fitted(open_ended=True, num_logprobs=20) == LIMIT // 20
    assert fitted(2, open_ended=True, n=4, num_logprobs=8, prompt_logprobs=8) == LIMIT // 64 - 10
    assert fitted(open_ended=True, num_logprobs=2) is None


@pytest.mark.parametrize(
    "asked",
    [
        {"n": 128, "max_tokens": 410, "num_logprobs": 20},
        {"prompts": 128, "length": 410, "prompt_logprobs": 20, "open_ended": True},
        {"max_tokens": 7, "num_logprobs": -1},
        {"n": 128, "max_tokens": 8193, "num_logprobs": 0},
        {"num_logprobs": 20, "min_tokens": 60_000, "open_ended": True},
    ],
)
def test_more_is_refused_by_name(asked):
    with pytest.raises(InvalidArgumentError, match=f"max_reply_logprobs is {LIMIT}"):
        fitted(**asked)

"""Cut and pieced texts give the whole text's tokens, with a tokenizer that makes this hard."""

import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_server.engine.prompts import long_texts
from triton_vllm_server.engine.prompts.long_texts import cut, encode_in_pieces

# Runs are split from their start, one token spans the end of a word, and a blank is put in front.
TOKEN = re.compile(r"<\|end\|>|it's| ?[a-z]{1,5}|\d{1,3}| {1,4}|.", re.DOTALL)
WORDS = ["it's", "<|end|>", " ", " word", "\n", "日本語", "。", "1234567", "a" * 41, "!", " " * 9]


def encode(text):
    return TOKEN.findall(f" {text}") if text else []


@st.composite
def texts(draw):
    words = draw(st.lists(st.sampled_from(WORDS), min_size=1, max_size=6))
    return "".join(random.Random(draw(st.integers())).choices(words, k=draw(st.integers(0, 1500))))


@settings(max_examples=60)
@given(texts(), st.integers(1, 200), st.booleans())
def test_a_cut_text_keeps_the_tokens_of_the_whole(text, count, keep_end):
    kept = slice(-count, None) if keep_end else slice(count)
    assert encode(cut(encode, text, count, keep_end=keep_end))[kept] == encode(text)[kept]


@pytest.mark.parametrize("keep_end", [False, True])
def test_a_huge_text_is_never_tokenized_whole(keep_end):
    sizes = []

    def counted(text):
        sizes.append(len(text))
        return encode(text)

    sizes.append(len(cut(counted, "some words " * 1_000_000, 100, keep_end=keep_end)))
    assert sum(sizes) < 20_000


@settings(max_examples=60)
@given(texts())
def test_pieces_give_the_tokens_of_the_whole(text):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(long_texts, "PIECE", 300)
        assert encode_in_pieces(encode, text) == encode(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("a" * 5000, "over 1000 characters in a row"), ("a " * 5000, "over 2000 tokens")],
    ids=["run", "tokens"],
)
def test_what_cannot_be_bounded_is_refused(monkeypatch, text, expected):
    for name, size in {"PIECE": 300, "LONGEST_RUN": 1000, "MAX_TOKENIZED": 2000}.items():
        monkeypatch.setattr(long_texts, name, size)
    with pytest.raises(InvalidArgumentError, match=expected):
        encode_in_pieces(encode, text)

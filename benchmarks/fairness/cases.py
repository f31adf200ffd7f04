"""Legal requests that could hurt other callers. The soak test sends some of them too."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks.fairness.caller import chat
from triton_vllm_server.config.settings import Settings

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
JOB = "job"

_MIB = 1 << 20
_NEAR_PROMPT_LIMIT = Settings.max_prompt_bytes - 1024
_NEAR_JSON_LIMIT = Settings.max_json_bytes - 1024
_NEAR_ITEMS_LIMIT = Settings.max_json_items // 36  # in messages
_NEAR_REPLY_LIMIT = Settings.max_reply_logprobs // (128 * 20)  # in tokens
_SENTENCE = "The quick brown fox jumps over the lazy dog. "


class Case(NamedTuple):
    title: str
    path: str = ""
    body: Callable[[], dict] = dict
    way: str = "http"  # or "job", "unread", or "sdk" for a server that has one
    model: str = "tiny"


def _text(size):
    return (_SENTENCE * (size // len(_SENTENCE) + 1))[:size]


def _logprobs(choices, tokens, **more):
    sizes = {"n": choices, "max_tokens": tokens, "logprobs": True, "top_logprobs": 20}
    return lambda: chat("Hello", ignore_eos=True, **sizes, **more)


def _scoring():
    prompts = [[5 + (first + 7 * place) % 500 for place in range(1000)] for first in range(32)]
    return {"prompt": prompts, "echo": True, "logprobs": 10, "max_tokens": 0}


def _prompt(size, **fields):
    return lambda: {"prompt": _text(size), **fields}


def _truncated(size):
    return _prompt(size, truncate_prompt_tokens=1000, max_tokens=4)


def _messages(size):
    """As many as a request may hold."""
    length = size // _NEAR_ITEMS_LIMIT - len('{"role":"user","content":""},')
    message = {"role": "user", "content": _text(length)}
    return lambda: {"messages": [message] * _NEAR_ITEMS_LIMIT, "max_tokens": 4}


def _schema():
    properties = {f"field_{number}": {"type": "string"} for number in range(20_000)}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {"prompt": "Hello", "max_tokens": 16, "structured_outputs": {"json": schema}}


def _regex():
    regex = "|".join(f"(word{number}[a-z]{{1,8}})" for number in range(20_000))
    return {"prompt": "Hello", "max_tokens": 16, "structured_outputs": {"regex": regex}}


CASES = {
    JOB: Case("A job of 3,000 rows, 512 at a time", way="job"),
    "logprobs": Case("Chat, `n` 8, 500 tokens, `top_logprobs` 20", CHAT, _logprobs(8, 500)),
    "choices": Case("The same with `n` 128 and 100 tokens", CHAT, _logprobs(128, 100)),
    "scoring": Case("Scoring 32 prompts of 1,000 tokens, `logprobs` 10", COMPLETIONS, _scoring),
    "prompts": Case(
        "1,000 prompts in one completion",
        COMPLETIONS,
        lambda: {"prompt": [f"Prompt {number}:" for number in range(1000)], "max_tokens": 16},
    ),
    "inputs": Case(
        "2,048 inputs in one embedding request",
        "/v1/embeddings",
        lambda: {"input": [f"{number}. {_SENTENCE}" for number in range(2048)]},
        model="embedder",
    ),
    "unread": Case(
        "Two streams that nobody reads", CHAT, _logprobs(4, 2000, stream=True), "unread"
    ),
    "tokenize": Case("`/tokenize` of 4 MiB", "/tokenize", _prompt(4 * _MIB)),
    "truncate": Case("A prompt of 4 MiB, truncated", COMPLETIONS, _truncated(4 * _MIB)),
    "schema": Case("A JSON schema of 20,000 fields", COMPLETIONS, _schema),
    "regex": Case("A regex of 20,000 alternatives", COMPLETIONS, _regex),
    "reply-limit": Case(
        "A reply near `max_reply_logprobs`", CHAT, _logprobs(128, _NEAR_REPLY_LIMIT)
    ),
    "truncate-limit": Case(
        "A prompt near `max_prompt_bytes`, truncated", COMPLETIONS, _truncated(_NEAR_PROMPT_LIMIT)
    ),
    "prompt-limit": Case("The same, not truncated", COMPLETIONS, _prompt(_NEAR_PROMPT_LIMIT)),
    "tokenize-limit": Case("The same to `/tokenize`", "/tokenize", _prompt(_NEAR_PROMPT_LIMIT)),
    "items-limit": Case("Short messages near `max_json_items`", CHAT, _messages(_MIB)),
    "json-limit": Case("Longer ones near `max_json_bytes`", CHAT, _messages(_NEAR_JSON_LIMIT)),
    "sdk-limit": Case(
        "Messages near `max_prompt_bytes`, by the SDK", CHAT, _messages(_NEAR_PROMPT_LIMIT), "sdk"
    ),
}

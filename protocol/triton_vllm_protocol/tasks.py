"""What a model can be for. Checks, admission, tensors and the gateway all go by this table."""

from collections.abc import Mapping, Sequence
from typing import Final, NamedTuple

from triton_vllm_protocol.errors import InvalidArgumentError

COMPLETIONS: Final = "/v1/completions"
CHAT: Final = "/v1/chat/completions"
RESPONSES: Final = "/v1/responses"
COUNT_RESPONSE: Final = "/v1/responses/input_tokens"
MESSAGES: Final = "/v1/messages"
COUNT_MESSAGES: Final = "/v1/messages/count_tokens"
EMBEDDINGS: Final = "/v1/embeddings"
RERANK: Final = "/rerank"
COHERE_RERANK: Final = "/v2/rerank"
SCORE: Final = "/score"
CLASSIFY: Final = "/classify"
POOLING: Final = "/pooling"
TRANSCRIPTIONS: Final = "/v1/audio/transcriptions"
TRANSLATIONS: Final = "/v1/audio/translations"


class Task(NamedTuple):
    does: str
    routes: tuple[str, ...]
    batches: tuple[str, ...] = ()  # the fields of a body that may hold many inputs


TASKS: Final[Mapping[str, Task]] = {
    "generate": Task(
        "generates text",
        (COMPLETIONS, CHAT, RESPONSES, MESSAGES, COUNT_RESPONSE, COUNT_MESSAGES),
        ("prompt",),
    ),
    "embed": Task("makes embeddings", (EMBEDDINGS,), ("input",)),
    "rerank": Task(
        "ranks documents",
        (RERANK, "/v1/rerank", COHERE_RERANK, SCORE, "/v1/score"),
        ("documents", "items", "text_2", "data_2"),
    ),
    "classify": Task("classifies text", (CLASSIFY,), ("input",)),
    "pool": Task("gives raw outputs", (POOLING,), ("input",)),
    "transcribe": Task("transcribes speech", (TRANSCRIPTIONS, TRANSLATIONS)),
}

ROUTES: Final[Mapping[str, str | None]] = {
    **{path: name for name, task in TASKS.items() for path in task.routes},
    "/tokenize": None,
    "/detokenize": None,
}
"""The allow-list of vLLM's HTTP routes, with the task that a model needs for each."""


def require_task(needed: str | None, offered: Sequence[str]) -> None:
    """`offered` has a model's tasks, the main one first."""
    if needed is not None and needed not in offered:
        own, wanted = TASKS[offered[0]], TASKS[needed]
        raise InvalidArgumentError(
            f"this model {own.does} ({own.routes[0]}), and the request needs one that {wanted.does}"
        )

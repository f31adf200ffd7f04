"""What a model can be for, and the HTTP routes of each task."""

from collections.abc import Mapping, Sequence
from typing import Final, NamedTuple

from triton_vllm_protocol.errors import InvalidArgumentError

COMPLETIONS: Final = "/v1/completions"
RESPONSES: Final = "/v1/responses"
COUNT_RESPONSE: Final = "/v1/responses/input_tokens"
EMBEDDINGS: Final = "/v1/embeddings"
RERANK: Final = "/rerank"
JINA_RERANK: Final = "/v1/rerank"
COHERE_RERANK: Final = "/v2/rerank"
CLASSIFY: Final = "/classify"
POOLING: Final = "/pooling"
TRANSCRIPTIONS: Final = "/v1/audio/transcriptions"
TRANSLATIONS: Final = "/v1/audio/translations"


class Task(NamedTuple):
    does: str
    route: str  # the main one


TASKS: Final[Mapping[str, Task]] = {
    "generate": Task("generates text", COMPLETIONS),
    "embed": Task("makes embeddings", EMBEDDINGS),
    "rerank": Task("ranks documents", RERANK),
    "classify": Task("classifies text", CLASSIFY),
    "pool": Task("gives raw outputs", POOLING),
    "transcribe": Task("transcribes speech", TRANSCRIPTIONS),
}


def require_task(needed: str | None, offered: Sequence[str]) -> None:
    """`offered` has a model's tasks, the main one first."""
    if needed is not None and needed not in offered:
        own, wanted = TASKS[offered[0]], TASKS[needed]
        raise InvalidArgumentError(
            f"this model {own.does} ({own.route}), and the request needs one that {wanted.does}"
        )

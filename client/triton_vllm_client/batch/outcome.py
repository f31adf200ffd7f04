"""What became of one row."""

from dataclasses import dataclass
from typing import Any

from triton_vllm_client import Choice


@dataclass(slots=True)
class Outcome:
    prompt: str
    error: str | None = None
    choices: tuple[Choice, ...] = ()  # a failed row keeps the answer that failed it
    is_reply: bool = False  # to a chat, where the text does not continue the prompt
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_logprobs: Any = None
    answer: Any = None  # parsed, under a schema
    embedding: list[float] | None = None
    first_token_seconds: float | None = None
    total_seconds: float | None = None

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

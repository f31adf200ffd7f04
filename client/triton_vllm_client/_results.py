"""What calls return and report."""

from msgspec import Struct

from triton_vllm_protocol.errors import TritonVLLMError
from triton_vllm_protocol.events import TokenLogprobs


class Usage(Struct, frozen=True, gc=False):
    prompt_tokens: int = 0
    completion_tokens: int = 0  # over all choices
    cached_tokens: int = 0  # the prompt tokens that came from the prefix cache

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


class Chunk(Struct, frozen=True, gc=False):
    """What is new in one choice. The text is empty while the server holds a token's text back."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None = None
    cumulative_logprob: float | None = None
    logprobs: list[TokenLogprobs] | None = None


class Choice(Struct, frozen=True):
    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None = None
    cumulative_logprob: float | None = None
    logprobs: list[TokenLogprobs] | None = None


class Completion(Struct, frozen=True):
    choices: tuple[Choice, ...]
    usage: Usage
    prompt_logprobs: list[TokenLogprobs | None] | None = None

    @property
    def text(self) -> str:
        """The text of the first choice."""
        return self.choices[0].text

    @property
    def finish_reason(self) -> str | None:
        """Why the first choice ended."""
        return self.choices[0].finish_reason


class Embedding(Struct, frozen=True):
    vector: list[float]
    prompt_tokens: int


class Tokenized(Struct, frozen=True):
    token_ids: list[int]
    text: str  # the prompt as the model sees it, after the chat template


class RetryReport(Struct, frozen=True):
    """A call will be tried again, or has begun to wait for a server."""

    request_id: str
    error: TritonVLLMError
    outage: bool  # no replica is serving
    crashes: int  # the engines that have died under this call
    alone: bool  # its next try is its last, with no other suspect beside it
    restarted: bool  # the chunks already read will come again

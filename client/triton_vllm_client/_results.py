"""What calls return and report."""

import math

from msgspec import Struct

from triton_vllm_protocol.answers import Answer
from triton_vllm_protocol.errors import TritonVLLMError
from triton_vllm_protocol.events import Delta, TokenLogprobs, Vector
from triton_vllm_protocol.requests import Message


class Usage(Struct, frozen=True, gc=False):
    prompt_tokens: int = 0
    completion_tokens: int = 0  # over all choices
    cached_tokens: int = 0  # the prompt tokens that came from the prefix cache

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


class ToolCall(Struct, frozen=True, gc=False):
    id: str
    name: str
    arguments: str  # JSON, as the model wrote it


class Chunk(Struct, frozen=True, gc=False):
    """What is new in one choice. The text is empty while the server holds a token's text back."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None = None
    cumulative_logprob: float | None = None
    logprobs: list[TokenLogprobs] | None = None
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()  # whole, in the choice's last chunk


class Choice(Struct, frozen=True):
    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None = None
    cumulative_logprob: float | None = None
    logprobs: list[TokenLogprobs] | None = None
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()

    @property
    def message(self) -> Message:
        """The assistant's turn, to add to the conversation."""
        message: Message = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning"] = self.reasoning
        for call in self.tool_calls:
            function = {"name": call.name, "arguments": call.arguments}
            entry = {"id": call.id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(entry)
        return message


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

    @property
    def reasoning(self) -> str:
        """The reasoning of the first choice."""
        return self.choices[0].reasoning

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        """The calls of the first choice."""
        return self.choices[0].tool_calls


class Embedding(Struct, frozen=True):
    vector: list[float]
    prompt_tokens: int


class ScoredDocument(Struct, frozen=True, gc=False):
    index: int  # its place among the documents given
    score: float


class Ranking(Struct, frozen=True):
    results: tuple[ScoredDocument, ...]  # the best first
    prompt_tokens: int


class Classification(Struct, frozen=True):
    label: str  # the likeliest
    probability: float
    probabilities: list[float]  # of all labels, in the model's order or as they were given
    prompt_tokens: int
    logprobs: list[float] | None = None  # of given labels, among all that the model might say


class Segment(Struct, frozen=True, gc=False):
    start: float  # seconds
    end: float
    text: str


class Transcript(Struct, frozen=True):
    text: str
    language: str | None  # that was given or detected
    seconds: float  # of audio
    segments: tuple[Segment, ...] = ()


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


def usage_of(answer: Answer) -> Usage:
    return Usage(answer.prompt_tokens, answer.completion_tokens, answer.cached_tokens)


def calls_of(whole: Delta) -> tuple[ToolCall, ...]:
    return tuple(ToolCall(call.id, call.name, call.arguments) for call in whole.calls or ())


def classification_of(vector: Vector) -> Classification:
    best = max(chances := vector.values)
    label = vector.label or str(chances.index(best))
    return Classification(label, best, chances, vector.prompt_tokens)


def likeliest_of(labels: list[str], vector: Vector) -> Classification:
    best = max(logprobs := vector.values)
    odds = [math.exp(each - best) for each in logprobs]
    total, label = sum(odds), labels[logprobs.index(best)]
    chances = [each / total for each in odds]
    return Classification(label, 1 / total, chances, vector.prompt_tokens, logprobs)


def completion_of(answer: Answer, count: int) -> Completion:
    choices = []
    for index in range(count):
        each = answer.choices[index].whole()
        facts = (each.finish_reason, each.cumulative_logprob, each.logprobs, each.reasoning)
        choices.append(Choice(index, each.text, each.token_ids, *facts, calls_of(each)))
    scores = answer.prompts[0].prompt_logprobs if answer.prompts else None
    return Completion(tuple(choices), usage_of(answer), scores)

"""What happens to a request. Its events end with exactly one `Done` or `Failed`."""

from array import array

from msgspec import Struct


class Logprob(Struct, frozen=True, gc=False):
    logprob: float
    rank: int | None
    decoded_token: str | None


TokenLogprobs = dict[int, Logprob]
"""The candidates at one position, by token id."""


class CallPiece(Struct, array_like=True, gc=False):
    """Only the first piece of a tool call has its id and name."""

    index: int
    arguments: str
    id: str = ""
    name: str = ""


class TimedSegment(Struct):
    """With the fields of OpenAI's that can be known here."""

    id: int
    seek: int
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float


class _Event(Struct, array_like=True, omit_defaults=True, gc=False):
    id: int


class Accepted(_Event, tag=9):
    """Comes first, once an engine has the request."""

    fingerprint: str  # of the weights, adapter and template that answer it


class Scores(_Event, tag=4):
    """A part of a prompt's logprobs. They precede its `Started`, in parts that hold nobody up."""

    index: int
    start: int
    positions: list[TokenLogprobs | None]


class Started(_Event, tag=0):
    """Precedes the first `Delta` of a prompt's choices."""

    prompt_tokens: int
    cached_tokens: int = 0
    index: int = 0  # of the prompt
    settings: dict[str, float] = {}  # its length, temperature and so on, with the model's defaults
    text: str = ""  # if the request asks for an echo
    token_ids: list[int] = []  # likewise
    first_token: str = ""  # its text, which the prompt's logprobs lack
    prompt_logprobs: list[TokenLogprobs | None] | None = None  # `Answer` gathers them here


class Delta(_Event, tag=1):
    """What these tokens add to one choice: reasoning, then text, then calls. It may be nothing."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None = None
    stop_reason: int | str | None = None  # the stop string or token that ended it
    reasoning: str = ""
    calls: list[CallPiece] | None = None
    reasoning_tokens: int = 0  # of the whole choice, in its last delta
    cumulative_logprob: float | None = None
    logprobs: list[TokenLogprobs] | None = None
    token_count: int = 0  # from a model that tells how many tokens it made, but not which


class Vector(_Event, tag=2):
    index: int  # of the prompt
    data: bytes  # float32, little-endian
    prompt_tokens: int
    row_length: int = 0  # if it has a row for each token
    label: str | None = None  # a classifier's name for its largest value

    @property
    def values(self) -> list[float]:
        return array("f", self.data).tolist()


class Tokens(_Event, tag=3):
    """A long prompt comes in several."""

    token_ids: list[int]
    text: str = ""
    pieces: list[str] = []
    context_length: int = 0


class Transcribed(_Event, tag=5):
    text: str
    language: str | None
    seconds: float
    segments: list[TimedSegment] = []


class Used(_Event, tag=8):
    """Precedes the ending of a metered request. What a resumed one repeats is not counted."""

    prompt_tokens: int
    completion_tokens: int


class Done(_Event, tag=6):
    pass


class Failed(_Event, tag=7):
    error: str  # for `errors.parse_error`
    reason: str = ""


Output = Scores | Started | Delta | Vector | Tokens | Transcribed
"""The answer itself, as an engine gives it."""
Event = Accepted | Output | Used | Done | Failed

"""What happens to a request. Its events end with exactly one `Done` or `Failed`."""

from msgspec import Struct


class Logprob(Struct, frozen=True, gc=False):
    logprob: float
    rank: int | None
    decoded_token: str | None


TokenLogprobs = dict[int, Logprob]
"""The candidates at one position, by token id."""


class _Event(Struct, array_like=True, gc=False):
    id: int


class Accepted(_Event, tag=9):
    """Comes first, once an engine has the request."""

    fingerprint: str  # of the weights, adapter and template that answer it


class Started(_Event, tag=0):
    """Comes once, before the first `Delta`. A resumed answer's tokens are not prompt tokens."""

    prompt_tokens: int
    cached_tokens: int = 0
    prompt_logprobs: list[TokenLogprobs | None] | None = None
    prompt_text: str | None = None  # only for a plain request that echoes its prompt


class Delta(_Event, tag=1):
    """What is new in one choice. The text may be empty while tokens are held back."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None = None
    cumulative_logprob: float | None = None
    logprobs: list[TokenLogprobs] | None = None


class Vector(_Event, tag=2):
    values: list[float]
    prompt_tokens: int


class Tokens(_Event, tag=3):
    token_ids: list[int]
    text: str


class HttpHead(_Event, tag=4):
    status: int
    content_type: str


class HttpBody(_Event, tag=5):
    """A stream can go on elsewhere from all its checkpoints so far, joined: see `Http.resume`."""

    data: bytes
    checkpoint: bytes = b""  # only the server reads it
    prompt_tokens: int = 0  # as `Used` would give them now
    completion_tokens: int = 0


class Used(_Event, tag=8):
    """Precedes the ending of a metered request. What a resumed one repeats is not counted."""

    prompt_tokens: int
    completion_tokens: int


class Done(_Event, tag=6):
    pass


class Failed(_Event, tag=7):
    error: str  # for `errors.parse_error`
    reason: str = ""


Event = Accepted | Started | Delta | Vector | Tokens | HttpHead | HttpBody | Used | Done | Failed

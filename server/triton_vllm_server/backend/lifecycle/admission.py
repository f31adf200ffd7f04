"""Who gets a place in a model's queue. When it is full, the caller with the most in it loses."""

from collections import Counter
from typing import Any, Final

import msgspec

from triton_vllm_protocol.errors import InvalidArgumentError, ResourceExhaustedError
from triton_vllm_protocol.requests import Generate, Http, Request
from triton_vllm_protocol.tasks import ROUTES, TASKS
from triton_vllm_server.engine.interface import Job

_BATCHES: Final = sorted({field for task in TASKS.values() for field in task.batches})
# All that is read of an HTTP body. The engine refuses what is malformed.
_Counted: Final = msgspec.defstruct(
    "_Counted", [("n", Any, None), *((field, msgspec.Raw, msgspec.Raw()) for field in _BATCHES)]
)
_decode_body: Final[Any] = msgspec.json.Decoder(_Counted).decode
_decode_items: Final = msgspec.json.Decoder(list[msgspec.Raw]).decode


def sequences_of(request: Request) -> int:
    """Its prompts, inputs or documents, times its choices."""
    if isinstance(request, Generate):
        return int(request.sampling.get("n", 1))
    if not isinstance(request, Http) or not (task := ROUTES[request.path]):
        return 1
    try:
        body = _decode_body(request.body)
        prompts = b"".join(getattr(body, field) for field in TASKS[task].batches)
        is_many = prompts[:1] == b"[" and prompts[1:].lstrip()[:1] in (b'"', b"[", b"{")
        return (len(_decode_items(prompts)) if is_many else 1) * max(int(body.n or 1), 1)
    except (msgspec.DecodeError, RecursionError, TypeError, ValueError):
        return 1


class Admission:
    """Counts the queue by one measure, such as sequences or bytes."""

    def __init__(
        self, setting: str = "max_num_queued_reqs", measure: str = "n, times its prompts,"
    ) -> None:
        self._setting, self._measure = setting, measure
        self._jobs: dict[str, dict[Job, int]] = {}  # by caller, oldest first, with their amounts
        self._held = Counter[str]()
        self._total = 0

    def admit(self, job: Job, amount: int, limit: int) -> list[Job]:
        """Returns the jobs that lose their place to this one. A `limit` of 0 is none."""
        if limit and amount > limit:
            raise InvalidArgumentError(
                f"{self._measure} is {amount}, where {self._setting} is {limit}"
            )
        displaced = self._displaced_by(job, amount, limit) if limit else []
        self._jobs.setdefault(job.caller, {})[job] = amount
        self._held[job.caller] += amount
        self._total += amount
        return displaced

    def is_full(self, limit: int) -> ResourceExhaustedError:
        return ResourceExhaustedError(
            f"the queue is full ({self._setting} is {limit}); try again later"
        )

    def release(self, job: Job) -> None:
        amount = self._jobs[job.caller].pop(job)
        self._held[job.caller] -= amount
        self._total -= amount
        if not self._jobs[job.caller]:
            del self._jobs[job.caller], self._held[job.caller]

    def _displaced_by(self, job: Job, amount: int, limit: int) -> list[Job]:
        if (excess := self._total + amount - limit) <= 0:
            return []
        held = self._held.copy()
        held[job.caller] += amount
        displaced: dict[Job, None] = {}
        while excess > 0:
            caller = max(held, key=held.__getitem__)
            if held[caller] <= held[job.caller]:
                raise self.is_full(limit)
            newest = next(each for each in reversed(self._jobs[caller]) if each not in displaced)
            displaced[newest] = None
            held[caller] -= self._jobs[caller][newest]
            excess -= self._jobs[caller][newest]
        return list(displaced)

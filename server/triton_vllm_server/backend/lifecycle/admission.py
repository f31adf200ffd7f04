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


def queue_is_full(limit: int) -> ResourceExhaustedError:
    return ResourceExhaustedError(
        f"the queue is full (max_num_queued_reqs is {limit}); try again later"
    )


class Admission:
    def __init__(self) -> None:
        self._jobs: dict[str, dict[Job, int]] = {}  # by caller, oldest first, with their sequences
        self._held = Counter[str]()
        self._total = 0

    def admit(self, job: Job, sequences: int, limit: int) -> list[Job]:
        """Returns the jobs that lose their place to this one. A `limit` of 0 is none."""
        if limit and sequences > limit:
            raise InvalidArgumentError(
                f"n, times its prompts, is {sequences}, where max_num_queued_reqs is {limit}"
            )
        displaced = self._displaced_by(job, sequences, limit) if limit else []
        self._jobs.setdefault(job.caller, {})[job] = sequences
        self._held[job.caller] += sequences
        self._total += sequences
        return displaced

    def release(self, job: Job) -> None:
        sequences = self._jobs[job.caller].pop(job)
        self._held[job.caller] -= sequences
        self._total -= sequences
        if not self._jobs[job.caller]:
            del self._jobs[job.caller], self._held[job.caller]

    def _displaced_by(self, job: Job, sequences: int, limit: int) -> list[Job]:
        if (excess := self._total + sequences - limit) <= 0:
            return []
        held = self._held.copy()
        held[job.caller] += sequences
        displaced: dict[Job, None] = {}
        while excess > 0:
            caller = max(held, key=held.__getitem__)
            if held[caller] <= held[job.caller]:
                raise queue_is_full(limit)
            newest = next(each for each in reversed(self._jobs[caller]) if each not in displaced)
            displaced[newest] = None
            held[caller] -= self._jobs[caller][newest]
            excess -= self._jobs[caller][newest]
        return list(displaced)

"""Who gets a place in a model's queue. When it is full, the caller with the most in it loses."""

from collections import Counter

from triton_vllm_protocol.errors import InvalidArgumentError, ResourceExhaustedError
from triton_vllm_protocol.wire.jobs import Job


class Admission:
    """Counts the queue by one measure, such as sequences or bytes."""

    def __init__(self, setting: str, measure: str) -> None:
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

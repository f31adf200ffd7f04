"""Each key's requests and tokens a minute.

An allowance holds a minute's worth and refills evenly. Its whole state is the time at which it is
full again, so gateways share it by adding the seconds that each has spent to one number.
"""

import math
import time
from collections.abc import Iterator
from typing import Final, NamedTuple

from triton_vllm_gateway.http.errors import HttpRefusal
from triton_vllm_gateway.store.keys import Key, Spending

_MINUTE: Final = 60
_ROUNDING: Final = 1e-5  # seconds


class _Allowance(NamedTuple):
    unit: str
    limit: int
    refill_seconds: float

    @property
    def left(self) -> int:
        share = 1 - (self.refill_seconds - _ROUNDING) / _MINUTE
        return min(max(math.floor(share * self.limit), 0), self.limit)


class RateLimits:
    def __init__(self) -> None:
        self._full_at: dict[tuple[str, str], float] = {}
        self._untold: dict[tuple[str, str], Spending] = {}

    def admit(self, key: Key) -> dict[str, str]:
        """Take one request, and return OpenAI's headers. Its tokens are taken once it has ended."""
        for each in self._allowances(key):
            if not each.left:
                wait = math.ceil(each.refill_seconds - _MINUTE + _MINUTE / each.limit)
                reason = f"this key may use {each.limit} {each.unit} a minute; wait {wait} s"
                raise HttpRefusal(429, reason, self._headers(key) | {"retry-after": str(wait)})
        self.spend(key, "requests", 1)
        return self._headers(key)

    def spend(self, key: Key, unit: str, amount: int) -> None:
        for each in self._allowances(key):
            if each.unit == unit:
                now, seconds, which = time.time(), amount * _MINUTE / each.limit, (key.owner, unit)
                self._full_at[which] = now + each.refill_seconds + seconds
                untold = self._untold.get(which) or Spending(*which, now, 0)
                self._untold[which] = untold._replace(seconds=untold.seconds + seconds)

    def take_untold(self) -> list[Spending]:
        """What the other gateways have yet to hear of."""
        untold, self._untold = self._untold, {}
        return list(untold.values())

    def _allowances(self, key: Key) -> Iterator[_Allowance]:
        for unit, limit, shared in (
            ("requests", key.requests_per_minute, key.requests_full_at),
            ("tokens", key.tokens_per_minute, key.tokens_full_at),
        ):
            if limit:
                untold = self._untold.get(which := (key.owner, unit))
                full_at = max(
                    self._full_at.get(which, 0), shared + (untold.seconds if untold else 0)
                )
                yield _Allowance(unit, limit, max(full_at - time.time(), 0))

    def _headers(self, key: Key) -> dict[str, str]:
        headers = {}
        for each in self._allowances(key):
            headers[f"x-ratelimit-limit-{each.unit}"] = str(each.limit)
            headers[f"x-ratelimit-remaining-{each.unit}"] = str(each.left)
            headers[f"x-ratelimit-reset-{each.unit}"] = f"{round(each.refill_seconds, 3):g}s"
        return headers

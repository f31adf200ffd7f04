"""Each key's requests and tokens a minute, and its tokens a month.

An allowance holds a minute's worth and refills evenly. Its whole state is the time at which it is
full again, so gateways share it by adding the seconds that each has spent to one number. Tokens
are held for a request while it is open, and what it has really used is spent as it ends.
"""

import math
import time
from collections import Counter
from collections.abc import Iterator
from datetime import date
from typing import Final, NamedTuple

from triton_vllm_gateway.keys import usage
from triton_vllm_gateway.keys.demand import Demand
from triton_vllm_gateway.keys.store import Key, Spending
from triton_vllm_protocol.dialects.errors import HttpRefusal
from triton_vllm_protocol.errors import Reason

_MINUTE: Final = 60
_ROUNDING: Final = 1e-5  # seconds


class _Allowance(NamedTuple):
    unit: str
    limit: int
    refill_seconds: float
    held: int

    @property
    def left(self) -> int:
        share = 1 - (self.refill_seconds - _ROUNDING) / _MINUTE
        return max(min(math.floor(share * self.limit), self.limit) - self.held, 0)


class RateLimits:
    def __init__(self) -> None:
        self._full_at: dict[tuple[str, str], float] = {}
        self._untold: dict[tuple[str, str], Spending] = {}
        self._month_tokens: dict[tuple[str, date], int] = {}
        self._held = Counter[tuple[str, str]]()

    def admit(self, key: Key, demand: Demand, in_batch: bool) -> dict[str, str]:
        """Take one request, hold its tokens until `release`, and return OpenAI's headers.

        A batch's line counts only for the month.
        """
        self._check_month(key, max(demand.needed, 1))
        for each in () if in_batch else self._allowances(key):
            needed = max(demand.needed, 1) if each.unit == "tokens" else 1
            if needed > each.left:
                raise self._refusal(key, each, needed)
        if not in_batch:
            self._spend(key, "requests", 1)
        self._hold(key, demand.held, in_batch)
        return self._headers(key)

    def release(self, key: Key, demand: Demand, in_batch: bool) -> None:
        self._hold(key, -demand.held, in_batch)

    def use(self, key: Key, tokens: int, in_batch: bool) -> None:
        if key.tokens_per_month:
            which, used = self._this_month(key)
            self._month_tokens[which] = used + tokens
        if not in_batch:
            self._spend(key, "tokens", tokens)

    def _hold(self, key: Key, tokens: int, in_batch: bool) -> None:
        self._held[key.owner, "month"] += tokens
        self._held[key.owner, "tokens"] += 0 if in_batch else tokens

    def _this_month(self, key: Key) -> tuple[tuple[str, date], int]:
        """The database is a moment behind what this gateway has counted itself."""
        which = (key.owner, month := usage.today().replace(day=1))
        written = key.month_tokens if key.month == month else 0
        return which, max(self._month_tokens.get(which, 0), written)

    def _check_month(self, key: Key, needed: int) -> None:
        if not (limit := key.tokens_per_month):
            return
        left, held = max(limit - self._this_month(key)[1], 0), self._held[key.owner, "month"]
        rule = f"this key may use {limit} tokens a month (UTC) and has {left} left"
        if needed > left:
            reason = f"{rule}, where this request may come to {needed}" if left else rule
            raise HttpRefusal(429, reason, {"x-should-retry": "false"}, Reason.INSUFFICIENT_QUOTA)
        if needed > left - held:
            raise HttpRefusal(
                429, f"{rule}, of which its open requests hold {held}", {"retry-after": "1"}
            )

    def _refusal(self, key: Key, allowance: _Allowance, needed: int) -> HttpRefusal:
        unit, limit, refill_seconds, held = allowance
        rule = f"this key may use {limit} {unit} a minute"
        if needed > limit:
            reason = f"{rule}, and this request may come to {needed}; ask for less at a time"
            return HttpRefusal(429, reason, self._headers(key) | {"x-should-retry": "false"})
        wait = max(math.ceil(refill_seconds - _MINUTE + _MINUTE * needed / limit), 1)
        holding = f", and its open requests hold {held}" if held else ""
        headers = self._headers(key) | {"retry-after": str(wait)}
        return HttpRefusal(429, f"{rule}{holding}; wait {wait} s", headers)

    def _spend(self, key: Key, unit: str, amount: int) -> None:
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
                yield _Allowance(unit, limit, max(full_at - time.time(), 0), self._held[which])

    def _headers(self, key: Key) -> dict[str, str]:
        headers = {}
        for each in self._allowances(key):
            headers[f"x-ratelimit-limit-{each.unit}"] = str(each.limit)
            headers[f"x-ratelimit-remaining-{each.unit}"] = str(each.left)
            headers[f"x-ratelimit-reset-{each.unit}"] = f"{round(each.refill_seconds, 3):g}s"
        return headers

"""Which engines of a server may hold memory, and which must give theirs up.

There is no arbiter. Each engine publishes a claim, and every stub draws the same conclusions.
"""

import asyncio
import time
from collections.abc import Mapping
from typing import Final, Literal

import msgspec

from triton_vllm_server.config.server_folder import Records, ServerFolder
from triton_vllm_server.config.settings import SettingsError
from triton_vllm_server.engine.interface import MAIN_MEMORY, MemoryNeed

POLL_SECONDS = 0.05
SHORTEST_TURN = 5.0
_TURN_TO_LOAD: Final = 3
"""A busy engine keeps its memory for so many times as long as it took to load."""


class Claim(msgspec.Struct, frozen=True):
    need: MemoryNeed
    state: Literal["waiting", "loading", "serving", "leaving"]
    since: float  # when it began to wait
    may_sleep: bool
    bounded: bool  # False for a model that is always awake, where no budget is set
    idle_since: float | None = None
    turn_ends: float = 0.0


Claims = Mapping[str, Claim]


def may_load(own: Claim, others: Claims) -> bool:
    rivals = _on_devices_of(own, others).values()
    # vLLM measures a GPU's free memory as it loads, and would miscount beside another load.
    if MAIN_MEMORY not in own.need.devices and any(each.state == "loading" for each in rivals):
        return False
    is_first = not any(each.state == "waiting" and each.since < own.since for each in rivals)
    return not own.bounded or (is_first and fits(own.need, others))


def fits(need: MemoryNeed, others: Claims) -> bool:
    return all(_held(device, others) + need.size <= need.room for device in need.devices)


def must_leave(claims: Claims, now: float) -> set[str]:
    """The engines that are in the way of the one that has waited longest on each device.

    Idle ones go first, the least recently used ahead. A busy one first has its turn.
    """
    staying = {key: each for key, each in claims.items() if each.state != "leaving"}
    chosen: set[str] = set()
    for device in sorted({device for each in claims.values() for device in each.need.devices}):
        here = {key: each for key, each in staying.items() if device in each.need.devices}
        waiting = [each for each in here.values() if each.state == "waiting" and each.bounded]
        first = min(waiting, key=lambda each: each.since, default=None)
        room = min((each.need.room for each in here.values() if each.bounded), default=None)
        if room is None:
            continue
        excess = _held(device, here) + (first.need.size if first else 0) - room
        movable = [key for key, each in here.items() if each.state == "serving" and each.may_sleep]
        for key in sorted(movable, key=lambda key: (key not in chosen, *_rank(here[key]), key)):
            if excess > 0 and (here[key].idle_since is not None or here[key].turn_ends <= now):
                chosen.add(key)
                excess -= here[key].need.size
    return chosen


def check_it_can_fit(need: MemoryNeed, others: Claims) -> None:
    lasting = {key: each for key, each in others.items() if not each.may_sleep}
    for device in need.devices:
        if need.size > (left := need.room - _held(device, lasting)):
            beside = " beside the models that stay awake" if left < need.room else ""
            raise SettingsError(
                f"it needs {_gib(need.size)} of {device}, but the budget of {_gib(need.limit)} "
                f"leaves {_gib(max(left, 0))} for it{beside}. Raise --max-memory, or lower its "
                "max_model_len"
            )


def _on_devices_of(own: Claim, others: Claims) -> Claims:
    devices = set(own.need.devices)
    return {key: each for key, each in others.items() if devices & set(each.need.devices)}


def _held(device: str, claims: Claims) -> int:
    holding = (each for each in claims.values() if each.state != "waiting")
    return sum(each.need.size for each in holding if device in each.need.devices)


def _rank(claim: Claim) -> tuple[bool, float]:
    return (True, claim.turn_ends) if claim.idle_since is None else (False, claim.idle_since)


def _gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"


class Reservation:
    """One engine's claim, from its wait for memory to its end."""

    def __init__(self, server: ServerFolder, *, may_sleep: bool, bounded: bool) -> None:
        self._records = Records(server, "claim", Claim)
        self._may_sleep = may_sleep
        self._bounded = bounded
        self._claim: Claim | None = None
        self._load_began = 0.0

    def has_room_for(self, need: MemoryNeed) -> bool:
        others = self._records.others().items()
        return fits(need, {key: each for key, each in others if not each.may_sleep})

    def is_free(self, need: MemoryNeed) -> bool:
        """Whether no other engine would have to leave for it."""
        return fits(need, self._records.others())

    async def take(self, need: MemoryNeed, since: float) -> None:
        self._publish(Claim(need, "waiting", since, self._may_sleep, self._bounded))
        assert self._claim
        while True:
            with self._records.locked():
                others = self._records.others()
                if self._bounded:
                    check_it_can_fit(need, others)
                if may_load(self._claim, others):
                    self._load_began = time.monotonic()
                    return self._update(state="loading")
            await asyncio.sleep(POLL_SECONDS)

    def loaded(self) -> None:
        now = time.monotonic()
        turn = max(SHORTEST_TURN, _TURN_TO_LOAD * (now - self._load_began))
        self._update(state="serving", turn_ends=now + turn)

    def is_in_the_way(self, need: MemoryNeed, idle_since: float | None) -> bool:
        """Also says how the engine is doing. Once true, others count on its leaving."""
        self._update(need=need, idle_since=idle_since)
        assert self._claim
        if not self._may_sleep:
            return False
        with self._records.locked():
            claims = {**self._records.others(), self._records.key: self._claim}
            if leaves := self._records.key in must_leave(claims, time.monotonic()):
                self.leaving()
        return leaves

    def leaving(self) -> None:
        self._update(state="leaving", may_sleep=True)

    def release(self) -> None:
        self._publish(None)

    def _update(self, **changes: object) -> None:
        assert self._claim
        self._publish(msgspec.structs.replace(self._claim, **changes))

    def _publish(self, claim: Claim | None) -> None:
        self._claim = claim
        self._records.publish(claim)

"""Which engines of a server may hold memory, and which must give theirs up.

There is no arbiter. Each engine publishes a claim, and every stub draws the same conclusions.
"""

import asyncio
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Final, Literal

import msgspec

from triton_vllm_server.config.planner import MAIN_MEMORY, Allotment, Demand, allot
from triton_vllm_server.config.server_folder import Records, ServerFolder
from triton_vllm_server.config.settings import SettingsError

POLL_SECONDS = 0.05
SHORTEST_TURN = 5.0
NEIGHBOURS_WAIT = 20.0
"""For the other models of a GPU to say what they need. If one comes later, this one loads again."""
_TURN_TO_LOAD: Final = 3
"""A busy engine keeps its memory for so many times as long as it took to load."""
_GOING: Final = ("leaving", "freeing")


class Tenant(msgspec.Struct, frozen=True):
    """An engine, awake or not."""

    demand: Demand
    seat: str
    since: float


def neighbours(own: Tenant, others: Iterable[Tenant]) -> list[Demand]:
    """Of the tenants of one seat, only the newest will stay."""
    seats = {each.seat: each.demand for each in sorted(others, key=lambda each: each.since)}
    return [demand for seat, demand in seats.items() if seat != own.seat]


class Claim(msgspec.Struct, frozen=True):
    need: Allotment
    state: Literal["waiting", "loading", "serving", "leaving", "freeing"]
    since: float  # when it began to wait
    may_sleep: bool
    bounded: bool  # False for a model that is always awake, where no budget is set
    idle_since: float | None = None
    turn_ends: float = 0.0
    seat: str = ""


Claims = Mapping[str, Claim]


def may_load(own: Claim, others: Claims) -> bool:
    rivals = _on_devices_of(own, others).values()
    # vLLM measures a GPU's free memory as it loads, and would miscount while that changes.
    is_changing = any(each.state in ("loading", "freeing") for each in rivals)
    if is_changing and MAIN_MEMORY not in own.need.devices:
        return False
    is_first = not any(each.state == "waiting" and each.since < own.since for each in rivals)
    return not own.bounded or (is_first and fits(own.need, others))


def fits(need: Allotment, others: Claims) -> bool:
    return all(_held(device, others) + need.size <= need.room for device in need.devices)


def must_leave(claims: Claims, now: float) -> set[str]:
    """The engines that are in the way of the one that has waited longest on each device.

    Idle ones go first, the least recently used ahead. A busy one first has its turn.
    """
    staying = {key: each for key, each in claims.items() if each.state not in _GOING}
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


def check_it_can_fit(need: Allotment, lasting: Iterable[Allotment]) -> None:
    """Beside the models that stay awake."""
    lasting = list(lasting)
    for device in need.devices:
        left = need.room - sum(each.size for each in lasting if device in each.devices)
        if need.size > left:
            beside = " beside the models that stay awake" if left < need.room else ""
            raise SettingsError(
                f"it needs {_gib(need.size)} of {device}, but the budget of {_gib(need.limit)} "
                f"leaves {_gib(max(left, 0))} for it{beside}. Lower its max_model_len, or raise "
                "--max-memory if that is set"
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
    """One engine's demand, for as long as its settings hold, and its claim while it is awake."""

    def __init__(self, server: ServerFolder, seat: str) -> None:
        self._records = Records(server, "claim", Claim)
        self._tenants = Records(server, "tenant", Tenant, self._records.key)
        self._tenant = Tenant(Demand(), seat, time.monotonic())
        self._claim: Claim | None = None
        self._load_began = 0.0
        self._neighbours_due: float | None = None

    @property
    def need(self) -> Allotment:
        """What it holds, or else would be given now."""
        return self._claim.need if self._claim else self._planned(self._tenant)

    def ask_for(self, demand: Demand) -> None:
        self._tenant = msgspec.structs.replace(self._tenant, demand=demand)
        self._tenants.publish(self._tenant)
        self._neighbours_due = self._neighbours_due or time.monotonic() + NEIGHBOURS_WAIT
        if self._is_bounded:
            check_it_can_fit(self._planned(self._tenant), ())

    def has_room(self) -> bool:
        """Whether it could load while its predecessor, if any, serves on."""
        claims = self._records.others()
        lasting = {key: each for key, each in claims.items() if not each.may_sleep}
        return fits(self.need, lasting) or not any(map(self._is_predecessor, lasting.values()))

    def is_free(self) -> bool:
        """Whether no other engine would have to leave for it."""
        return fits(self.need, self._records.others())

    async def take(self, since: float) -> Allotment:
        may_sleep, seat = self._tenant.demand.room.on_demand, self._tenant.seat
        while self._awaits_neighbours():
            await asyncio.sleep(POLL_SECONDS)
        while True:
            with self._records.locked():
                need, others = self._planned(self._tenant), self._records.others()
                self._publish(Claim(need, "waiting", since, may_sleep, self._is_bounded, seat=seat))
                assert self._claim
                if self._is_bounded:
                    check_it_can_fit(need, self._lasting(others))
                if may_load(self._claim, others):
                    self._load_began = time.monotonic()
                    self._update(state="loading")
                    return need
            await asyncio.sleep(POLL_SECONDS)

    def loaded(self) -> None:
        now = time.monotonic()
        turn = max(SHORTEST_TURN, _TURN_TO_LOAD * (now - self._load_began))
        self._update(state="serving", turn_ends=now + turn)

    def is_in_the_way(self, measured: int, idle_since: float | None) -> bool:
        """Also says how the engine is doing. Once true, others count on its leaving."""
        if measured > (need := self.need).size:  # the estimate was too low
            need = msgspec.structs.replace(need, size=min(measured, need.room))
        self._update(need=need, idle_since=idle_since)
        assert self._claim
        if not (self._claim.may_sleep or self._tenant.demand.room.is_gpu):
            return False
        with self._records.locked():
            others = self._records.others()
            claims = {**others, self._records.key: self._claim}
            leaves = self._records.key in must_leave(claims, time.monotonic())
            if leaves := leaves or (not self._claim.may_sleep and self._must_shrink(others)):
                self.leaving()
        return leaves

    def leaving(self) -> None:
        self._update(state="leaving", may_sleep=True)

    async def until_it_may_free(self) -> None:
        """Memory that is freed while vLLM measures it makes that load fail."""
        while self._claim:
            with self._records.locked():
                beside = _on_devices_of(self._claim, self._records.others()).values()
                if not any(each.state == "loading" and each.need.is_measured for each in beside):
                    self._update(state="freeing")
                    return
            await asyncio.sleep(POLL_SECONDS)

    def release(self) -> None:
        self._publish(None)

    def close(self) -> None:
        self._tenants.publish(None)

    @property
    def _is_bounded(self) -> bool:
        room = self._tenant.demand.room
        return room.on_demand or room.budget is not None or room.is_gpu

    def _planned(self, tenant: Tenant) -> Allotment:
        everyone = [*self._tenants.others().values(), self._tenant]
        return allot(tenant.demand, neighbours(tenant, everyone))

    def _awaits_neighbours(self) -> bool:
        room, known = self._tenant.demand.room, self._tenants.others().values()
        here = [e for e in neighbours(self._tenant, known) if {*e.room.devices} & {*room.devices}]
        is_early = time.monotonic() < (self._neighbours_due or 0)
        return room.is_gpu and is_early and len(here) + 1 < room.engines

    def _is_predecessor(self, claim: Claim) -> bool:
        return claim.seat == self._tenant.seat

    def _lasting(self, others: Claims) -> Iterator[Allotment]:
        """On a GPU, each at the size that it will come down to."""
        tenants = self._tenants.others()
        for key, each in others.items():
            if not (each.may_sleep or each.state == "waiting" or self._is_predecessor(each)):
                planned = self._planned(tenants[key]) if key in tenants else each.need
                is_gpu = MAIN_MEMORY not in planned.devices
                yield planned if is_gpu and planned.size < each.need.size else each.need

    def _must_shrink(self, others: Claims) -> bool:
        """For one that waits, and that was not known when this one loaded."""
        assert self._claim
        beside = _on_devices_of(self._claim, others).values()
        waiting = [each for each in beside if each.state == "waiting"]
        if not (waiting := [each for each in waiting if not self._is_predecessor(each)]):
            return False
        lasting = {key: each for key, each in others.items() if not each.may_sleep}
        lasting[self._records.key] = self._claim
        is_blocking = not all(fits(each.need, lasting) for each in waiting)
        return is_blocking and self._planned(self._tenant).size < self._claim.need.size

    def _update(self, **changes: object) -> None:
        assert self._claim
        self._publish(msgspec.structs.replace(self._claim, **changes))

    def _publish(self, claim: Claim | None) -> None:
        self._claim = claim
        self._records.publish(claim)

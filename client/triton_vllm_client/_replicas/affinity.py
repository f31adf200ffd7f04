"""Sends a prompt where its beginning, or its adapter, is likely to be cached."""

import hashlib
import itertools
import re
import zlib
from collections.abc import Sequence
from typing import Final, Protocol, TypeVar

import msgspec

from triton_vllm_client._work import Work
from triton_vllm_protocol.requests import Generate, Http

_CUTS: Final = tuple(int(256 * 2 ** (step / 2)) for step in range(17))
"""The prefix lengths that are told apart, in bytes: 256 to 65,536, each 1.4 times the last."""

_MAX_REMEMBERED: Final = 1 << 16
_PROMPT_KEY: Final = re.compile(rb'"(?:messages|prompt|input)"\s*:')


class Candidate(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def load(self) -> int: ...


_C = TypeVar("_C", bound=Candidate)


class Affinity:
    def __init__(self) -> None:
        self._homes: dict[int, str] = {}  # a prefix's hash: the replica that last had it
        self._turn = 0

    def choose(self, work: Work, candidates: Sequence[_C]) -> _C:
        """Prefer the home of the longest known prefix, unless it is busier than the others."""
        loads = [candidate.load for candidate in candidates]
        least = min(loads)
        limit = least + 4 + least // 4
        even = {
            each.name: each for each, load in zip(candidates, loads, strict=True) if load <= limit
        }
        keys = prefix_keys(work)
        if keys:
            homes = (self._homes.get(key) for key in reversed(keys))
            name = next((home for home in homes if home in even), None) or _rendezvous(keys, even)
            self._remember(keys, name)
            return even[name]
        idlest = [each for each, load in zip(candidates, loads, strict=True) if load == least]
        self._turn += 1
        return idlest[self._turn % len(idlest)]

    def _remember(self, keys: list[int], name: str) -> None:
        for key in keys:
            self._homes.pop(key, None)  # so that it counts as the newest
            self._homes[key] = name
        if len(self._homes) > _MAX_REMEMBERED:
            self._homes = dict(itertools.islice(self._homes.items(), _MAX_REMEMBERED // 2, None))


def prefix_keys(work: Work) -> list[int]:
    """Hashes of ever longer beginnings of the request: its adapter alone, then with its prompt."""
    key = zlib.crc32((work.adapter or "").encode())
    keys = [key] if work.adapter else []
    prompt = _prompt_bytes(work)
    for start, end in itertools.pairwise((0, *_CUTS)):
        if end > len(prompt):
            break
        key = zlib.crc32(prompt[start:end], key)
        keys.append(key)
    return keys


def _prompt_bytes(work: Work) -> bytes:
    request = work.request
    if isinstance(request, Http):
        found = _PROMPT_KEY.search(request.body, 0, 1 << 20)
        return request.body[found.end() : found.end() + _CUTS[-1]] if found else b""
    if not isinstance(request, Generate):
        return b""
    if request.text is not None:
        return request.text[: _CUTS[-1]].encode()
    # JSON, because MessagePack starts a list or string with its length.
    return msgspec.json.encode(request.token_ids or request.messages)


def _rendezvous(keys: list[int], names: dict[str, _C]) -> str:
    """A first home that clients agree on without talking to each other."""
    return max(names, key=lambda name: hashlib.blake2b(f"{keys[0]} {name}".encode()).digest())

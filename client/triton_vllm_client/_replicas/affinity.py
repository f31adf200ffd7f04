"""Sends a prompt where its beginning, or its adapter, is likely to be cached."""

import hashlib
import itertools
import zlib
from typing import Final

import msgspec

from triton_vllm_client._request import PreparedRequest
from triton_vllm_protocol.requests import Chat, Request

_CUTS: Final = tuple(int(256 * 2 ** (step / 2)) for step in range(17))
"""The prefix lengths that are told apart, in bytes: 256 to 65,536, each 1.4 times the last."""

_MAX_REMEMBERED: Final = 1 << 16


class Affinity:
    def __init__(self) -> None:
        self._owners: dict[int, str] = {}  # a prefix's hash: the replica that last had it
        self._turn = 0

    def choose(self, request: PreparedRequest, loads: dict[str, int]) -> str:
        """Prefer the replica with the longest known prefix, unless it is busier than the others."""
        least = min(loads.values())
        if keys := _prefix_keys(request):
            even = [name for name, load in loads.items() if load <= least + 4 + least // 4]
            owners = (self._owners.get(key) for key in reversed(keys))
            name = next((each for each in owners if each in even), None) or _rendezvous(keys, even)
            self._remember(keys, name)
            return name
        idlest = [name for name, load in loads.items() if load == least]
        self._turn += 1
        return idlest[self._turn % len(idlest)]

    def _remember(self, keys: list[int], name: str) -> None:
        for key in keys:
            self._owners.pop(key, None)  # so that it counts as the newest
            self._owners[key] = name
        if len(self._owners) > _MAX_REMEMBERED:
            self._owners = dict(itertools.islice(self._owners.items(), _MAX_REMEMBERED // 2, None))


def _prefix_keys(request: PreparedRequest) -> list[int]:
    """Hashes of ever longer beginnings of the request: its adapter alone, then with its prompt."""
    key = zlib.crc32((request.adapter or "").encode())
    keys = [key] if request.adapter else []
    prompt = _prompt_bytes(request.payload)
    for start, end in itertools.pairwise((0, *_CUTS)):
        if end > len(prompt):
            break
        key = zlib.crc32(prompt[start:end], key)
        keys.append(key)
    return keys


def _prompt_bytes(request: Request) -> bytes:
    if request.task != "generate":
        return b""
    if isinstance(prompt := request.prompts[0], str):
        return prompt[: _CUTS[-1]].encode()
    # JSON, because MessagePack starts a list or string with its length.
    return msgspec.json.encode(prompt.messages if isinstance(prompt, Chat) else prompt)


def _rendezvous(keys: list[int], names: list[str]) -> str:
    """A first choice that clients agree on without talking to each other."""
    return max(names, key=lambda name: hashlib.blake2b(f"{keys[0]} {name}".encode()).digest())

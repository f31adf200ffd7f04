"""The folder of blocks: a damaged one is a miss, and a bad disk costs only speed."""

import os
import random
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from triton_vllm_server.engine.lasting.store import BlockStore

SIZE = 1000


def block(number):
    return random.Random(number).randbytes(SIZE)


def read(store, key):
    into = np.ones(SIZE, np.uint8)
    return into.tobytes() if store.read(key, into) else into.any() and "not cleared"


@pytest.mark.parametrize("seed", range(20))
def test_any_damage_is_a_miss(tmp_path, seed):
    store, draw = BlockStore(tmp_path, 1 << 20), random.Random(seed)
    store.write(b"a", block(0)), store.write(b"b", block(1))
    assert read(store, b"a") == block(0)
    data, place = (file := tmp_path / "61.bin").read_bytes(), draw.randrange(SIZE + 4)
    flipped = data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]
    file.write_bytes(
        [flipped, data[:place], data + b"0", (tmp_path / "62.bin").read_bytes()][seed % 4]
    )
    assert not read(store, b"a") and not store.has(b"a")


def test_it_stays_within_its_size_and_keeps_what_is_used(tmp_path):
    store = BlockStore(tmp_path, 64 * SIZE)
    (tmp_path / "notes.txt").write_text("not ours")
    for number in range(200):
        store.write(bytes([number]), block(number))
        os.utime(tmp_path / f"{number:02x}.bin", (number, number))
        assert store.refresh(b"\0")
        assert len(list(tmp_path.glob("*.bin"))) <= 64
    assert read(store, b"\0") and read(store, bytes([150])) and not read(store, bytes([100]))
    assert (tmp_path / "notes.txt").exists()


def test_it_leaves_most_of_a_small_disk_to_others(tmp_path, monkeypatch):
    def usage(_):
        return SimpleNamespace(free=400 * SIZE - SIZE * len(list(tmp_path.iterdir())))

    monkeypatch.setattr(shutil, "disk_usage", usage)
    store = BlockStore(tmp_path, 1 << 30)
    for number in range(200):
        store.write(bytes([number]), block(number))
    assert 80 < len(list(tmp_path.iterdir())) <= 100


def test_a_full_disk_is_no_error_and_leaves_no_part(tmp_path, monkeypatch):
    store, usual = BlockStore(tmp_path, 1 << 20), os.open

    def full(path, *rest):
        os.close(usual(path, *rest))
        return usual("/dev/full", os.O_WRONLY)

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", full)
        store.write(b"a", block(0))
    assert not store.has(b"a")
    store.write(b"a", block(0))
    assert read(store, b"a") == block(0)

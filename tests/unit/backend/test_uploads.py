"""A replica's side of an upload, however its orders are repeated, mixed or broken off."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from triton_vllm_protocol.errors import InvalidArgumentError, PermissionDeniedError
from triton_vllm_protocol.uploads import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    Order,
    Wanted,
    sign,
    verify,
)
from triton_vllm_server.config import uploads
from triton_vllm_server.config.settings import Settings

SECRET = "s" * 16


@pytest.fixture
def settings(tmp_path):
    return Settings(
        folder=tmp_path, engine_args={}, uploads=tmp_path / "uploads", max_lora_bytes=99
    )


@pytest.mark.parametrize("seed", range(20))
def test_gateways_that_send_at_once_leave_the_files_whole(settings, monkeypatch, seed):
    monkeypatch.setattr(uploads, "PIECE_BYTES", 4)
    chance = random.Random(seed)
    files = {
        name: chance.randbytes(chance.randint(1, 30)) for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)
    }
    senders = [
        Order("a", "0f", 1.0, {name: len(data) for name, data in files.items()}) for _ in range(3)
    ]
    while senders:
        order = chance.choice(senders)
        if chance.random() < 0.2:  # as when the disk was full
            order.data = order.data[:-1]
        if (wanted := uploads.carry_out(order, settings)) is None:
            senders = [each for each in senders if each is not order]
        else:
            assert uploads.uploaded(settings.uploads) == {}
            order.place, order.data = wanted, files[wanted.file][4 * wanted.piece :][:4]
    folder = uploads.uploaded(settings.uploads)["a"]
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == files


def test_an_older_order_changes_nothing_and_files_go_with_their_last_name(settings):
    def order(name, version, as_of):
        uploads.carry_out(Order(name, version, as_of), settings)
        return {name: folder.name for name, folder in uploads.uploaded(settings.uploads).items()}

    assert order("a", "02", 5) == order("a", "01", 4) == {"a": "02"}
    order("b", "02", 5)
    assert order("a", None, 6) == order("a", "02", 5) == {"b": "02"}
    assert (settings.uploads / "02").exists()
    assert order("b", None, 6) == {} and not (settings.uploads / "02").exists()


def test_only_an_adapters_files_are_taken_and_only_up_to_the_models_limit(settings):
    for sizes, words in (
        ({"../model.py": 1}, "no file"),
        ({ADAPTER_WEIGHTS: 100}, "max_lora_bytes"),
    ):
        with pytest.raises(InvalidArgumentError, match=words):
            uploads.carry_out(Order("a", "01", 1, sizes, Wanted(min(sizes), 0), b"x"), settings)


@given(st.binary(max_size=9), st.data())
def test_an_order_holds_only_unchanged_and_for_its_own_model_and_secret(content, data):
    upload = sign(order := Order("a", "01", 1.0, data=content), SECRET, "model")
    assert verify(upload, SECRET, "model") == order
    for secret, model in ((SECRET, "other"), ("t" * 16, "model")):
        with pytest.raises(PermissionDeniedError):
            verify(upload, secret, model)
    with pytest.raises(PermissionDeniedError, match="takes no uploads"):
        verify(sign(order, "", "model"), "", "model")
    changed = bytearray(upload.order)
    changed[data.draw(st.integers(0, len(changed) - 1))] ^= 1
    upload.order = bytes(changed)
    with pytest.raises(PermissionDeniedError):
        verify(upload, SECRET, "model")

"""What a fingerprint notices of a large file."""

import json
import random

import pytest

from triton_vllm_server.config import fingerprints

SIZES = [200_000, 64, 70_000, 5_000]


@pytest.mark.parametrize("changed", range(len(SIZES)))
def test_a_change_to_any_one_tensor_shows_and_a_copy_does_not(tmp_path, monkeypatch, changed):
    monkeypatch.setattr(fingerprints, "WHOLE_BYTES", 1000)

    def digest(name, seeds):
        ends = [sum(SIZES[:count]) for count in range(len(SIZES) + 1)]
        header = {
            f"t{place}": {"data_offsets": ends[place : place + 2]} for place in range(len(SIZES))
        }
        head = json.dumps(header | {"__metadata__": {}}).encode()
        data = b"".join(
            random.Random(seed).randbytes(size) for seed, size in zip(seeds, SIZES, strict=True)
        )
        (file := tmp_path / f"{name}.safetensors").write_bytes(
            len(head).to_bytes(8, "little") + head + data
        )
        return fingerprints.sample_digest(file)

    tuned = [int(place == changed) for place in range(len(SIZES))]
    assert digest("base", [0] * 4) == digest("copy", [0] * 4) != digest("tuned", tuned)

import gzip
import json
import tracemalloc
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.unit.gateway.fakes import LEAST, STREAMING, InProcess

BODY = b'{"prompt": "a"}'
PACKERS = {
    "gzip": gzip.compress,
    "X-GZIP": gzip.compress,
    "deflate": zlib.compress,
    "identity": bytes,
}


def post(gateway, content, coding, path="/v1/completions"):
    return gateway.post(path, content=content, headers={"Content-Encoding": coding})


@settings(max_examples=25)
@given(st.binary(max_size=300), st.lists(st.sampled_from(sorted(PACKERS)), max_size=2))
async def test_the_server_gets_the_unpacked_body(filler, codings):
    packed = body = b'{"prompt": "%b"}' % filler.hex().encode()
    for coding in codings:
        packed = PACKERS[coding](packed)
    gateway = InProcess()
    assert (await post(gateway, packed, ", ".join(codings))).status_code == 200
    assert gateway.sdk.calls[-1]["prompt"] == json.loads(body)["prompt"]


@pytest.mark.parametrize("path", STREAMING)
async def test_every_dialect_takes_gzip_and_names_a_coding_that_it_lacks(path):
    body = json.dumps(LEAST.get(path, {}) | STREAMING[path]).encode()
    gateway, members = InProcess(), gzip.compress(body[:5]) + gzip.compress(body[5:])
    assert "two" in (await post(gateway, members, "gzip", path)).text
    reply = await post(gateway, BODY, "br", path)
    assert (reply.status_code, "'br'" in reply.text) == (415, True)
    assert reply.headers["accept-encoding"] == "gzip, deflate"


@pytest.mark.parametrize(
    "content",
    [BODY, gzip.compress(BODY)[:-1], gzip.compress(BODY) + b"more", gzip.compress(b"") * 1000],
    ids=["plain", "cut", "trailing", "endless members"],
)
async def test_a_broken_coding_is_a_400_that_names_it(content):
    reply = await post(InProcess(), content, "gzip")
    assert (reply.status_code, "gzip" in reply.text) == (400, True)


@pytest.mark.parametrize("coding", ["gzip", "deflate"])
async def test_the_limit_holds_for_the_unpacked_body_and_for_memory(coding):
    gateway, pack = InProcess("--max-body-bytes", 100_000), PACKERS[coding]
    assert (await post(gateway, pack(BODY.ljust(100_000)), coding)).status_code == 200
    assert (await post(gateway, pack(BODY.ljust(100_001)), coding)).status_code == 413

    huge = pack(bytes(10_000_000))
    tracemalloc.start()
    try:
        assert (await post(gateway, huge, coding)).status_code == 413
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()

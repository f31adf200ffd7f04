"""Who used what: `/usage`, `/metrics` and the request log."""

import csv
import time

from tests.unit.gateway.fakes import STREAMING, FakeClient, forever, model, until
from triton_vllm_protocol.errors import InvalidArgumentError

BODY = {"prompt": "a"}


async def rows(gateway, shown=None, **query):
    data = (await gateway.get("/usage", headers=shown, params=query)).json()["data"]
    assert {row.pop("day") for row in data} <= {time.strftime("%Y-%m-%d", time.gmtime())}
    return [tuple(row.values()) for row in data]


async def test_a_key_sees_its_own_rows_and_an_admin_all_over_every_gateway(start, new_key):
    ann, bob, admin = new_key("ann"), new_key("bob"), new_key("root", "--admin")
    sdk = FakeClient(model("base", adapters=("tuned",)))
    one, other = await start(sdk=sdk), await start("--alias", "nick=base", sdk=sdk)
    await one.post("/generate", json=BODY, headers=ann)
    await one.stop()
    await other.post("/generate", json=BODY | {"model": "nick"}, headers=ann)
    await other.post("/generate", json=BODY | {"model": "tuned"}, headers=bob)

    anns, bobs = [("ann", "base", 2, 2, 4)], [("bob", "base:tuned", 1, 1, 2)]
    assert await rows(other, ann) == await rows(other, admin, model="base") == anns
    assert await rows(other, admin) == anns + bobs
    assert await rows(other, ann, key="bob") == await rows(other, admin, end="2020-01-01") == []


async def test_every_stream_counts_even_when_abandoned_but_a_refusal_does_not(start):
    gateway = await start()
    gateway.sdk.script = ["one", forever]
    for path, body in STREAMING.items():
        task, caller = gateway.call(path, **body)
        await until(lambda: gateway.sdk.open_calls and gateway.sent)
        caller.put_nowait({"type": "http.disconnect"})
        await task
        gateway.sent.clear()
    gateway.sdk.script = [InvalidArgumentError("refused")]
    assert (await gateway.ask("/generate", **BODY)).status_code == 400
    assert await rows(gateway) == [("anonymous", "vllm_model", *[len(STREAMING)] * 3)]


async def test_csv_keeps_a_name_from_being_a_formula_and_a_bad_query_is_named(start):
    gateway = await start(sdk=FakeClient(model("=1,2")))
    await gateway.ask("/generate", **BODY)
    text = (await gateway.get("/usage?format=csv")).text
    assert text == (await gateway.get("/usage", headers={"accept": "text/csv"})).text
    header, row = csv.reader(text.splitlines())
    assert header == ["day", "key", "model", "requests", "prompt_tokens", "completion_tokens"]
    assert row[1:] == ["anonymous", "'=1,2", "1", "1", "2"]

    for name, value in {"start": "today", "format": "xml", "key": "\0", "modle": "a"}.items():
        reply = await gateway.get("/usage", params={name: value})
        assert (reply.status_code, name in reply.text) == (400, True)


async def test_the_metrics_count_by_route_and_the_log_names_the_key(start, new_key, caplog):
    caplog.set_level("INFO", "triton_vllm_gateway")
    ann, gateway = new_key("ann"), await start("--access-log")
    await gateway.post("/generate", json=BODY, headers=ann)
    await gateway.get("/v1/files/made-up%0Aline", headers=ann)
    metrics = (await gateway.get("/metrics", headers=ann)).text

    assert 'requests_total{method="POST",route="/generate",status="200"} 1.0' in metrics
    assert 'requests_total{method="GET",route="/v1/files/{id}",status="404"} 1.0' in metrics
    assert 'tokens_total{kind="completion",model="vllm_model"} 2.0' in metrics
    assert "key=ann model='vllm_model' tokens=1+2" in caplog.text
    assert "made-up\\nline" in caplog.text and ann["authorization"][7:] not in caplog.text

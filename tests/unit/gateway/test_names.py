"""Which model and adapter a name reaches, and what the health routes make of the models."""

import asyncio

import pytest

from tests.unit.gateway.fakes import FakeClient, InProcess, model, until
from triton_vllm_client import FailedPreconditionError, Reason, UnavailableError


@pytest.fixture
def sdk():
    return FakeClient(
        model("vllm_model", source="org/small", adapters=("gamma",)),
        model("other", source="org/large", adapters=("gamma", "delta"), broken_adapters=("bad",)),
        model("embedder", task="embed"),
    )


async def reached(gateway, name, path="/v1/completions"):
    reply = await gateway.ask(path, model=name)
    assert reply.status_code == 200, reply.text
    return gateway.sdk.calls[-1]["model"], gateway.sdk.calls[-1]["lora"]


async def test_an_adapter_of_two_models_needs_its_full_name(sdk):
    gateway = InProcess("--alias", "best=other:gamma", sdk=sdk)
    adapters = {"vllm_model:gamma", "other:gamma", "delta"}
    assert await gateway.listed() == {*sdk.statuses, *adapters, "best"}
    for name, lora in (("other:gamma", "gamma"), ("best", "gamma"), ("other:delta", "delta")):
        assert await reached(gateway, name) == ("other", lora)
    assert await reached(gateway, "bad") == ("other", "bad")  # the server says what is wrong
    reply = await gateway.ask("/v1/completions", model="gamma")
    assert reply.status_code == 404
    assert "use other:gamma or vllm_model:gamma" in reply.text


async def test_no_name_gets_a_model_that_fits_and_an_unknown_one_the_fallback(sdk):
    gateway = InProcess("--fallback-model", "delta", sdk=sdk)
    assert await reached(gateway, None) == ("vllm_model", None)
    assert await reached(gateway, None, "/v1/embeddings") == ("embedder", None)
    assert await reached(gateway, "davinci") == ("other", "delta")
    assert await reached(InProcess("--model", "other", sdk=sdk), None) == ("other", None)


async def test_adapters_come_and_go_live(sdk):
    gateway = InProcess(sdk=sdk)
    assert "new" not in await gateway.listed()
    sdk.statuses["other"] = model("other", adapters=("new",))
    assert await reached(gateway, "new") == ("other", "new")
    assert "delta" not in await gateway.listed()
    assert (await gateway.ask("/v1/completions", model="delta")).status_code == 404


async def test_health_fails_with_any_model_and_its_names_stay(sdk):
    gateway = InProcess(sdk=sdk)
    for status, expected in [
        (model("other"), (200, "serving")),
        (model("other", state="recovering"), (503, "recovering")),
        (UnavailableError("gone"), (503, "unreachable")),
    ]:
        sdk.statuses["other"] = status
        reply = await gateway.get("/health")
        assert (reply.status_code, reply.json()["status"]) == expected
    assert await reached(gateway, "other") == ("other", None)
    assert (await gateway.ask("/v1/completions", model="new")).status_code == 503


async def test_the_root_that_is_shown_names_its_model_where_only_one_has_it(sdk):
    gateway = InProcess("--alias", "big=org/large", sdk=sdk)
    assert await reached(gateway, "org/small") == ("vllm_model", None)
    assert await reached(gateway, "big") == ("other", None)
    assert (await gateway.get("/v1/models/org/large")).json()["parent"] == "other"
    assert (await gateway.ask("/model_details", model="org/large")).json()["context_length"] == 64
    assert not {"org/small", "org/large", ""} & await gateway.listed()

    sdk.statuses["twin"] = model("twin", source="org/small")
    sdk.statuses["folder"] = model("folder", source="delta")
    await gateway.listed()
    reply = await gateway.ask("/v1/completions", model="org/small")
    assert (reply.status_code, "use twin or vllm_model" in reply.text) == (404, True)
    assert await reached(gateway, "delta") == ("other", "delta")


async def test_another_backends_models_are_not_offered_or_asked_again():
    sdk = FakeClient(model("ours"), model("classifier", task="other"))
    sdk.statuses["adder"] = FailedPreconditionError("no", Reason.NOT_A_LANGUAGE_MODEL)
    gateway = InProcess(sdk=sdk)
    assert await gateway.listed() == {"ours"}
    assert (await gateway.get("/stats")).json()["models"].keys() == {"ours"}
    assert (await gateway.get("/health")).status_code == 200
    assert await reached(gateway, None, "/v1/embeddings") == ("ours", None)
    assert (sdk.asked.count("adder"), sdk.asked.count("classifier")) == (1, 1)

    assert await reached(gateway, "classifier") == ("classifier", None)
    assert (await gateway.ask("/v1/completions", model="adder")).status_code == 404
    sdk.statuses["adder"] = model("adder")  # reloaded as one of ours
    assert await reached(gateway, "adder") == ("adder", None)


async def test_other_backends_alone_are_not_healthy():
    gateway = InProcess(sdk=FakeClient(model("classifier", task="other")))
    assert (await gateway.get("/health")).status_code == 503


async def test_a_request_without_a_name_waits_for_the_whole_of_the_first_survey():
    sdk, is_answered = FakeClient(model("quick"), model("vllm_model")), asyncio.Event()

    async def status(name):
        sdk.asked.append(name)
        if name == "vllm_model":
            await is_answered.wait()
        return sdk.statuses[name]

    sdk.status, gateway = status, InProcess(sdk=sdk)
    first, _ = gateway.call("/generate", prompt="a")
    await until(lambda: len(sdk.asked) == 2)
    second, _ = gateway.call("/generate", prompt="b")
    await asyncio.sleep(0.02)
    is_answered.set()
    await asyncio.gather(first, second)
    assert [call["model"] for call in sdk.calls] == ["vllm_model"] * 2


async def test_a_flag_that_names_a_missing_model_is_told_of(start, caplog):
    gateway = await start("--alias", "prod=missing", "--fallback-model", "vllm_modl")
    await until(lambda: "--alias prod names 'missing'" in caplog.text)
    assert "--fallback-model names 'vllm_modl'" in caplog.text
    reply = await gateway.ask("/v1/completions", model="prod", prompt="a")
    assert (reply.status_code, "alias of 'missing'" in reply.text) == (404, True)

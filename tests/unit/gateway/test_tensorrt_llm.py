import pytest

from tests.unit.gateway.fakes import FakeClient, InProcess, model


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"prompt": None}, "prompt"),
        ({"prompt": [{"role": "user", "content": "a"}]}, "prompt"),
        ({"temprature": 1}, "did you mean 'temperature'"),
        ({"no_repeat_ngram_size": 2}, "no_repeat_ngram_size"),
        ({"min_length": -1}, "min_length"),
        ({"max_tokens": 1, "max_new_tokens": 2}, "twice"),
        ({"n": 3}, "use_beam_search"),
        ({"logprobs": 1}, "logprobs"),
        ({"timeout": 1}, "timeout"),
        ({"model": "alpha", "lora_name": "beta"}, "lora_name"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_a_bad_request_is_a_400_that_names_the_fault(fields, named, streaming):
    gateway = InProcess(sdk=FakeClient(model("vllm_model", adapters=("alpha",))))
    reply = await gateway.ask("/generate", **{"prompt": "a"} | fields, streaming=streaming)
    assert reply.status_code == 400
    assert named in reply.json()["error"]["message"]

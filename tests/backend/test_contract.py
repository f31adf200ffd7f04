"""NVIDIA's tensor contract over gRPC, on real Triton and real vLLM."""

import asyncio
import json
import queue
import re

import numpy as np
import pytest
import tritonclient.grpc as triton

from tests.support.weights import TINY_EOS

P = "one, two, three, four,"
GREEDY = {"temperature": 0, "max_tokens": 8}
EXTRAS = {
    f"return_{name}": True
    for name in ("finish_reason", "cumulative_logprob", "logprobs", "num_input_tokens")
} | {"return_num_output_tokens": True}


@pytest.mark.parametrize("stream", [False, True])
def test_a_plain_tritonclient_program_works(stack, reference, stream):
    def tensor(name, datatype, value):
        array = np.array([value], dtype=object if datatype == "BYTES" else bool)
        return triton.InferInput(name, [1], datatype).set_data_from_numpy(array)

    sampling = {"temperature": "0", "top_p": "0.95", "max_tokens": "8"}
    results, text = queue.SimpleQueue(), b""
    with triton.InferenceServerClient(stack.grpc) as server:
        server.start_stream(lambda result, error: results.put(result or error))
        server.async_stream_infer(
            "vllm_model",
            [
                tensor("text_input", "BYTES", P.encode()),
                tensor("stream", "BOOL", stream),
                tensor("sampling_parameters", "BYTES", json.dumps(sampling).encode()),
                tensor("exclude_input_in_output", "BOOL", False),
            ],
            outputs=[triton.InferRequestedOutput("text_output")],
            parameters=sampling,
            request_id="7",
        )
        server.stop_stream()
    while not results.empty():
        text += results.get().as_numpy("text_output")[0]
    assert text.decode() == P + reference.text(P, 8)
    assert text.startswith(b"one, two, three, four, five, six, seven")


async def test_streamed_pieces_join_to_the_whole_answer(client, reference):
    whole = await client.ask(text_input=P, sampling_parameters=GREEDY)
    streamed = await client.ask(text_input=P, sampling_parameters=GREEDY, stream=True)
    expected = reference.text(P, 8)
    assert [response["text_output"] for response in whole.responses] == [[P + expected]]
    assert streamed.text == expected
    assert len(streamed.responses) > 1
    assert all(set(response) == {"text_output"} for response in streamed.responses)


async def test_characters_that_span_tokens_arrive_whole(client, reference):
    sampling = {"temperature": 0, "max_tokens": 100}
    call = await client.ask(model="tiny", text_input=P, sampling_parameters=sampling, stream=True)
    assert call.text == reference.text(P, 100, model="tiny")
    assert not call.text.isascii()
    assert all(text for (text,) in call.column("text_output")[:-1])


@pytest.mark.parametrize("stream", [False, True])
async def test_a_first_token_that_ends_the_request_gives_an_empty_result(client, stream):
    call = await client.ask(
        model="tiny",
        text_input=P,
        sampling_parameters={"temperature": 0, "logit_bias": {str(TINY_EOS): 100}},
        stream=stream,
        exclude_input_in_output=True,
        return_finish_reason=True,
    )
    assert call.responses == [{"text_output": [""], "finish_reason": ["stop"]}]
    assert call.finals == 1


async def test_choices_keep_their_index(client):
    sampling = {"n": 3, "seed": 5, "stop": [","], "temperature": 1.0, "max_tokens": 12}
    asked = {"text_input": "My day:", "sampling_parameters": sampling, **EXTRAS}
    whole = await client.ask(**asked, exclude_input_in_output=True)
    streamed = await client.ask(**asked, stream=True)
    assert streamed.texts == whole.texts
    assert len(set(whole.texts)) == 3
    for index, reasons in enumerate(zip(*streamed.column("finish_reason"), strict=True)):
        ending = whole.responses[0]["finish_reason"][index]
        first = reasons.index(ending)
        assert set(reasons[:first]) <= {"None"} and set(reasons[first:]) == {ending}
        assert not any(texts[index] for texts in streamed.column("text_output")[first + 1 :])
    counts = np.sum(streamed.column("num_output_tokens"), axis=0)
    assert counts.tolist() == whole.responses[0]["num_output_tokens"]


@pytest.mark.parametrize("stream", [False, True])
async def test_the_extra_outputs_agree_with_transformers(client, reference, stream):
    expected = reference.greedy(P, 8)
    sampling = GREEDY | {"logprobs": 2}
    call = await client.ask(
        text_input=P, sampling_parameters=sampling, stream=stream, return_token_ids=True, **EXTRAS
    )
    ids = [each for (text,) in call.column("token_ids") for each in json.loads(text)]
    places = [each for (text,) in call.column("logprobs") for each in json.loads(text)]
    chosen = [place[str(token)] for place, token in zip(places, ids, strict=True)]
    assert ids == expected.token_ids
    assert [each["logprob"] for each in chosen] == pytest.approx(expected.logprobs, abs=0.01)
    assert (chosen[0]["rank"], chosen[0]["decoded_token"]) == (1, " five")
    last = call.responses[-1]
    assert last["cumulative_logprob"] == pytest.approx([sum(expected.logprobs)], abs=0.01)
    assert last["finish_reason"] == ["length"]
    assert last["num_input_tokens"] == [len(expected.prompt_token_ids)]
    assert sum(count for (count,) in call.column("num_output_tokens")) == 8


async def test_defaults_are_vllms_and_only_requested_outputs_come(client):
    call = await client.ask(
        model="tiny", text_input=P, outputs=["logprobs", "num_output_tokens"], **EXTRAS
    )
    assert call.responses == [{"logprobs": ["null"], "num_output_tokens": [16]}]


async def test_a_stop_string_sends_no_empty_responses(client):
    sampling = {"temperature": 0, "max_tokens": 30, "stop": "eight, nine"}
    call = await client.ask(text_input=P, sampling_parameters=sampling, stream=True, **EXTRAS)
    assert call.text == " five, six, seven, "
    assert all(text for (text,) in call.column("text_output")[:-1])


async def test_request_parameters_serve_unless_there_is_a_tensor(client, reference):
    parameters = {"temperature": 0.0, "max_tokens": "4", "ignore_eos": "false"}
    alone = await client.ask(text_input=P, parameters=parameters)
    both = await client.ask(text_input=P, parameters=parameters, sampling_parameters=GREEDY)
    assert (alone.text, both.text) == (P + reference.text(P, 4), P + reference.text(P, 8))


@pytest.mark.parametrize("as_string", [False, True])
async def test_structured_output(client, as_string):
    colour = {"enum": ["red", "green"]}
    schema = {"type": "object", "properties": {"colour": colour}, "required": ["colour"]}
    structure = {"json": schema | {"additionalProperties": False}}
    sampling = {"structured_outputs": json.dumps(structure) if as_string else structure}
    call = await client.ask(
        text_input="Grass, in JSON:",
        sampling_parameters=sampling | {"temperature": 0, "max_tokens": 40},
        exclude_input_in_output=True,
    )
    assert json.loads(call.text) in ({"colour": "red"}, {"colour": "green"})


async def test_token_ids_and_messages_are_prompts(client, reference):
    ids = reference.token_ids(P)
    call = await client.ask(input_token_ids=ids, sampling_parameters=GREEDY)
    assert call.text == P + reference.text(P, 8)
    # This tokenizer adds a BOS, and its template writes one.
    messages = [{"role": "user", "content": "Hello"}]
    expected = reference.greedy(messages, 8, model="tiny")
    call = await client.ask(model="tiny", messages=messages, sampling_parameters=GREEDY, **EXTRAS)
    assert call.text == expected.text
    assert call.column("num_input_tokens") == [[len(expected.prompt_token_ids)]]
    assert expected.prompt_token_ids.count(0) == 1


async def test_beam_search_finds_a_likelier_answer_than_greedy(client, reference):
    sampling = {"use_beam_search": True, "n": 4, "max_tokens": 6, "logprobs": 0}
    call = await client.ask(
        model="tiny", text_input=P, sampling_parameters=sampling, return_token_ids=True, **EXTRAS
    )
    prompt = reference.token_ids(P, model="tiny")
    scores = [
        sum(reference.prompt_logprobs(prompt + json.loads(ids), model="tiny")[len(prompt) :])
        for ids in call.responses[0]["token_ids"]
    ]
    assert call.responses[0]["cumulative_logprob"] == pytest.approx(scores, abs=0.01)
    assert scores == sorted(scores, reverse=True) and len(set(call.texts)) == 4
    assert scores[0] >= sum(reference.greedy(P, 6, model="tiny").logprobs) - 0.01


BAD_REQUESTS = [
    ({"text_input": "word " * 3000}, "INVALID_ARGUMENT: .*2048"),
    ({"text_input": b"\xff"}, "INVALID_ARGUMENT: text_input is not UTF-8"),
    ({}, "INVALID_ARGUMENT: give exactly one of"),
    ({"input_token_ids": [5, 512]}, "INVALID_ARGUMENT: .*from 0 to 511"),
    ({"input_token_ids": [-1]}, "INVALID_ARGUMENT: .*from 0 to 511"),
    ({"messages": [{"content": "Hi"}]}, r"INVALID_ARGUMENT: messages\[0\]"),
    ({"text_input": P, "timeout_seconds": float("nan")}, "INVALID_ARGUMENT: the timeout"),
    ({"text_input": P, "sampling_parameters": "{"}, "INVALID_ARGUMENT: .* not valid JSON"),
    *(
        ({"text_input": P, "sampling_parameters": sampling}, error)
        for sampling, error in [
            ({"max_tokens": 5.5}, "INVALID_ARGUMENT: max_tokens must be an integer"),
            ({"max_token": 5}, "INVALID_ARGUMENT: .*did you mean 'max_tokens'"),
            ({"stop_words": ["a"]}, "INVALID_ARGUMENT: .*'stop_words'"),
            ({"top_p": 7}, "INVALID_ARGUMENT: top_p must be a number above 0 and at most 1"),
            ({"n": 129}, "INVALID_ARGUMENT: .*max_n is 128"),
            ({"logprobs": 21}, "INVALID_ARGUMENT: .*logprobs"),
            ({"logit_bias": {"512": 1}}, "INVALID_ARGUMENT: .*logit_bias"),
            ({"structured_outputs": {"regex": "("}}, "INVALID_ARGUMENT: .+"),
            ({"use_beam_search": True, "stop": "a"}, "INVALID_ARGUMENT: stop cannot be used"),
            ({"lora_name": "omega"}, "NOT_FOUND: .*'omega'.*'delta', 'gamma'"),
        ]
    ),
]


async def test_bad_requests_fail_alone_between_good_ones(client, reference, subtests):
    def good():
        return client.send(model="tiny", text_input=P, sampling_parameters=GREEDY, stream=True)

    goods, bads = [good()], []
    for fields, _ in BAD_REQUESTS:
        bads.append(client.send(model="tiny", **{"stream": False} | fields))
        goods.append(good())
    await asyncio.gather(*(call.closed() for call in goods + bads))
    assert {call.text for call in goods} == {reference.text(P, 8, model="tiny")}
    for call, (_, error) in zip(bads, BAD_REQUESTS, strict=True):
        with subtests.test(error):
            assert re.match(error, call.error or "", re.DOTALL), call.error
            assert (call.responses, len(call.errors), call.finals) == ([], 1, 1)


async def test_an_abort_ends_its_own_request_only(client, stack):
    endless = {"max_tokens": 2000, "ignore_eos": True}
    token = "a secret of this request"
    asked = {"text_input": P, "stream": True}
    aborted = await client.send(**asked, sampling_parameters=endless, abort_token=token).started()
    other = client.send(**asked, sampling_parameters=GREEDY, abort_token=token + "!")
    await client.ask(control={"op": "abort", "tokens": [token]})
    assert (await aborted.closed()).error == "CANCELLED: the request was aborted"
    assert (await other.result()).text.startswith(" five, six")
    await asyncio.to_thread(stack.assert_idle, "vllm_model")


async def test_a_deadline_ends_the_request(client, stack):
    endless = {"max_tokens": 2000, "ignore_eos": True}
    call = await client.ask(text_input=P, sampling_parameters=endless, timeout_seconds=0.5)
    assert call.error == "DEADLINE_EXCEEDED: the request did not finish in 0.5 s"
    await asyncio.to_thread(stack.assert_idle, "vllm_model")


async def test_the_cumulative_logprob_needs_no_logprobs(client):
    wanted = {"text_input": "one, two,", "return_cumulative_logprob": True, "return_logprobs": True}
    alone, beside = [
        await client.ask(model="tiny", sampling_parameters={"temperature": 0} | more, **wanted)
        for more in ({}, {"logprobs": 1})
    ]
    [[total]] = beside.column("cumulative_logprob")
    assert alone.column("cumulative_logprob") == [[pytest.approx(total, abs=1e-3)]] and total < 0
    assert alone.column("logprobs") == [["null"]]

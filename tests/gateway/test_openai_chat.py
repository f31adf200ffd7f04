import json

import openai
import pytest

from tests.gateway.samples import (
    CITY,
    CLOCK,
    DIALOGUE,
    QUESTION,
    WEATHER,
    about_picture,
    data_url,
    png,
)


@pytest.fixture
def chat(client):
    def create(messages=QUESTION, model="vllm_model", **fields):
        reply = client.chat.completions.create(
            model=model, messages=messages, temperature=0, **fields
        )
        return list(reply) if fields.get("stream") else reply

    return create


def calls_in(reply):
    """Each call's name and arguments, from a whole reply or from chunks."""
    if not isinstance(reply, list):
        calls = reply.choices[0].message.tool_calls
        return [(call.function.name, json.loads(call.function.arguments)) for call in calls or ()]
    names, arguments = {}, {}
    for call in (call for chunk in reply for call in chunk.choices[0].delta.tool_calls or ()):
        names.setdefault(call.index, call.function.name)
        arguments[call.index] = arguments.get(call.index, "") + (call.function.arguments or "")
    return [(names[index], json.loads(arguments[index])) for index in names]


def test_the_models_template_is_used_whole_and_streamed(chat, reference):
    expected = reference.greedy(DIALOGUE, 10)
    whole = chat(DIALOGUE, max_tokens=10, logprobs=True, top_logprobs=2)
    chunks = chat(DIALOGUE, max_tokens=10, stream=True)

    assert whole.choices[0].message.content == expected.text
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text
    assert whole.usage.prompt_tokens == len(expected.prompt_token_ids)
    scores = [token.logprob for token in whole.choices[0].logprobs.content]
    assert scores == pytest.approx(expected.logprobs, abs=0.01)


def test_there_is_no_hidden_cap(chat):
    long_question = [{"role": "user", "content": "x" * 1900}]
    assert chat(long_question, "tiny").usage.total_tokens == 2048
    capped = chat(max_tokens=5)
    assert (capped.usage.completion_tokens, capped.choices[0].finish_reason) == (5, "length")


def test_a_template_that_writes_bos_gets_no_second_one(chat, reference):
    reply = chat(model="tiny", max_tokens=1, extra_body={"return_token_ids": True})
    assert reply.prompt_token_ids == reference.token_ids(QUESTION, model="tiny")
    assert reply.prompt_token_ids.count(0) == 1


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/responses", {"input": QUESTION, "max_output_tokens": 1}),
        ("/v1/messages", {"messages": QUESTION, "max_tokens": 1}),
    ],
)
def test_the_other_chat_routes_get_one_bos_too(gateway, reference, path, body):
    usage = gateway.post(path, model="tiny", **body).json()["usage"]
    tokens = usage["input_tokens"] + (usage.get("cache_read_input_tokens") or 0)
    assert tokens == len(reference.token_ids(QUESTION, model="tiny"))


def test_every_chunk_names_the_adapter(chat, reference):
    chunks = chat(model="gamma", max_tokens=32, stream=True)
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert {chunk.model for chunk in chunks} == {"gamma"}
    assert text == reference.text(QUESTION, 32, model="tiny", lora="gamma")


def test_a_json_schema_is_obeyed(chat):
    schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    reply = chat(response_format=schema, max_tokens=40)
    assert json.loads(reply.choices[0].message.content) == {"city": "Paris"}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("forced", ["required", "named"])
@pytest.mark.parametrize(("tool", "arguments"), [(WEATHER, {"city": "Paris"}), (CLOCK, {})])
def test_a_forced_tool_is_really_called(chat, tool, arguments, forced, stream):
    name = tool["function"]["name"]
    choice = {"type": "function", "function": {"name": name}} if forced == "named" else forced
    reply = chat(
        tools=[tool], tool_choice=choice, parallel_tool_calls=False, max_tokens=60, stream=stream
    )
    assert calls_in(reply) == [(name, arguments)]


@pytest.mark.parametrize("stream", [False, True])
def test_without_a_parser_a_model_may_answer_and_call_nothing(chat, stream):
    assert calls_in(chat(model="tiny", tools=[WEATHER], max_tokens=8, stream=stream)) == []


@pytest.mark.parametrize("colour", ["red", "blue"])
def test_the_model_sees_an_inline_picture(chat, colour):
    reply = chat(about_picture(data_url(png(colour))), "vision", max_tokens=3)
    assert colour in reply.choices[0].message.content.lower()


def test_remote_and_local_pictures_are_never_read(gateway, picture_host, tmp_path):
    (tmp_path / "red.png").write_bytes(png("red"))
    for url in (f"{picture_host.url}/red.png", (tmp_path / "red.png").as_uri()):
        anthropic = {"type": "image", "source": {"type": "url", "url": url}}
        responses = {"type": "input_image", "image_url": url, "detail": "auto"}
        for path, field, part in (
            ("/v1/chat/completions", "messages", about_picture(url)[0]["content"][0]),
            ("/v1/chat/completions", "messages", {"image_url": url}),
            ("/v1/chat/completions", "messages", {"type": "video_url", "video_url": {"url": url}}),
            ("/tokenize", "messages", about_picture(url)[0]["content"][0]),
            ("/v1/messages", "messages", anthropic),
            ("/v1/responses", "input", responses),
        ):
            body = {field: [{"role": "user", "content": [part]}]}
            body["max_output_tokens" if field == "input" else "max_tokens"] = 1
            reply = gateway.post(path, model="vision", **body)
            why = "allowed_media_domains" if "type" in part else "each part of"
            assert (reply.status_code, why in reply.text) == (400, True)
    assert picture_host.asked == []


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        pytest.param("data:image/png;base64,@@@", "base64", id="not base64"),
        pytest.param(data_url(b"text"), "not a whole", id="not a picture"),
        pytest.param(data_url(png("red")[:-40]), "not a whole", id="cut short"),
        pytest.param(data_url(png(0, 8000, "1")), "max_image_pixels", id="too many pixels"),
    ],
)
def test_a_bad_picture_is_refused(chat, url, complaint):
    with pytest.raises(openai.BadRequestError, match=complaint):
        chat(about_picture(url), "vision", max_tokens=1)


def test_a_picture_for_a_text_model_is_refused(chat):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(about_picture(data_url(png("red"))), "tiny", max_tokens=1)
    assert "takes text only" in str(refusal.value)
    assert " /" not in refusal.value.body["message"]

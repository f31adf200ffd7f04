"""Keys, usage, batches and stored responses on real engines."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import openai
import pytest

from tests.gateway.batches import answered, answers, submit
from tests.gateway.process import Gateway
from tests.gateway.programs import install, run
from tests.gateway.samples import COUNTED, COUNTING, QUESTION
from tests.support.keys import add_key, bearer
from tests.support.runtime import SCRIPTS
from tests.support.waiting import wait_until

TEXT = {"model": "tiny", "prompt": COUNTING}
CHAT = {"model": "tiny", "messages": QUESTION}
DIALECTS = [
    ("/v1/completions", TEXT, "max_tokens"),
    ("/v1/chat/completions", CHAT, "max_tokens"),
    ("/v1/messages", CHAT, "max_tokens"),
    ("/v1/responses", {"model": "tiny", "input": QUESTION}, "max_output_tokens"),
    ("/generate", TEXT, "max_tokens"),
]


@pytest.fixture(scope="module")
def team(stack, tmp_path_factory):
    """A gateway that needs keys. `as_new_key(name)` makes one, and has `http` show it."""
    database = tmp_path_factory.mktemp("team") / "gateway.db"

    def as_new_key(name):
        gateway.http.headers.update(bearer(key := add_key(database, name)))
        return gateway.openai(key)

    add_key(database, "first")
    with Gateway(stack.grpc, "--database", database) as gateway:
        gateway.as_new_key = as_new_key
        yield gateway


@contextmanager
def growth(stack, *metrics):
    """Yields a function that tells how far the engine's counters of `tiny` have grown."""

    def read():
        return [stack.metric(name, model="tiny") for name in metrics]

    stack.assert_idle("tiny")
    before = read()
    yield lambda: [now - then for now, then in zip(read(), before, strict=True)]


def test_usage_equals_the_engines_counts_after_a_mixed_load(stack, team):
    client = team.as_new_key("mixed")

    def whole(path, body):
        assert team.post(path, **body).status_code == 200

    def abandon(path, body):
        with team.stream(path, **body) as pieces:
            for _ in zip(range(8), pieces, strict=False):
                pass

    work = [
        partial(whole, "/worker_generate", TEXT | {"max_new_tokens": 9}),
        partial(whole, "/worker_generate_stream", TEXT | {"max_new_tokens": 9}),
        partial(whole, "/v1/completions", TEXT | {"model": "gamma", "prompt": ["a", "b c"]}),
        lambda: answers(client, submit(client, "/v1/completions", [TEXT])),
    ]
    for path, body, length in DIALECTS:
        work.append(partial(whole, path, body | {length: 7}))
        work.append(partial(whole, path, body | {length: 11, "stream": True}))
        endless = {length: 1500, "ignore_eos": True, "stream": True}
        work.append(partial(abandon, path, body | endless))

    with growth(stack, "vllm:prompt_tokens_total", "vllm:generation_tokens_total") as grown:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda each: each(), work * 3))
        assert team.post("/v1/completions", **TEXT, max_tokens=-1).status_code == 400
        stack.assert_idle("tiny")

        def compared():
            rows = team.http.get("/usage").json()["data"]
            assert [row["model"] for row in rows] == ["tiny", "tiny:gamma"]
            counts = ("requests", "prompt_tokens", "completion_tokens")
            return [sum(row[name] for row in rows) for name in counts], [len(work) * 3, *grown()]

        try:
            wait_until(lambda: len({tuple(each) for each in compared()}) == 1, "equal counts", 20)
        finally:
            print("usage and the engine's counts:", *compared())


def test_several_choices_and_embeddings_count_as_their_replies_say(team):
    client = team.as_new_key("shapes")
    choices = client.completions.create(model="tiny", prompt=COUNTING, n=3).usage
    vectors = client.embeddings.create(model="embedder", input=["a cat", "two dogs"]).usage
    rows = team.http.get("/usage").json()["data"]
    assert [(row["prompt_tokens"], row["completion_tokens"]) for row in rows] == [
        (vectors.prompt_tokens, 0),
        (choices.prompt_tokens, choices.completion_tokens),
    ]


def test_a_key_does_not_meet_anothers_cached_prefix(stack, team):
    def hits():
        before = stack.status("tiny")
        team.json("/v1/completions", model="tiny", prompt=[7, 8, 9] * 100, max_tokens=2)
        wait_until(lambda: stack.status("tiny").generated_tokens > before.generated_tokens)
        return stack.status("tiny").prefix_cache_hits - before.prefix_cache_hits

    team.as_new_key("early")
    assert hits() == 0 < hits()
    team.as_new_key("late")
    assert hits() == 0


def test_batches_give_the_models_own_answers(team, reference):
    client, greedy = team.as_new_key("batches"), {"temperature": 0, "max_tokens": 5}
    chat = greedy | {"messages": QUESTION}
    made = [
        submit(client, "/v1/completions", [greedy | {"prompt": COUNTING}]),
        submit(client, "/v1/chat/completions", [chat, chat | {"model": "alpha"}]),
    ]
    [completion], chats = (answers(client, batch) for batch in made)
    assert completion["choices"][0]["text"] == COUNTED
    assert [each["choices"][0]["message"]["content"] for each in chats] == [
        reference.text(QUESTION, 5, lora=lora) for lora in (None, "alpha")
    ]
    assert [each.id for each in client.batches.list(limit=1)] == [made[1].id, made[0].id]


def test_a_batch_may_be_for_any_route_that_takes_json(team):
    client, paths = team.as_new_key("routes"), team.http.get("/openapi.json").json()["paths"]
    made = [
        submit(client, path, [body["content"]["application/json"]["example"]])
        for path, methods in paths.items()
        if (body := methods.get("post", {}).get("requestBody"))
        and path not in ("/v1/batches", "/worker_generate_stream")
    ]
    assert len(made) > 10 and all(answers(client, batch) for batch in made)


@pytest.mark.parametrize("streams", [False, True])
def test_a_second_turn_sees_the_first(team, reference, streams):
    client = team.as_new_key(f"turns-{streams}")

    def respond(**fields):
        fields |= {"model": "vllm_model", "temperature": 0, "max_output_tokens": 10}
        if streams:
            return list(client.responses.create(stream=True, **fields))[-1].response
        return client.responses.create(**fields)

    first = respond(input=QUESTION[0]["content"])
    second = respond(input="And of Italy?", previous_response_id=first.id)
    said = {"role": "assistant", "content": first.output_text}
    whole = [*QUESTION, said, {"role": "user", "content": "And of Italy?"}]
    assert second.output_text == reference.text(whole, 10)
    assert client.responses.retrieve(second.id).to_dict() == second.to_dict()
    items = client.responses.input_items.list(second.id, order="asc", limit=2)
    assert [{"role": each.role, "content": each.content[0].text} for each in items] == whole
    client.responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(first.id)


def test_a_batch_goes_on_after_its_gateway_is_killed(stack, database, reference):
    key, line = add_key(database, "ann"), (stack.grpc, "--database", database)
    prompts = [f"Story {number % 3}:" for number in range(1500)]
    bodies = [{"model": "tiny", "prompt": each, "temperature": 0} for each in prompts]
    bodies = [body | {"seed": number} for number, body in enumerate(bodies)]  # so that each is sent
    with Gateway(*line) as gateway:
        batch = submit(client := gateway.openai(key), "/v1/completions", bodies)
        wait_until(lambda: answered(client, batch), "some answers")
        gateway.kill()
    with Gateway(*line) as gateway:
        client = gateway.openai(key)
        assert answered(client, batch) < len(bodies)
        texts = [each["choices"][0]["text"] for each in answers(client, batch)]
    right = {prompt: reference.text(prompt, 16, model="tiny") for prompt in set(prompts)}
    assert texts == [right[prompt] for prompt in prompts]


@pytest.mark.extended
def test_the_agents_sdk_runs_a_tool_over_two_turns(team, tmp_path):
    client = team.as_new_key("agent")
    place = {"OPENAI_BASE_URL": str(client.base_url), "OPENAI_API_KEY": client.api_key}
    run(install("openai-agents") / "python", SCRIPTS / "run_agent.py", cwd=tmp_path, env=place)

"""What a killed gateway, a killed server and an absent database leave standing."""

import openai
import pytest

from tests.gateway.batches import answered, answers, submit
from tests.gateway.process import Gateway
from tests.support.keys import add_key, bearer
from tests.support.postgres import Postgres
from tests.support.scripted_engine import answer
from tests.support.server import Server, scripted
from tests.support.waiting import wait_until

PROMPTS = [f"{number} !delay={number % 2 * 4}" for number in range(40)]
BODIES = [{"prompt": prompt, "max_tokens": 1} for prompt in PROMPTS]
ANSWERS = [{"text": answer(prompt, 1)} for prompt in PROMPTS]


def begin_batch(client):
    batch = submit(client, "/generate", BODIES)
    wait_until(lambda: answered(client, batch), "some answers")
    return batch


def test_another_gateway_finishes_the_batch_of_a_killed_one(scripted_server, database):
    key, line = add_key(database, "ann"), (scripted_server.grpc, "--database", database)
    with Gateway(*line) as one, Gateway(*line) as other:
        batch = begin_batch(one.openai(key))
        is_running = "triton_vllm_gateway_running_batches 1.0"
        [runner] = (
            each
            for each in (one, other)
            if is_running in each.http.get("/metrics", headers=bearer(key)).text
        )
        runner.kill()
        client = (other if runner is one else one).openai(key)
        assert answered(client, batch) < len(BODIES)
        assert answers(client, batch) == ANSWERS


@pytest.mark.extended
def test_a_batch_outlives_a_killed_server(tmp_path):
    with (
        Server({"vllm_model": scripted()}) as server,
        Gateway(server.grpc, "--database", tmp_path / "db") as gateway,
    ):
        batch = begin_batch(client := gateway.openai())
        server.kill()
        assert answered(client, batch) < len(BODIES)
        server.start()
        assert answers(client, batch) == ANSWERS


@pytest.mark.extended
def test_while_postgres_is_away_known_keys_generate_and_nobody_else_gets_in(scripted_server):
    def generate(gateway, key):
        return gateway.http.post("/generate", json=BODIES[0], headers=bearer(key)).status_code

    with Postgres() as postgres:
        line = (scripted_server.grpc, "--database", database := postgres.new_database())
        key = add_key(database, "ann")
        with Gateway(*line) as gateway:
            postgres.stop()
            assert (generate(gateway, key), generate(gateway, "other")) == (200, 401)
            with pytest.raises(openai.InternalServerError, match="503"):
                gateway.openai(key).batches.list()
            with Gateway(*line) as newcomer:
                assert (generate(newcomer, key), generate(newcomer, "other")) == (503, 503)
                postgres.start()
                wait_until(lambda: generate(newcomer, "other") == 401, "its keys")

            [used] = gateway.http.get("/usage", headers=bearer(key)).json()["data"]
            assert (used["requests"], used["completion_tokens"]) == (1, 1)
            client = gateway.openai(key)
            assert answers(client, submit(client, "/generate", BODIES[:1])) == ANSWERS[:1]

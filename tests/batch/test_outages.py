"""Dead engines, restarts and overload are waited out, and fail no row."""

import pytest
import trustme

from tests.batch.support import Folder
from tests.support.scripted_engine import answer
from tests.support.server import Server, scripted
from tests.support.waiting import wait_until

OUT = ("--results-file=out.jsonl", "--max-tokens=4")


def assert_all_answered(folder, prompts):
    assert [row["text"] for row in folder.rows()] == [answer(prompt, 4) for prompt in prompts]


def test_a_restart_is_waited_out_visibly_and_a_lost_server_leaves_a_resumable_job(tmp_path):
    with Server({"vllm_model": scripted()}) as server:
        job = Folder(tmp_path, server.grpc)
        prompts = job.prompts([f"{n} !delay=0.02" for n in range(1000)])
        with job.start(*OUT, "--concurrency=4", "--max-wait=0.5") as process:
            job.wait_for_rows(4)
            server.kill()
            assert process.wait() == 1
        assert "did not come back" in job.log and "0 failed" in job.log and "--resume" in job.log

        server.start()
        with job.start(*OUT, "--concurrency=32", "--resume") as process:
            job.wait_for_rows(job.count() + 32)
            server.stop()
            wait_until(lambda: "Waiting up to 300 s" in job.log, "word of the outage")
            server.start()
            assert process.wait() == 0, job.log
        assert "The server is back" in job.log
        assert_all_answered(job, prompts)


def test_overload_slows_the_job_and_fails_no_row(tmp_path):
    with Server({"vllm_model": scripted(max_num_queued_reqs=4)}) as server:
        job = Folder(tmp_path, server.grpc)
        prompts = job.prompts([f"{n} !delay=0.005" for n in range(60)])
        assert "overloaded" in job.run(*OUT, "--concurrency=16").stderr
    assert_all_answered(job, prompts)


def test_a_row_that_keeps_killing_the_engine_is_tried_alone_and_fails_alone(tmp_path):
    with Server({"vllm_model": scripted()}) as server:
        job = Folder(tmp_path, server.grpc)
        prompts = [f"{n} !delay=0.02" for n in range(100)]
        job.prompts([*prompts[:50], "!die", *prompts[50:]])
        done = job.run(*OUT, status=1)
        server.wait_until_serving()
        assert server.status().engine_restarts == 4
    rows = job.rows()
    assert "keeps killing the engine" in rows.pop(50)["error"]
    assert "line 51 alone" in done.stderr
    assert [row["text"] for row in rows] == [answer(prompt, 4) for prompt in prompts]


def test_killing_one_of_two_replicas_loses_no_row(tmp_path):
    with Server({"vllm_model": scripted()}) as one, Server({"vllm_model": scripted()}) as two:
        job = Folder(tmp_path, f"{one.grpc},{two.grpc}")
        prompts = job.prompts([f"{n} !delay=0.02" for n in range(1000)])
        with job.start(*OUT, "--concurrency=32") as process:
            wait_until(lambda: one.status().generated_tokens, "the first replica to be used")
            one.kill()
            assert process.wait() == 0, job.log
    assert_all_answered(job, prompts)


@pytest.fixture
def certificates(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    for name in ("server", "client"):
        issued = authority.issue_cert("127.0.0.1", "localhost")
        issued.cert_chain_pems[0].write_to_path(tmp_path / f"{name}.pem")
        issued.private_key_pem.write_to_path(tmp_path / f"{name}.key")
    return tmp_path


def test_mutual_tls(certificates):
    files = {"cert": "server.pem", "key": "server.key", "client-ca": "ca.pem", "ca": "ca.pem"}
    flags = [f"--tls-{flag}={certificates / name}" for flag, name in files.items()]
    with Server({"vllm_model": scripted()}, flags=flags) as server:
        job = Folder(certificates, server.grpc)
        job.run("--prompt=a", "--tls-ca=ca.pem", status=1)
        identity = ("--tls-cert=client.pem", "--tls-key=client.key", "--metadata=team=a")
        assert job.run("--prompt=a", "--tls-ca=ca.pem", *identity).stdout == answer("a", 100) + "\n"

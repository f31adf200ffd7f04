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


@pytest.mark.extended
def test_a_lost_server_a_restart_and_a_lost_replica_lose_no_row(tmp_path, batch_server):
    """One job, continued through each in turn, since a server takes seconds to start."""
    flags = (*OUT, "--resume", "--concurrency=4")
    with Server({"vllm_model": scripted()}) as server:
        job = Folder(tmp_path, server.grpc)
        prompts = job.prompts([f"{n} !delay=0.02" for n in range(2000)])
        with job.start(*flags, "--max-wait=0.5") as process:
            job.wait_for_rows(4)
            server.kill()
            assert process.wait() == 1
        assert "see --max-wait" in job.log and "0 failed" in job.log and "--resume" in job.log

        server.start()
        with job.start(*flags):
            job.wait_for_rows(job.count() + 8)
            server.stop()
            wait_until(lambda: "Waiting up to 300 s" in job.log, "word of the outage")
            server.start()
            wait_until(lambda: "The server is back" in job.log, "word of its end")

        server.wait_until_serving()
        before = server.status().generated_tokens
        job.url += f",{batch_server.grpc}"
        with job.start(*flags, "--concurrency=64") as process:
            wait_until(lambda: server.status().generated_tokens > before + 64, "more rows")
            server.kill()
            assert process.wait() == 0, job.log
    assert_all_answered(job, prompts)


def test_overload_slows_the_job_and_fails_no_row(job):
    prompts = job.prompts([f"{n} !delay=0.005" for n in range(40)])
    assert "overloaded" in job.run(*OUT, "-m", "narrow", "--concurrency=16").stderr
    assert_all_answered(job, prompts)


def test_a_row_that_keeps_killing_the_engine_is_tried_alone_and_fails_alone(tmp_path):
    with Server({"vllm_model": scripted()}) as server:
        job = Folder(tmp_path, server.grpc)
        prompts = [f"{n} !delay=0.02" for n in range(24)]
        # Each try gets two tokens further, so this row needs more than four tries' worth.
        deadly = {"prompt": "!die", "sampling_parameters": {"max_tokens": 100}}
        rows = [{"prompt": prompt} for prompt in prompts]
        job.jsonl([*rows[:12], deadly, *rows[12:]])
        done = job.run(*OUT, "--input-prompts=in.jsonl", status=1)
        server.wait_until_serving()
        assert server.status().engine_restarts == 4
    rows = job.rows()
    assert "keeps killing the engine" in rows.pop(12)["error"]
    assert "line 13 alone" in done.stderr
    assert [row["text"] for row in rows] == [answer(prompt, 4) for prompt in prompts]


@pytest.fixture
def certificates(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    for name in ("server", "client"):
        issued = authority.issue_cert("127.0.0.1", "localhost")
        issued.cert_chain_pems[0].write_to_path(tmp_path / f"{name}.pem")
        issued.private_key_pem.write_to_path(tmp_path / f"{name}.key")
    return tmp_path


@pytest.mark.extended
def test_mutual_tls(certificates):
    files = {"cert": "server.pem", "key": "server.key", "client-ca": "ca.pem", "ca": "ca.pem"}
    flags = [f"--tls-{flag}={certificates / name}" for flag, name in files.items()]
    with Server({"vllm_model": scripted()}, flags=flags) as server:
        job = Folder(certificates, server.grpc)
        job.run("--prompt=a", "--tls-ca=ca.pem", status=1)
        identity = ("--tls-cert=client.pem", "--tls-key=client.key", "--metadata=team=a")
        assert job.run("--prompt=a", "--tls-ca=ca.pem", *identity).stdout == answer("a", 100) + "\n"

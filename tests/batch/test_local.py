"""`--local` starts a private server, and never leaves it behind."""

import signal

import psutil
import pytest

from tests.batch.support import PASS, SEPARATOR, Folder
from tests.support.processes import is_alive
from tests.support.scripted_engine import answer
from tests.support.server import scripted
from tests.support.waiting import wait_until

LOCAL = ("--local", "--local-args=--model-repository models")


@pytest.fixture
def job(tmp_path):
    scripted().write(tmp_path / "models" / "vllm_model")
    return Folder(tmp_path, None)


def processes_in(folder):
    everything = psutil.process_iter(["cwd"])
    return [each for each in everything if each.info["cwd"] == str(folder.path) and is_alive(each)]


def test_it_serves_the_job_and_stops(job):
    job.prompts("a")
    assert job.run(*LOCAL).stdout == PASS
    assert (job / "results.txt").read_text() == "a" + answer("a", 100) + SEPARATOR
    wait_until(lambda: not processes_in(job), "the server to be gone")
    assert "llm-server:" not in job.run(*LOCAL, "--resume").stderr


@pytest.mark.parametrize(
    ("how", "rows"),
    [
        (signal.SIGINT, 0),
        pytest.param(signal.SIGINT, 1, marks=pytest.mark.extended),
        (signal.SIGKILL, 1),
    ],
)
def test_it_stops_however_the_job_ends(job, how, rows):
    job.prompts(["a", "!delay=600"])
    with job.start(*LOCAL) as process:
        wait_until(lambda: "starting Triton" in job.log, "set-up progress", timeout=900)
        job.wait_for_rows(rows, "results.txt")
        server = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(how)
        process.wait()
    assert server
    wait_until(lambda: not any(map(is_alive, server + processes_in(job))), "the server to be gone")


def test_a_server_that_cannot_start_gives_its_reason(job):
    job.prompts("a")
    done = job.run("--local", "./no/such/model", status=1)
    assert "no/such/model" in done.stderr and "did not start" in done.stderr
    assert not (job / "results.txt").exists()

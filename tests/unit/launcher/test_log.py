"""What the quiet log shows, from lines as vLLM 0.32 writes them."""

from triton_vllm_server.launcher.supervision.log import TritonLog

START = """\
W1226 10:53:{n}.823000 110{n} torch/utils/cpp_extension.py:178] No CUDA runtime is found
Triton is installed, but doesn't include CPU backend. Disabling Triton.
({process} pid=110{n}) WARNING 12-26 10:53:{n} [cpu_worker.py:114] libiomp is not found
Loading safetensors checkpoint shards: 100% Completed | 1/1 [00:00<00:00, {speed}]
(EngineCore pid=110{n}) ERROR 12-26 10:53:{n} [core.py:1] an error, at every start"""
NEW = "(EngineCore pid=11059) WARNING 12-26 10:53:59 [scheduler.py:1] a new warning"


def shown_after_a_start(capsys, lines, verbose=False):
    log = TritonLog(verbose=verbose)
    for line in START.format(n=12, process="MainProcess", speed="147.59it/s").splitlines():
        log.add(line)
    log.start_serving()
    capsys.readouterr()
    for line in lines:
        log.add(line)
    return capsys.readouterr().err.splitlines()


def test_a_rebuild_shows_errors_and_new_warnings_but_not_those_of_every_start(capsys):
    rebuild = [*START.format(n=59, process="EngineCore", speed="2.10s/it").splitlines(), NEW]
    assert shown_after_a_start(capsys, rebuild) == rebuild[-2:]
    assert shown_after_a_start(capsys, rebuild, verbose=True) == rebuild


def test_a_model_that_wakes_and_sleeps_does_not_repeat_its_warnings(capsys):
    sleep = (
        "(MainProcess pid=23250) WARNING 12-26 11:39:46 [utils.py:648] [shutdown] "
        "Process manager: force killing remaining processes count=1"
    )
    assert shown_after_a_start(capsys, [NEW, sleep, NEW.replace("59", "60"), sleep]) == [NEW]

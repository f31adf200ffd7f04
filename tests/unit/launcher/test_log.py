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


def test_a_model_that_wakes_and_sleeps_shows_only_errors_meanwhile(capsys):
    def ours(words):
        return f'I1226 11:39:41.000000 1 model.py:1] "[triton-vllm] napper: {words}"'

    error = START.splitlines()[-1].format(n=59)
    sleep = "WARNING 12-26 11:39:46 [utils.py:648] [shutdown] Process manager: force killing ..."
    lines = [ours("it wakes"), NEW, "  its second line", error, ours("it is awake"), sleep, NEW]
    shown = shown_after_a_start(capsys, lines)
    assert [line for line in shown if "[triton-vllm]" not in line] == [error, NEW]

"""Runs several gateway processes on one listening socket, and replaces any that dies."""

import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, Final

logger: Final = logging.getLogger(__name__)

SHARED_METRICS_VARIABLE: Final = "PROMETHEUS_MULTIPROC_DIR"
"""prometheus-client reads it as it is imported, so only a worker may import that."""
_RESTART_SECONDS: Final = 1


def run_workers(count: int, work: Callable[[int], None]) -> None:
    """Until SIGTERM or Ctrl-C, and then until each has stopped. `work` gets its worker's number."""
    workers: dict[int, Any] = {}
    is_stopping = False

    def stop(*_: object) -> None:
        nonlocal is_stopping
        is_stopping = True
        for worker in workers.values():
            worker.terminate()

    def run(number: int) -> None:
        os.setpgrp()  # or Ctrl-C would reach it twice, which means not to wait for requests
        for each in (signal.SIGINT, signal.SIGTERM):
            signal.signal(each, signal.default_int_handler)
        work(number)

    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, stop)
    with tempfile.TemporaryDirectory(prefix="llm-gateway-") as folder:
        os.environ[SHARED_METRICS_VARIABLE] = folder
        while not is_stopping:
            for number in set(range(count)) - workers.keys():
                worker = multiprocessing.get_context("fork").Process(target=run, args=(number,))
                worker.start()
                workers[number] = worker
            wait([worker.sentinel for worker in workers.values()], timeout=_RESTART_SECONDS)
            for number, worker in list(workers.items()):
                if not (worker.is_alive() or is_stopping):
                    logger.warning("a worker ended with status %s; replacing it", worker.exitcode)
                    for gauges in Path(folder).glob(f"gauge_live*_{workers.pop(number).pid}.db"):
                        gauges.unlink()
                    time.sleep(_RESTART_SECONDS)
        for worker in workers.values():
            worker.terminate()  # one may have started as the signal came
            worker.join()
    if any(worker.exitcode for worker in workers.values()):
        sys.exit(1)

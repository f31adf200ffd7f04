"""A private PostgreSQL on loopback."""

import itertools
import os
import signal
import subprocess
import tempfile
from contextlib import suppress

import psycopg

from tests.deploy.tools import run, tool
from tests.support.endpoints import free_port
from tests.support.waiting import wait_until

# PostgreSQL refuses to run as root.
_NOT_ROOT = ("unshare", "--user", "--map-user=65534") if os.geteuid() == 0 else ()


class Postgres:
    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory(prefix="postgres-")
        self._port, self._numbers = free_port(), itertools.count()
        flags = ("--username=tester", "--auth=trust", "--encoding=UTF8", "--no-sync")
        run(*_NOT_ROOT, *tool("initdb"), *flags, self._folder.name)
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self._folder.cleanup()

    def start(self):
        place = ("-D", self._folder.name, "-h", "127.0.0.1", "-p", str(self._port), "-k", "")
        quiet = ("-c", "log_min_messages=fatal")
        self._process = subprocess.Popen([*_NOT_ROOT, *tool("postgres"), *place, *quiet])

        def answers():
            assert self._process.poll() is None, "PostgreSQL has ended"
            with suppress(psycopg.OperationalError), psycopg.connect(self._url("postgres")):
                return True
            return False

        wait_until(answers, "PostgreSQL")

    def stop(self):
        self._process.send_signal(signal.SIGINT)  # SIGTERM would wait for its clients
        self._process.wait(60)

    def new_database(self):
        """The URL of an empty one."""
        name = f"test_{next(self._numbers)}"
        with psycopg.connect(self._url("postgres"), autocommit=True) as db:
            db.execute(f"CREATE DATABASE {name}")
        return self._url(name)

    def _url(self, name):
        return f"postgresql://tester@127.0.0.1:{self._port}/{name}"

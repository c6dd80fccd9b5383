"""A PostgreSQL server of the tests' own."""

import glob
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg

from .programs import require
from .relay import free_port, until

PASSWORD = "made-up-Pa55word"


class PostgresProcess:
    """As a context manager it starts, and is stopped and deleted on leaving."""

    def __init__(self):
        self.port = free_port()
        # The server refuses to run as root.
        self._user = {} if os.getuid() else {"user": "nobody", "extra_groups": [], "group": 65534}

    def __enter__(self):
        self._programs = programs()
        self.folder = Path(tempfile.mkdtemp(prefix="postgres-", dir="/tmp"))  # `nobody` gets there.
        (self.folder / "password").write_text(PASSWORD)
        if self._user:
            for path in (self.folder, self.folder / "password"):
                shutil.chown(path, self._user["user"])
        command = [self._programs / "initdb", "data", "--no-sync", "--no-locale", "-E", "UTF8"]
        command += ["-U", "sandbank", "--auth", "password", "--pwfile", "password"]
        subprocess.run(command, cwd=self.folder, check=True, stdout=subprocess.PIPE, **self._user)
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def url(self, database="postgres"):
        return f"postgresql://sandbank:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        """The URL of an empty database."""
        name = f"d{secrets.token_hex(6)}"
        execute(self.url(), f"CREATE DATABASE {name}")
        return self.url(name)

    def start(self):
        command = [self._programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-k", ""]
        command += ["-p", str(self.port), "-c", "fsync=off"]
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                command, cwd=self.folder, stdout=log, stderr=log, **self._user
            )
        until(self._serving, timeout=60)

    def stop(self):
        """At once, as in a crash."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def _serving(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        try:
            return execute(self.url(), "SELECT 1")
        except psycopg.OperationalError:
            return False


def execute(url, statement):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def programs():
    """Debian keeps them off PATH."""
    installed = sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb"))
    return Path(installed[-1] if installed else require("initdb")).resolve().parent

"""A Redis server of a test's own."""

import socket
import subprocess
from pathlib import Path

import redis

from .programs import require
from .relay import free_port, until


class RedisProcess:
    """`redis-server` with persistence. As a context manager it starts, and is killed on leaving."""

    def __init__(self, folder, *options):
        self.port, self.folder, self.options = free_port(), Path(folder), options
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis(port=self.port, host="127.0.0.1", protocol=2)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.client.close()
        self.kill()

    def start(self):
        command = [require("redis-server"), "--bind", "127.0.0.1", "--port", str(self.port)]
        command += ["--dir", self.folder, "--save", "", "--appendonly", "yes", *self.options]
        with (self.folder / "redis.log").open("ab") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log)
        until(self._serving)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _serving(self):
        assert self.process.poll() is None, (self.folder / "redis.log").read_text()
        try:
            with socket.create_connection(("127.0.0.1", self.port), timeout=5) as probe:
                probe.sendall(b"PING\r\n")
                return probe.recv(100).startswith((b"+PONG", b"-NOAUTH"))
        except OSError:
            return False

"""A relay in a process of its own, which a test may kill and start again."""

import os
import random
import resource
import signal
import socket
import ssl
import subprocess
import sys
import sysconfig
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

SANDBANK = str(Path(sysconfig.get_path("scripts"), "sandbank"))
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))

#: A relay gives up on Redis, or on a slow client, after a few seconds, and a busy machine can hold
#: up any process for that long. Tests that are not about these timeouts use longer ones.
LONG_TIMEOUTS = {
    "sandbank_relay.store.redis.primary._TIMEOUT_SECONDS": 15,
    "sandbank_relay.store.redis.primary._REPLICA_TIMEOUT_MS": 15_000,
    "sandbank_relay.store.redis.topology._LOOKUP_TIMEOUTS": {"socket_timeout": 15},
    "sandbank_relay.server._DRAIN_SECONDS": 15,
    "sandbank_relay.web.metrics._COUNT_TIMEOUT_SECONDS": 15,
    "sandbank_relay.web.socket._CLOSING_SECONDS": 15,
}


def _own_ports():
    """This worker's share of a range from which the system hands out none."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    ports = list(range(10_000 + worker, 32_000, int(os.getenv("PYTEST_XDIST_WORKER_COUNT", "1"))))
    random.shuffle(ports)  # so that two runs at once seldom meet
    return iter(ports)


_PORTS = _own_ports()


def free_port():
    """A port that stays free while a server starts on it, or is down between two starts."""
    for port in _PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("No port is free")


def clean_environment(**extra):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("SANDBANK_")}
    return {**inherited, **extra}


def with_constants(constants, program):
    """Python code that gives these constants of ours other values, and then runs `program`."""
    imports = [f"import {name.rpartition('.')[0]}" for name in constants]
    changes = [f"{name}; {name} = {value!r}" for name, value in constants.items()]  # must exist
    return "\n".join([*imports, *changes, program])


def until(condition, timeout=20):
    """The condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition} did not hold within {timeout} s"
        time.sleep(0.02)
    return value


class RelayProcess:
    """`sandbank serve`. As a context manager it starts, and is killed on leaving.

    A `patient` relay has the `LONG_TIMEOUTS`.
    """

    def __init__(self, home, store=None, tls=None, patient=False, **env):
        script = f"import runpy; runpy.run_path({SANDBANK!r}, run_name='__main__')"
        patched = [sys.executable, "-c", with_constants(LONG_TIMEOUTS, script)]
        self._program = patched if patient else [SANDBANK]
        self.port = free_port()
        self.url, self.ws_url = f"http://127.0.0.1:{self.port}", f"ws://127.0.0.1:{self.port}"
        self.store = store or f"sqlite:///{home}/relay.db"
        # Under `limit_files_to`, an import would leave a cut-off .pyc file for every other test.
        self.env = clean_environment(SANDBANK_HOME=str(home), PYTHONDONTWRITEBYTECODE="1", **env)
        self._opener = DIRECT
        if tls:  # an `Authority` of support.tls
            self.url, self.ws_url = f"https://127.0.0.1:{self.port}", f"wss://127.0.0.1:{self.port}"
            self.env.update(
                SANDBANK_TLS_CERT=str(tls.cert_file), SANDBANK_TLS_KEY=str(tls.key_file)
            )
            https = urllib.request.HTTPSHandler(
                context=ssl.create_default_context(cafile=tls.ca_file)
            )
            self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), https)
        self.log = Path(home, f"relay-{self.port}.log")

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        command = [*self._program, "serve", "--port", str(self.port), "--store", self.store]
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(command, env=self.env, stdout=log, stderr=log)
        until(self._serving, timeout=60)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        """Sends SIGTERM, and returns the exit status."""
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(20)

    def limit_files_to(self, size):
        """Stands in for a full disk. None lifts the limit. Only Linux can do this."""
        usual, most = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.prlimit(self.process.pid, resource.RLIMIT_FSIZE, (size or usual, most))

    def _serving(self):
        assert self.process.poll() is None, self.log.read_text()
        try:
            with self._opener.open(f"{self.url}/healthz", timeout=5):
                return True
        except OSError:
            return False

"""Real Redis servers for tests: alone, with a replica, under Sentinel, or as a Cluster.

Each is a context manager that starts its processes on loopback and kills them on leaving. To run
a command with one of them named in `RELAY_STORE`:

    PYTHONPATH=tests python -m support.redis single|sentinel|cluster COMMAND...
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
import redis
from redis.backoff import NoBackoff
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.retry import Retry

from .programs import require
from .relay import free_port, until

#: How long an election may take, with a few split votes on a busy machine.
FAILOVER_SECONDS = 90
#: With this `down_after_ms`, a busy machine causes no failover.
PATIENT_MS = 60_000


def other_server(name):
    """The program of `valkey` or `redis-6.2`, as scripts/install-redis-variants.sh installs it."""
    program = Path(sys.prefix, "servers", name, "bin/redis-server")
    if not program.exists():
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"needs {name}: install micromamba, and run `make test-programs`")
    return program


class RedisProcess:
    """One `redis-server` with persistence. Calling the object runs a command on the server."""

    def __init__(self, folder, *options, program=None):
        self.port, self.folder, self.options = free_port(), Path(folder), options
        self.program = program or require("redis-server")
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis("127.0.0.1", self.port, protocol=2, retry=Retry(NoBackoff(), 1))

    def __enter__(self):
        self.folder.mkdir(exist_ok=True)
        self.start()
        return self

    def __exit__(self, *_):
        self.client.close()
        self.kill()

    def __call__(self, *command):
        return self.client.execute_command(*command)

    def arguments(self):
        replication = ["--repl-diskless-sync-delay", "0"]
        # Tests kill processes, not the machine, and a flush on a busy disk would stall the server.
        persistence = ["--save", "", "--appendonly", "yes", "--appendfsync", "no"]
        return [*persistence, *replication, *self.options]

    def start(self, *options):
        command = [self.program, *self.arguments(), *options, "--dir", self.folder]
        command += ["--bind", "127.0.0.1", "--port", str(self.port)]
        with (self.folder / "redis.log").open("ab") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log)
        until(self._serving, timeout=60)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def replication(self):
        """The fields of `INFO replication`; none while the server is down."""
        with suppress(redis.ConnectionError):
            return self.client.info("replication")
        return {}

    def has_caught_up_with(self, primary):
        """Whether this server replicates `primary`, and has what that had a moment ago."""
        theirs = primary.replication()
        listed = [theirs[f"slave{n}"] for n in range(theirs.get("connected_slaves", 0))]
        if not any(each["port"] == self.port and each["state"] == "online" for each in listed):
            return False
        time.sleep(0.05)
        own = self.replication()
        return (
            own.get("master_link_status") == "up"
            and own["master_port"] == primary.port
            and own["slave_repl_offset"] >= theirs["master_repl_offset"]
        )

    @contextmanager
    def lagging(self):
        """This replica stays connected and applies nothing. On leaving it drops what it missed."""
        self("CLIENT", "PAUSE", 60_000, "WRITE")
        try:
            yield
        finally:
            self("CLIENT", "KILL", "TYPE", "master")
            self("CLIENT", "UNPAUSE")

    @contextmanager
    def disconnected(self):
        """This replica keeps running, but cannot log in to its primary."""
        self("CONFIG", "SET", "masteruser", "nobody")
        self("CONFIG", "SET", "masterauth", "wrong")
        self("CLIENT", "KILL", "TYPE", "master")
        try:
            yield
        finally:
            self("CONFIG", "SET", "masterauth", "")

    def _serving(self):
        assert self.process.poll() is None, (self.folder / "redis.log").read_text()
        try:
            with socket.create_connection(("127.0.0.1", self.port), timeout=5) as probe:
                probe.sendall(b"PING\r\n")
                return probe.recv(100).startswith((b"+PONG", b"-NOAUTH"))
        except OSError:
            return False


@contextmanager
def frozen(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


class _Group:
    """Several servers, each in a folder of its own."""

    def __init__(self, folder, *options, program=None):
        self.folder, self.options, self.program = Path(folder), options, program
        self.servers = []

    def __enter__(self):
        with ExitStack() as self._stack:
            self._start()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _add_server(self, *options):
        folder = self.folder / f"redis-{len(self.servers)}"
        server = RedisProcess(folder, *self.options, *options, program=self.program)
        self.servers.append(self._stack.enter_context(server))
        return server


class ReplicatedRedis(_Group):
    """A primary and a replica. A test promotes the replica itself."""

    def _start(self):
        first = self._add_server()
        self._add_server()("REPLICAOF", "127.0.0.1", first.port)
        self.url = first.url
        until(lambda: self.servers[1].has_caught_up_with(first))

    def pair(self, key=None):
        """The primary and its replica, once the replica has everything written so far."""
        return until(lambda: self._settled_pair(key), FAILOVER_SECONDS)

    def restart_as_replica(self, server, of):
        server.start("--replicaof", "127.0.0.1", str(of.port))

    def _settled_pair(self, key):
        for primary, replica in (self.servers, self.servers[::-1]):
            if replica.has_caught_up_with(primary):
                return primary, replica
        return None


class SentinelProcess(RedisProcess):
    def arguments(self):
        (self.folder / "sentinel.conf").touch()  # it keeps its state there
        return [self.folder / "sentinel.conf", "--sentinel", *self.options]


class SentinelRedis(ReplicatedRedis):
    """A primary, a replica and three Sentinels, which fail over after `down_after_ms`."""

    NAME = "sandbank"
    QUICK_MS = 1000

    def __init__(self, *arguments, down_after_ms=QUICK_MS, **options):
        super().__init__(*arguments, **options)
        self._down_after_ms = down_after_ms

    def _start(self):
        super()._start()
        self.sentinels = [self._add_sentinel(number) for number in range(3)]
        hosts = ",".join(f"127.0.0.1:{sentinel.port}" for sentinel in self.sentinels)
        self.url = f"redis+sentinel://{hosts}/{self.NAME}/0"
        self.pair()

    def _add_sentinel(self, number):
        sentinel = SentinelProcess(self.folder / f"sentinel-{number}", program=self.program)
        self._stack.enter_context(sentinel)
        sentinel("SENTINEL", "MONITOR", self.NAME, "127.0.0.1", self.servers[0].port, 2)
        sentinel("SENTINEL", "SET", self.NAME, "down-after-milliseconds", self._down_after_ms)
        sentinel("SENTINEL", "SET", self.NAME, "failover-timeout", 3000)
        with suppress(redis.ResponseError):  # before Redis 7, the usual 10 and 2 seconds apply
            sentinel("SENTINEL", "DEBUG", "info-period", 500, "publish-period", 500)
            sentinel("SENTINEL", "DEBUG", "tilt-trigger", PATIENT_MS)  # or a pause costs 30 s
        return sentinel

    def await_promotion(self, replica):
        """Returns once this replica has replaced its dead primary, which it does soon."""
        self._set_down_after(self.QUICK_MS)
        until(
            lambda: any(self._view(s)["port"] == replica.port for s in self.sentinels),
            FAILOVER_SECONDS,
        )
        self._set_down_after(self._down_after_ms)

    def switch_over(self, key=None):
        """Promotes the replica, even if the primary is well."""
        replaced = self._view(self.sentinels[-1])["port"]

        def is_replaced():
            view = self._view(self.sentinels[-1])
            if view["port"] == replaced and "failover_in_progress" not in view["flags"]:
                self.try_to_switch_over()  # Sentinel abandons a failover that takes too long.
            return view["port"] != replaced

        until(is_replaced, FAILOVER_SECONDS)

    def try_to_switch_over(self):
        with suppress(redis.ResponseError):  # the Sentinel may not yet trust the replica
            return self.sentinels[-1]("SENTINEL", "FAILOVER", self.NAME)

    def _view(self, sentinel):
        return sentinel.client.sentinel_master(self.NAME)

    def _set_down_after(self, milliseconds):
        for sentinel in self.sentinels:
            sentinel("SENTINEL", "SET", self.NAME, "down-after-milliseconds", milliseconds)

    def _settled_pair(self, key):
        pair = super()._settled_pair(key)
        return pair if pair and all(self._agrees(s, *pair) for s in self.sentinels) else None

    def _agrees(self, sentinel, primary, replica):
        view = self._view(sentinel)
        replicas = sentinel.client.sentinel_slaves(self.NAME)
        seen = [(r["port"], r["flags"], r["master-link-status"]) for r in replicas]
        expected = (primary.port, "master", 2, [(replica.port, "slave", "ok")])
        return (view["port"], view["flags"], view["num-other-sentinels"], seen) == expected


class ClusterRedis(_Group):
    """Three shards. With `replicas`, each has one, which takes over after `down_after_ms`."""

    QUICK_MS = 1500

    def __init__(self, *arguments, replicas=True, down_after_ms=QUICK_MS, **options):
        super().__init__(*arguments, **options)
        self._has_replicas, self._down_after_ms = replicas, down_after_ms

    def _start(self):
        self.shards = [[self._add_node() for _ in range(1 + self._has_replicas)] for _ in range(3)]
        self.url = self.servers[0].url
        for number, (primary, *_) in enumerate(self.shards):
            first, end = (REDIS_CLUSTER_HASH_SLOTS * n // 3 for n in (number, number + 1))
            primary("CLUSTER", "ADDSLOTS", *range(first, end))
        for number, server in enumerate(self.servers):
            server("CLUSTER", "SET-CONFIG-EPOCH", number + 1)
        for number, server in enumerate(self.servers):
            for other in self.servers[:number]:
                server("CLUSTER", "MEET", "127.0.0.1", other.port, other.bus_port)
        until(self._is_healthy, FAILOVER_SECONDS)
        for primary, replica in self.shards if self._has_replicas else ():
            replica("CLUSTER", "REPLICATE", primary.id)
        for primary, replica in self.shards if self._has_replicas else ():
            until(lambda: replica.has_caught_up_with(primary))  # noqa: B023

    def _add_node(self):
        bus_port = free_port()
        server = self._add_server(
            *("--cluster-enabled", "yes", "--cluster-port", str(bus_port)),
            *("--cluster-node-timeout", str(self._down_after_ms)),
            *("--cluster-replica-validity-factor", "0", "--cluster-allow-replica-migration", "no"),
        )
        server.bus_port, server.id = bus_port, server("CLUSTER", "MYID").decode()
        return server

    def primary(self, key):
        """The primary that has this key, once every server agrees."""
        return until(lambda: self._agreed_primary(key), FAILOVER_SECONDS)

    def pair(self, key):
        """That primary and its replica, once the replica has everything written so far."""

        def settled_pair():
            primary = self.primary(key)
            [replica] = set(self._shard_of(primary)) - {primary}
            is_known = all(s("CLUSTER", "REPLICAS", primary.id) for s in self.servers)
            return is_known and replica.has_caught_up_with(primary) and (primary, replica)

        return until(settled_pair, FAILOVER_SECONDS)

    def restart_as_replica(self, server, of):
        server.start()  # it learns its new role from the others

    def await_promotion(self, replica):
        """Returns once this replica has replaced its dead primary, which it does soon."""
        self._set_down_after(self.QUICK_MS)
        until(lambda: is_primary(replica), FAILOVER_SECONDS)
        self._set_down_after(self._down_after_ms)

    def switch_over(self, key):
        """Promotes the replica although the primary is well, and without asking that primary."""
        self.pair(key)[1]("CLUSTER", "FAILOVER", "TAKEOVER")

    @contextmanager
    def moving_slot(self, key):
        """Moves this key's slot to the next shard, as `redis-cli --cluster reshard` does.

        Inside the block, one key has been moved and the rest have not.
        """
        slot, source = key_slot(key.encode()), self.primary(key)
        shard = self.shards[self.shards.index(self._shard_of(source)) - 1]
        target = until(lambda: next((s for s in shard if is_primary(s)), None))

        def migrate(count):
            if keys := source("CLUSTER", "GETKEYSINSLOT", slot, count):
                source("MIGRATE", "127.0.0.1", target.port, "", 0, 60_000, "KEYS", *keys)
            return keys

        target("CLUSTER", "SETSLOT", slot, "IMPORTING", source.id)
        source("CLUSTER", "SETSLOT", slot, "MIGRATING", target.id)
        migrate(1)
        try:
            yield
        finally:
            while migrate(10):
                pass
            for server in (target, source):
                server("CLUSTER", "SETSLOT", slot, "NODE", target.id)
        assert self.primary(key) is target

    def _set_down_after(self, milliseconds):
        for server in self.servers:
            if server.process.poll() is None:
                server("CONFIG", "SET", "cluster-node-timeout", milliseconds)

    def _shard_of(self, server):
        return next(shard for shard in self.shards if server in shard)

    def _is_healthy(self):
        for server in self.servers:
            nodes = server("CLUSTER", "NODES")
            if b"fail" in nodes or not all(other.id.encode() in nodes for other in self.servers):
                return False
        return all(b"cluster_state:ok" in server("CLUSTER", "INFO") for server in self.servers)

    def _agreed_primary(self, key):
        slot, ports = key_slot(key.encode()), set()
        with suppress(redis.ConnectionError):
            for server in self.servers:
                ranges = server("CLUSTER", "SLOTS")
                ports |= {owner[1] for first, last, owner, *_ in ranges if first <= slot <= last}
            if len(ports) == 1 and self._is_healthy():
                return next(server for server in self.servers if server.port in ports)
        return None


def is_primary(server):
    return server.replication().get("role") == "master"


def _run_with_store(kind, *command):
    patient = {"down_after_ms": 30_000}  # a busy machine must not cause a failover
    with tempfile.TemporaryDirectory() as folder:
        deployment = {
            "single": lambda: RedisProcess(folder),
            "sentinel": lambda: SentinelRedis(folder, **patient),
            "cluster": lambda: ClusterRedis(folder, **patient),
        }[kind]()
        with deployment:
            return subprocess.call(command, env=os.environ | {"RELAY_STORE": deployment.url})


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(_run_with_store(*sys.argv[1:]))

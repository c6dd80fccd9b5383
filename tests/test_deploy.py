"""docker-compose.yml, and its topology run as plain processes."""

import shlex
import socketserver
import struct
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from tempfile import NamedTemporaryFile
from types import SimpleNamespace

import pytest
import yaml

from sandbank_agent import Client
from support.command import ROOT
from support.programs import require
from support.redis import RedisProcess
from support.relay import DIRECT, RelayProcess, clean_environment, free_port, until
from support.tls import Authority
from support.wire import ADMIN, Team, reason, succeeds


def compose_config(**env):
    with NamedTemporaryFile() as empty:  # in place of a developer's .env
        command = [require("docker-compose"), "--env-file", empty.name, "config"]
        env = clean_environment(**env)
        return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)


@pytest.fixture(scope="module")
def compose():
    done = compose_config(SANDBANK_ADMIN_TOKEN=ADMIN)
    assert done.returncode == 0, done.stderr
    return yaml.safe_load(done.stdout)


@contextmanager
def resolver(names):
    """Stands in for Docker's DNS server: these names lead to 127.0.0.1. Yields its port."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            query, sock = self.request
            question = query[12 : query.index(0, 12) + 5]  # the name, its type and its class
            is_known = question[1:-5].decode() in names
            has_answer = is_known and question[-4:-2] == b"\0\1"  # there are only A records
            flags = 0x8180 if is_known else 0x8183  # no error, or no such name
            header = query[:2] + struct.pack("!5H", flags, 1, has_answer, 0, 0)
            record = struct.pack("!3HIH4B", 0xC00C, 1, 1, 600, 4, 127, 0, 0, 1)
            sock.sendto(header + question + (record if has_answer else b""), self.client_address)

    with socketserver.UDPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


@pytest.fixture
def site(compose, tmp_path):
    services = compose["services"]
    command = services["redis"]["command"]
    _, *options = shlex.split(command) if isinstance(command, str) else command
    with ExitStack() as stack:
        redis = stack.enter_context(RedisProcess(tmp_path, *options))
        nodes = [
            stack.enter_context(
                RelayProcess(tmp_path, redis.url, patient=True, **services[name]["environment"])
            )
            for name in ("relay1", "relay2")
        ]
        dns_port, port = stack.enter_context(resolver(services.keys())), free_port()
        variables = {"LISTEN": f"127.0.0.1:{port}", "DNS": f"127.0.0.1:{dns_port}"}
        for variable, node in zip(["RELAY1", "RELAY2"], nodes, strict=True):
            host = services["proxy"]["environment"][variable].partition(":")[0]
            variables[variable] = f"{host}:{node.port}"
        assert variables.keys() == services["proxy"]["environment"].keys()
        log = tmp_path / "haproxy.log"
        proxy = subprocess.Popen(
            [require("haproxy"), "-db", "-f", ROOT / "deploy/haproxy.cfg"],
            env=variables,
            stdout=stack.enter_context(log.open("w")),
        )
        stack.callback(proxy.wait)
        stack.callback(proxy.kill)
        url = f"http://127.0.0.1:{port}"

        def serving():
            assert proxy.poll() is None
            with suppress(OSError), DIRECT.open(f"{url}/healthz", timeout=5):
                return True

        until(serving)
        yield SimpleNamespace(redis=redis, nodes=nodes, port=port, url=url, log=log)


def is_healthy(node):
    env = {**node.env, "SANDBANK_PORT": str(node.port)}
    command = [sys.executable, ROOT / "deploy/healthcheck.py"]
    return subprocess.run(command, env=env, capture_output=True).returncode == 0


@pytest.mark.parametrize("env", [{}, {"SANDBANK_ADMIN_TOKEN": ""}])
def test_compose_refuses_to_start_without_an_admin_token(env):
    done = compose_config(**env)
    assert done.returncode and "16 characters or more" in done.stderr


def test_only_the_proxy_is_published_and_only_the_nodes_reach_redis(compose):
    services = compose["services"]
    assert [name for name, service in services.items() if service.get("ports")] == ["proxy"]
    [network] = services["redis"]["networks"]
    assert compose["networks"][network]["internal"]
    members = {name for name, service in services.items() if network in service["networks"]}
    assert members == {"redis", "relay1", "relay2"}


def test_clients_move_to_the_other_node(site):
    team = Team(site, "ann", "bob")
    with (
        Client(site.url, session_id=team.id, token=team.ann.token, transport="http") as ann,
        Client(site.url, session_id=team.id, token=team.bob.token, transport="websocket") as bob,
    ):
        inbox = bob.messages()

        def exchange(numbers, meanwhile=lambda: None):
            for number in numbers:
                ann.send("bob", "ask", number)
            for number in numbers:
                assert next(inbox).payload == number
                if number == numbers[1]:
                    meanwhile()
                bob.send("ann", "answer", number)
            assert [message.payload for message in ann.recv()] == list(numbers)

        exchange(range(5), site.nodes[0].kill)
        site.nodes[0].start()
        exchange(range(5, 10), site.nodes[1].kill)  # so each client has lost its node by now
    assert team.agent("ann")["pending"] == 0 and team.letters() == []


def test_without_redis_the_nodes_are_unhealthy_and_say_so_through_the_proxy(site):
    team = Team(site, "ann")
    assert is_healthy(site.nodes[0])
    site.redis.kill()
    assert not is_healthy(site.nodes[0])
    until(lambda: all(f"relay{n} is DOWN" in site.log.read_text() for n in (1, 2)))
    assert reason(team.ann, "session.ping") == "unavailable"
    site.redis.start()
    assert succeeds(team.ann, "session.ping")["ok"]


def test_the_health_check_follows_a_relay_to_tls(tmp_path):
    with RelayProcess(tmp_path, tls=Authority(tmp_path)) as node:
        assert is_healthy(node)
    assert not is_healthy(node)

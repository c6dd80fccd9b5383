"""`sandbank run --relay` and `Session(relay=...)`."""

import contextlib
import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandbank_agent import Client
from sandbank_relay import EmbeddedRelay, Settings
from sandbank_supervisor import AgentSpec, Session, SupervisorError
from sandbank_supervisor.session import link
from support.agents import AWAIT_MAIL, python
from support.programs import require
from support.relay import RelayProcess, free_port, until
from support.tls import Authority, ForwardProxy

ADMIN, VIEWER = "made-up-admin-token", "made-up-viewer-token"
FRONT_DOOR = """
defaults
    mode http
    timeout connect 5s
    timeout client 60s
    timeout server 60s
listen front
    bind fd@{fd} ssl crt {pem}
    http-request return status 404 unless {{ req.hdr(host) localhost:{port} }} {{ path_beg /team/ }}
    http-request replace-path /team(.*) \\1
    server relay {relay}
"""
EVERY_WAY = python("""
    import subprocess
    for transport in "http", "websocket":
        with Client(transport=transport) as client:
            for _ in range(2):
                client.context.update("count", lambda count: count + 1)
    subprocess.run(
        '''curl -sSf "$SANDBANK_RELAY_URL/rpc" -H 'Content-Type: application/json' \\
        -H "X-Session-Id: $SANDBANK_SESSION_ID" -H "X-Auth-Token: $SANDBANK_AUTH_TOKEN" \\
        -d '{"jsonrpc": "2.0", "id": 1, "method": "session.ping"}' ''',
        shell=True,
        check=True,
    )
    agent.complete("success", result=[agent.context.get("count"), dict(os.environ)])
""")


@pytest.fixture(autouse=True)
def _no_inherited_settings(sandbank, monkeypatch):
    monkeypatch.setenv("SANDBANK_HOME", str(sandbank.home))
    monkeypatch.delenv("SANDBANK_ADMIN_TOKEN", raising=False)
    for name in "https_proxy", "HTTPS_PROXY", "no_proxy", "NO_PROXY":
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def relay(tmp_path):
    settings = Settings(port=0, home=tmp_path / "far", admin_token=ADMIN, viewer_token=VIEWER)
    with EmbeddedRelay(settings) as relay:
        yield relay


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path)


@pytest.fixture
def front_door(relay, authority, tmp_path):
    """The relay as on a shared site: behind TLS, under one host name and a path."""
    require("haproxy")
    pem, config = tmp_path / "site.pem", tmp_path / "haproxy.cfg"
    pem.write_bytes(authority.cert_file.read_bytes() + authority.key_file.read_bytes())
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd, port = listener.fileno(), listener.getsockname()[1]
        behind = relay.url.removeprefix("http://")
        config.write_text(FRONT_DOOR.format(fd=fd, pem=pem, port=port, relay=behind))
        with subprocess.Popen(["haproxy", "-db", "-f", config], pass_fds=[fd]) as process:
            yield f"https://localhost:{port}/team"
            process.kill()


@pytest.mark.parametrize(
    ("provider", "network"), [("bubblewrap", "false"), ("bubblewrap", "true"), ("local", "true")]
)
def test_agents_reach_a_relay_behind_tls_a_name_and_a_path_with_no_settings_of_their_own(
    sandbank, team, front_door, authority, provider, network
):
    require("curl")
    if provider == "bubblewrap":
        require("bwrap")
    agent = f"command = {json.dumps(EVERY_WAY)}, network = {network}"
    team(f"context.count = 0\nagents.a = {{ {agent} }}", f'["{provider}"]')
    env = {"SANDBANK_ADMIN_TOKEN": ADMIN, "SANDBANK_CA_FILE": str(authority.ca_file)}
    run = sandbank("run", "--json", "--relay", f"{front_door}/rpc", env=env)
    assert run.returncode == 0, run.stderr
    assert json.loads(run.stdout)["agents"][0]["result"][0] == 4
    assert ADMIN not in run.stdout + run.stderr
    kept = [path for path in sandbank.home.rglob("*") if path.is_file()]
    assert not [p for p in kept if p.name == "relay.db" or ADMIN.encode() in p.read_bytes()]


async def test_a_sandbox_without_network_reaches_only_the_relays_calls():
    require("bwrap")
    require("curl")
    others = ["healthz", "metrics", "console", "rpc/../healthz"]
    urls = " ".join(f"-o /dev/null $SANDBANK_RELAY_URL/{path}" for path in others)
    connects = "import sys, websockets.sync.client as c\nwith c.connect(sys.argv[1]): pass"
    command = (
        f"python3 -c '{connects}' $SANDBANK_WS_URL && sandbank-agent agents >/dev/null && "
        f"curl -s --path-as-is -w '%{{http_code}} ' {urls}"
    )
    activities = []
    async with Session(["bubblewrap"]) as session:
        session.on_activity(activities.append)
        agent = await session.spawn("a", command)
        assert (await agent.wait()).summary.split() == ["403"] * len(others)
    refusals = [each.data["reason"] for each in activities if each.type == "network-refusal"]
    assert refusals[0].startswith("GET /healthz is not allowed")


def test_a_sandbox_without_network_goes_through_the_supervisors_proxy(
    sandbank, team, front_door, authority, tmp_path
):
    require("bwrap")
    # More connections than the supervisor makes on its own account.
    many = python("""
        for client in [Client(transport="http") for _ in range(20)]:
            client.call("session.ping")
        print(os.environ)
    """)
    team(f"agents.a.command = {json.dumps(many)}", '["bubblewrap"]')
    env = {"SANDBANK_ADMIN_TOKEN": ADMIN, "SANDBANK_CA_FILE": str(authority.ca_file)}
    with ForwardProxy(tmp_path, "BasicAuth me made-up-password") as proxy:
        env["HTTPS_PROXY"] = proxy.url.replace("//", "//me:made-up-password@")
        run = sandbank("run", "--relay", front_door, env=env)
        assert run.returncode == 0, run.stdout + run.stderr
        assert len(proxy.requests()) > 20
    assert "made-up-password" not in run.stdout + run.stderr


async def test_a_session_on_a_remote_relay_is_closed_there_and_reports_unread_mail(relay):
    async with Session(["local"], relay=f"{relay.url}/", admin_token=f"{ADMIN}\n") as session:
        await session.spawn_all([AgentSpec("deaf", "sleep 300"), AgentSpec("b", AWAIT_MAIL)])
        await session.send("deaf", "unheard")
        await session.send("b", "heard")
        assert "heard" in (await session.wait_for("b")).summary
    assert [letter.type for letter in session.unread] == ["unheard"]
    assert [(row["sessionId"], row["closed"]) for row in sessions(relay)] == [(session.id, True)]


def sessions(relay, token=ADMIN):
    with Client(url=relay.url, session_id="any", token=token, transport="http") as admin:
        return admin.call("ops.sessions")["sessions"]


def test_a_plain_serve_needs_no_token_and_may_be_killed_during_the_run(sandbank, team):
    team(f'agents.a.command = "{AWAIT_MAIL}"')
    sandbank.home.mkdir()
    with RelayProcess(sandbank.home) as relay, ThreadPoolExecutor() as pool:
        token = (sandbank.home / "admin-token").read_text().strip()
        running = pool.submit(sandbank, "run", "--relay", relay.url)
        (row,) = until(lambda: [row for row in sessions(relay, token) if row["agents"]])
        relay.kill()
        relay.start()
        with Client(url=relay.url, session_id=row["sessionId"], token=token) as admin:
            admin.send("a", "still there")
        run = running.result()
    assert run.returncode == 0, run.stderr
    assert "still there" in run.stdout


KILLED = """
import asyncio, os, sys
from sandbank_supervisor import AgentSpec, Session
from sandbank_supervisor.session import link

async def main():
    link.LOST_AFTER = 1
    async with Session(["local"], relay=sys.argv[1], admin_token=sys.argv[2]) as session:
        await session.spawn_all([AgentSpec("silent", "sleep 300"), AgentSpec("waits", sys.argv[3])])
        print(session.id, flush=True)
        await session.wait_all()

asyncio.run(main())
"""


def test_the_relay_shows_a_killed_supervisor_and_fails_its_agents(
    sandbank, count_silence, relay, tmp_path
):
    waits = python("agent.context.set('ready', 1); agent.recv(wait=300)")
    command = [sys.executable, "-c", KILLED, relay.url, ADMIN, waits]
    with contextlib.ExitStack() as stack:
        process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        stack.callback(process.kill)
        session_id = process.stdout.readline().strip()
        admin = stack.enter_context(Client(url=relay.url, session_id=session_id, token=ADMIN))
        until(lambda: admin.context.get("ready"))
        assert [agent.state for agent in admin.agents()] == ["running", "running"]
        elsewhere = {"SANDBANK_HOME": str(tmp_path / "elsewhere"), "SANDBANK_VIEWER_TOKEN": VIEWER}
        tail = stack.enter_context(
            sandbank.start("tail", "-f", "--relay", relay.url, env=elsewhere)
        )
        stack.callback(tail.kill)
        assert "agent.registered" in tail.stdout.readline()
        assert " live " in sandbank.here("sessions", "--relay", relay.url, env=elsewhere).stdout

        process.kill()
        process.wait()
        count_silence()
        until(lambda: [agent.status for agent in admin.agents()] == ["failure", "failure"])
        until(lambda: admin.call("session.overview")["state"] == "interrupted")
        listing = sandbank.here("sessions", "--relay", relay.url, env=elsewhere).stdout
        assert " interrupted " in listing
        assert tail.wait(20) == 0


async def refusal(url, token=ADMIN):
    with pytest.raises(SupervisorError) as caught:
        async with Session(["local"], relay=url, admin_token=token):
            pass
    assert token not in str(caught.value)
    return str(caught.value)


async def test_a_wrong_token_is_named_and_leaves_nothing(sandbank, relay, tmp_path):
    assert "refused the admin token" in await refusal(relay.url, "made-up-wrong-one")
    with EmbeddedRelay(Settings(port=0, home=tmp_path / "open")) as unguarded:
        assert "refused the admin token" in await refusal(unguarded.url)
        assert not sessions(unguarded, (tmp_path / "open/admin-token").read_text().strip())
    assert not (sandbank.home / "runs").exists()
    assert "use the relay's admin token" in await refusal(relay.url, VIEWER)


async def test_a_wrong_address_is_named(relay, front_door, monkeypatch):
    for url, patience, cause in [
        (f"http://127.0.0.1:{free_port()}", 0.5, "refused"),
        (f"{relay.url}/elsewhere", 20, "404"),
        (front_door, 20, "SANDBANK_CA_FILE"),
    ]:
        monkeypatch.setattr(link, "FIRST_PATIENCE", patience)
        message = await refusal(url)
        assert f"cannot use the relay at {url}" in message
        assert cause in message


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("127.0.0.1:1", "expected a URL like http://"),
        ("http://me:made-up@127.0.0.1:1", "expected a URL"),
        ("http://127.0.0.1:1", "set SANDBANK_ADMIN_TOKEN"),
    ],
)
def test_an_unusable_option_is_refused_before_anything_starts(sandbank, team, url, cause):
    team('agents.a.command = "true"')
    run = sandbank("run", "--relay", url)
    assert (run.returncode, sandbank.home.exists()) == (2, False)
    assert cause in run.stderr
    assert "made-up" not in run.stderr


def test_a_relay_that_is_not_running_is_reported_in_the_users_words(sandbank):
    url = f"http://127.0.0.1:{free_port()}"
    done = sandbank.here("sessions", "--relay", url, env={"SANDBANK_ADMIN_TOKEN": ADMIN})
    assert done.returncode == 1 and f"cannot use the relay at {url} after" in done.stderr
    assert "ops.sessions" not in done.stderr and "retry_for" not in done.stderr

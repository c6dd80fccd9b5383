"""Services: servers in sandboxes of their own, which agents find on their loopback."""

import errno
import os
import socket
import subprocess
from pathlib import Path

import pytest

from sandbank_supervisor import PrepareSpec, ServiceSpec, Session, SubagentType, SupervisorError
from sandbank_supervisor.sandboxes import NoUsableProvider
from support.clouds.guard import loopback_only
from support.clouds.sbx import Sbx
from support.command import Sandbank
from support.postgres import programs
from support.programs import require
from support.relay import free_port, until
from support.waiting import eventually

TEAM = """
check = "python3 test_orders.py checked"

[services.db]
setup = "{bin}/initdb data --no-sync --auth trust --username app"
command = "{bin}/postgres -D data -k /tmp -c fsync=off -c cluster_name={mark}"
ready = "{bin}/pg_isready -h 127.0.0.1"
port = 5432

[agents.tester]
command = "python3 test_orders.py tested && until [ -e go-on ]; do sleep 0.05; done"
services = ["db"]

[agents.stranger]
command = "! {bin}/pg_isready -h 127.0.0.1"
"""
TEST_ORDERS = """
import sys, psycopg

with psycopg.connect("postgresql://app@127.0.0.1:5432/postgres") as db:
    db.execute("CREATE TABLE IF NOT EXISTS orders (name text)")
    db.execute("INSERT INTO orders VALUES (%s)", sys.argv[1:])
    names = [name for name, in db.execute("SELECT name FROM orders")]
print("orders:", *names)
"""
DIES_AFTER_A_REQUEST = """
import socket
server = socket.create_server(('127.0.0.1', 8000))
while not server.accept()[0].recv(1):
    pass
exit(4)
"""


@pytest.fixture(autouse=True)
def _needs_bubblewrap():
    require("bwrap")


def web_server(port, host="127.0.0.1"):
    return f"python3 -m http.server -b {host} {port}"


def fetch(port, path="page"):
    return f"curl -sS --noproxy '*' http://127.0.0.1:{port}/{path}"


def is_refused(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == errno.ECONNREFUSED


def test_a_team_tests_against_postgresql_and_sigkill_leaves_nothing(tmp_path):
    sandbank, mark = Sandbank(tmp_path), os.urandom(8).hex()
    (sandbank.folder / "team.toml").write_text(TEAM.format(bin=programs(), mark=mark))
    (sandbank.folder / "test_orders.py").write_text(TEST_ORDERS)

    def processes():
        table = subprocess.check_output(["ps", "axww", "-o", "args="], text=True).splitlines()
        return [line for line in table if mark in line or str(sandbank.home) in line]

    def output(agent):
        return "".join(map(Path.read_text, sandbank.home.glob(f"runs/*/agents/{agent}/*.log")))

    with sandbank.start("run") as run:
        try:
            until(lambda: "orders: tested" in output("tester") or run.poll() is not None, 90)
            assert "orders: tested" in output("tester")
            until(lambda: any("checkpointer" in line for line in processes()))
        finally:
            run.kill()
    until(lambda: not processes())

    (folder,) = sandbank.home.glob("runs/*")
    (folder / "agents/tester/files/go-on").touch()
    resumed = sandbank("run", "--resume", folder.name, "--json")
    assert resumed.returncode == 0, resumed.stderr + resumed.stdout
    assert "orders: tested tested checked" in output("check-1")
    assert processes() == []
    assert list(sandbank.home.glob("sandboxes/*/*.scratch")) == []


async def test_a_service_has_the_teams_files_and_serves_every_kind_of_loopback(home, workdir):
    port = free_port()
    (workdir / "page").write_text("given")
    services = {"web": ServiceSpec(f"sleep 0.3; ({web_server(port)} &)", port)}
    options = {"services": services, "home": home, "prepare": PrepareSpec("printf made > extra")}
    types = {"child": SubagentType("Fetches", command=fetch(port))}
    async with Session(["bubblewrap"], subagents=types, **options) as session:
        kinds = {"shut": {}, "open": {"network": True}, "local": {"providers": ["local"]}}
        for name, kind in kinds.items():
            line = f"{fetch(port)} && {fetch(port, 'extra')}"
            await session.spawn(name, line, files=workdir, services=["web"], **kind)
        task = "from sandbank_agent import Client; print(Client().task('go', 'child')['result'])"
        await session.spawn("parent", f'python3 -c "{task}"', services=["web"])
        summaries = [completion.summary for completion in await session.wait_all()]
    assert summaries == ["givenmade"] * 3 + ["given"]
    await eventually(lambda: is_refused(port))  # The gateway's own thread closes the port.


async def test_what_went_wrong_with_a_service_is_in_its_agents_failure(home):
    with socket.create_server(("127.0.0.1", 0)) as users_own:
        taken = users_own.getsockname()[1]
        services = {
            "crash": ServiceSpec("echo no licence; exit 3", 8000),
            "setup": ServiceSpec("true", 8000, setup="false"),
            "slow": ServiceSpec(web_server(8000), 8000, ready="false", start_timeout=0.5),
            "taken": ServiceSpec(web_server(taken), taken, network=True),
            "later": ServiceSpec(f'python3 -c "{DIES_AFTER_A_REQUEST}"', 8000),
        }
        async with Session(["bubblewrap"], services=services, home=home) as session:
            log = session.folder / "services/later/output.log"
            for name in services:
                line = f"{fetch(8000)} >/dev/null; until [ -e go-on ]; do sleep 0.05; done; false"
                agent = await session.spawn(name, line, services=[name])
            await eventually(lambda: log.exists() and "ended with" in log.read_text())
            (agent.files / "go-on").touch()
            crash, setup, slow, taken, later = (each.summary for each in await session.wait_all())
    assert "service 'crash' ended with exit status 3 before it was ready\nno licence" in crash
    assert "failed in its setup, with exit status 1" in setup
    assert "was not ready at port 8000 after 0.5 s" in slow
    assert "which another server on this machine uses" in taken
    assert "Meanwhile the service 'later' ended with exit status 4" in later


async def test_services_that_cannot_work_are_refused_before_anything_starts(home):
    services = {name: ServiceSpec("true", 8000) for name in ("a", "b")}
    async with Session(["local"], services=services, home=home) as session:
        with pytest.raises(SupervisorError, match="no service 'c'; the services are: a, b"):
            await session.spawn("x", "true", services=["c"])
        with pytest.raises(SupervisorError, match="both have port 8000"):
            await session.spawn("x", "true", services=["a", "b"])
        with Sbx() as sbx, loopback_only(sbx.env), pytest.raises(NoUsableProvider, match="forward"):
            await session.spawn("x", "true", services=["a"], providers=["sbx"])
        assert session.agents == []


def test_a_team_file_names_the_line_of_a_misspelt_service(tmp_path):
    sandbank = Sandbank(tmp_path)
    (sandbank.folder / "team.toml").write_text(
        'services.db = { command = "true", port = 5432 }\n'
        'agents.a = { command = "true", services = ["bd"] }'
    )
    assert "team.toml:2: agents.a.services: there is no service 'bd'" in sandbank.here("run").stderr

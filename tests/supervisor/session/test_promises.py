"""Nothing is lost and nobody waits for the dead when the supervisor itself has trouble."""

import asyncio
import errno
import subprocess
import sys

import pytest

from sandbank_agent import AsyncClient, connect
from sandbank_relay import EmbeddedRelay, Settings
from sandbank_supervisor import AgentSpec, Session, SubagentType, SupervisorError
from sandbank_supervisor.runs import list_runs
from sandbank_supervisor.workspace import Folder
from support.agents import AWAIT_MAIL, python
from support.command import Sandbank
from support.faults import FaultProxy
from support.waiting import eventually

ADMIN = "made-up-admin-token"
AWAIT_GO = "until [ -e go ]; do sleep 0.05; done"


def test_edits_that_could_not_be_merged_fail_the_run_and_outlast_clean(tmp_path, monkeypatch):
    async def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Folder, "apply", full_disk)
    sandbank = Sandbank(tmp_path)
    (sandbank.folder / "team.toml").write_text("""
        providers = ["local"]
        agents.lead.command = "sandbank-agent task editor go || true"
        subagents.editor.command = "echo precious > edit.txt"
    """)

    run = sandbank.here("run")

    assert run.returncode == 1
    assert "the agent's files were not merged" in run.stdout.partition("editor-1: ")[2]
    assert "edits of editor-1 were never merged" in sandbank.here("clean", "--all").stdout
    [kept] = list_runs(sandbank.home)
    with pytest.raises(SupervisorError, match="never merged"):
        kept.remove()
    assert (kept.folder / "agents/editor-1/files/edit.txt").read_text() == "precious\n"
    assert "Removed 1 run" in sandbank.here("clean", "--all", "--force").stdout


DIES_WHILE_LISTENING = """
import asyncio, os
from sandbank_supervisor import Session

async def main():
    async with Session(["local"]) as session:
        async def listener(message):
            if message.type == "unhandled":
                await asyncio.Event().wait()

        session.on_message(listener)
        sends = "for type in handled unhandled; do sandbank-agent send orchestrator $type; done"
        await (await session.spawn("sender", sends)).wait()
        await session.context.set("everything before this", "has reached the relay")
        print(session.id, flush=True)
        os._exit(1)

asyncio.run(main())
"""


async def test_a_message_whose_listener_had_not_ended_comes_again_at_once_on_resuming():
    died = subprocess.run([sys.executable, "-c", DIES_WHILE_LISTENING], capture_output=True)
    heard = []
    async with Session(["local"], resume=died.stdout.decode().strip()) as session:
        session.on_message(lambda message: heard.append(message.type))
        await eventually(lambda: heard, timeout=20)  # The lease would take 30 s to run out.
    assert heard == ["unhandled"]


async def test_a_message_whose_listener_is_cut_off_by_closing_is_reported_as_unread(monkeypatch):
    monkeypatch.setattr("sandbank_supervisor.session.listeners.CLOSING_GRACE", 0.05)
    async with Session(["local"]) as session:
        session.on_message(lambda _: asyncio.Event().wait())
        await (await session.spawn("w", "sandbank-agent send orchestrator report")).wait()
    assert [letter.type for letter in session.unread] == ["report"]


async def test_gaps_in_the_events_cost_unread_mail_no_attempts_and_lose_no_task(monkeypatch):
    monkeypatch.setenv("SANDBANK_MAX_HISTORY_EVENTS", "1")
    source = """
        agent.send("orchestrator", "letter")
        for number in range(12):
            agent.call("message.broadcast", type="makes several events at once")
            agent.recv()
            assert agent.task(f"echo {number}", "sh")["result"] == str(number)
    """
    heard = []
    async with Session(["local"], subagents={"sh": SubagentType(command="sh")}) as session:
        completion = await (await session.spawn("w", python(source))).wait()
        assert completion.status == "success", completion.summary
        session.on_message(heard.append)
        await eventually(lambda: heard)
    assert (heard[0].type, heard[0].attempt) == ("letter", 1)


@pytest.fixture
def far_relay(tmp_path):
    with EmbeddedRelay(Settings(port=0, home=tmp_path / "far", admin_token=ADMIN)) as relay:
        yield relay


@pytest.fixture
def network(far_relay):
    """The way to `far_relay`."""
    with FaultProxy(far_relay.url) as proxy:
        yield proxy


def fail(network, session):
    """From now on, an outage of half a second is longer than one of the supervisor's attempts."""
    session._link._client._driver.config.retry_for = 0.5
    network.status = 503
    network.cut()


async def test_results_restarts_and_notices_outlast_an_outage_of_the_relay(
    network, far_relay, caplog
):
    team = [
        AgentSpec("worker", f"{AWAIT_GO}; echo done"),
        AgentSpec("crasher", f"[ -e go ] && exit 0; {AWAIT_GO}; exit 1", restarts=1),
        AgentSpec("failure", f"{AWAIT_GO}; exit 1"),
        AgentSpec("lead", f"{AWAIT_GO}; {AWAIT_MAIL}"),
    ]
    async with Session(["local"], relay=network.url, admin_token=ADMIN) as session:
        *others, lead = await session.spawn_all(team)
        await eventually(lambda: all(agent.state == "running" for agent in session.agents))
        fail(network, session)
        for agent in others:
            (agent.files / "go").touch()
        await eventually(lambda: caplog.text.count("The relay does not answer") >= 3)
        network.status = None
        (lead.files / "go").touch()
        results = await session.wait_all()

        async with connect(far_relay.url, session_id=session.id, token=ADMIN) as observer:
            assert [await observer.wait_for(spec.name, 10) for spec in team] == results
    assert [result.status for result in results] == ["success", "success", "failure", "success"]
    assert "agent.failed" in results[-1].summary


async def test_a_relay_that_never_comes_back_holds_up_neither_a_wait_nor_closing(
    network, monkeypatch, caplog
):
    monkeypatch.setattr("sandbank_supervisor.session.lifecycle.RECORDING_PATIENCE", 0.2)
    async with Session(["local"], relay=network.url, admin_token=ADMIN) as session:
        agent = await session.spawn("w", f"{AWAIT_GO}; echo done")
        await eventually(lambda: agent.state == "running")
        fail(network, session)
        (agent.files / "go").touch()
        assert (await agent.wait()).summary == "done"
    assert "has not recorded the result of agent 'w'" in caplog.text


@pytest.mark.parametrize("method", ["events.read", "message.questions", "session.agents"])
async def test_a_background_task_that_fails_is_logged_and_goes_on(method, monkeypatch, caplog):
    call, faults = AsyncClient.call, []

    async def faulty(self, name, /, **params):
        if name == method and faults:
            raise faults.pop()
        return await call(self, name, **params)

    monkeypatch.setattr(AsyncClient, "call", faulty)
    async with Session(["local"], subagents={"sh": SubagentType(command="sh")}) as session:
        faults.append(RuntimeError("an unforeseen fault"))
        script = "sandbank-agent task sh true && sandbank-agent complete cancelled; sleep 300"
        agent = await session.spawn("w", script)
        assert (await agent.wait(60)).status == "cancelled"
        await eventually(lambda: "an unforeseen fault" in caplog.text)

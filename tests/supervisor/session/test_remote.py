"""Agents in sandboxes that share no folder with the host, on a stand-in for E2B."""

import os
import socket

import pytest

from sandbank_supervisor import Session, SubagentType, WorkspaceSpec
from sandbank_supervisor.sandboxes.remote import base, sync
from sandbank_supervisor.sandboxes.remote.base import RemoteSandbox
from sandbank_supervisor.workspace import limits
from support.clouds.daytona import Daytona
from support.clouds.e2b import E2B
from support.clouds.guard import loopback_only
from support.models import MODELS, Call, ModelServer, turns
from support.waiting import eventually


@pytest.fixture
def cloud():
    with E2B() as cloud, loopback_only(cloud.env):
        yield cloud
        assert not cloud.machines


@pytest.fixture
def project(tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "notes.txt").write_text("one\ntwo\nthree\nfour\n")
    (project / "old.txt").write_text("old")
    (project / ".gitignore").write_text("cache/\n")
    return project


async def test_a_team_talks_and_a_task_merges_into_its_running_parent(cloud, project):
    (project / "lead.py").write_text(
        "import pathlib, sandbank_agent\n"
        "notes = pathlib.Path('notes.txt')\n"
        "notes.write_text(notes.read_text().replace('one', 'ONE'))\n"
        "with sandbank_agent.Client() as me:\n"
        "    me.task('FOUR', subagent_type='editor')\n"
        "    me.send('reader', 'note', notes.read_text().split())\n"
    )
    editor = SubagentType(description="Edits", command='sed -i "s/four/$(cat)/" notes.txt')
    async with Session(["e2b"], subagents={"editor": editor}) as session:
        reader = await session.spawn("reader", command="sandbank-agent recv --wait 60")
        lead = await session.spawn("lead", command="python3 lead.py", files=project, tools=["Task"])
        await eventually(lambda: cloud.machines)
        commands = next(iter(cloud.machines.values())).commands
        assert (await lead.wait()).status == "success", lead.log.read_text()
        heard = (await reader.wait()).summary
    assert "ONE" in heard and "FOUR" in heard
    assert (lead.files / "notes.txt").read_text() == "ONE\ntwo\nthree\nFOUR\n"
    assert commands and "SANDBANK_AUTH_TOKEN" not in repr(commands)


async def test_files_come_back_after_a_crash_and_go_out_with_the_restart(cloud, project):
    command = """
        test -e cache/tool || exit 9
        test -e made && { echo again >> made; exit 0; }
        echo first > made; chmod +x made; rm old.txt; ln -s /etc out; mkdir -p empty .git/hooks
        echo x > .git/hooks/post-checkout; echo KEY=1 > .env; mkfifo pipe; kill -9 $$
    """
    setup = "mkdir cache && touch cache/tool"
    async with Session(["e2b"]) as session:
        agent = await session.spawn("a", command=command, files=project, setup=setup, restarts=1)
        assert (await agent.wait()).status == "success", agent.log.read_text()
    assert set(os.listdir(agent.files)) == {
        ".git",
        ".gitignore",
        "empty",
        "made",
        "notes.txt",
        "out",
    }
    assert "x\n" not in [hook.read_text() for hook in agent.files.glob(".git/hooks/*")]
    assert (agent.files / "made").read_text() == "first\nagain\n"
    assert os.access(agent.files / "made", os.X_OK)
    assert os.readlink(agent.files / "out") == "/etc"


async def test_a_cancelled_agent_may_say_goodbye_and_keeps_its_files(cloud, long_grace):
    command = "trap 'echo bye > last; exit' TERM; echo ready; sleep 300 & wait"
    async with Session(["e2b"]) as session:
        agent = await session.spawn("a", command=command)
        await eventually(lambda: "ready" in agent.log.read_text())
        await agent.cancel()
        assert (await agent.wait()).status == "cancelled"
    assert (agent.files / "last").read_text() == "bye\n"


async def test_a_lost_sandbox_fails_its_agent_and_leaves_its_recent_edits(cloud, monkeypatch):
    monkeypatch.setattr(sync, "CHECK_EVERY", 0.1)
    monkeypatch.setattr(sync, "REST_FACTOR", 0)
    async with Session(["e2b"]) as session:
        agent = await session.spawn("a", command="mkdir deep; echo 1 > deep/early; sleep 300")
        early = agent.files / "deep/early"
        await eventually(lambda: early.exists() and early.read_text())
        await session.get_sandbox("a").exec("echo 2 >> deep/early")
        await eventually(lambda: early.read_text() == "1\n2\n")
        cloud.remove(*cloud.machines)
        result = await agent.wait()
    assert result.status == "failure"
    assert "no longer running" in result.summary
    assert early.read_text() == "1\n2\n"


async def test_a_fetch_does_not_count_as_a_new_edit(cloud, project, monkeypatch):
    answers, check = [], RemoteSandbox._has_new_edits

    async def has_new_edits(sandbox):
        answers.append(await check(sandbox))
        return answers[-1]

    monkeypatch.setattr(sync, "CHECK_EVERY", 0.05)
    monkeypatch.setattr(sync, "REST_FACTOR", 0)
    monkeypatch.setattr(RemoteSandbox, "_has_new_edits", has_new_edits)
    command = "echo 1 > a; git add a; git -c user.name=A -c user.email=a@example.com commit -m A"
    async with Session(["e2b"]) as session:
        agent = await session.spawn("a", f"{command} && echo 2 > b && sleep 300", files=project)
        await eventually((agent.files / "b").exists)
        answers.clear()
        await eventually(lambda: answers[-2:] == [False, False])
        await agent.cancel()


async def test_an_agent_without_network_reaches_the_relay_through_one_tunnel(cloud):
    command = 'sandbank-agent agents >/dev/null && echo "$SANDBANK_RELAY_URL $SANDBANK_WS_URL"'
    async with Session(["e2b"]) as session:
        direct = await session.spawn("direct", command)
        offline = await session.spawn("offline", command, network=False)
        results = [await agent.wait() for agent in (direct, offline)]
    assert [result.status for result in results] == ["success", "success"]
    (relay, _), (url, ws_url) = (result.summary.split() for result in results)
    assert url != relay and ws_url == url.replace("http", "ws")


async def test_a_relay_out_of_reach_fails_with_the_remedy(monkeypatch):
    with socket.socket() as deaf, Daytona() as cloud, loopback_only(cloud.env):
        deaf.bind(("127.0.0.1", 0))

        async def elsewhere(self, url, **_):
            return f"{url.partition(':')[0]}://127.0.0.1:{deaf.getsockname()[1]}"

        monkeypatch.setattr(RemoteSandbox, "reach", elsewhere)
        monkeypatch.setattr(base, "RELAY_TIMEOUT", 0.1)
        async with Session(["daytona"]) as session:
            agent = await session.spawn("a", command="touch ran")
            result = await agent.wait()
    assert result.status == "failure"
    assert "cannot reach the relay" in result.summary and "--relay" in result.summary
    assert "On Daytona's tiers 1 and 2" in result.summary
    assert not (agent.files / "ran").exists()


async def test_a_model_works_on_the_workspace_with_its_tools(cloud, project, monkeypatch):
    calls = [
        Call("Write", file_path="new.txt", content="written\n"),
        Call("Bash", command="cat new.txt >> notes.txt && rm old.txt"),
    ]
    with ModelServer(turns({"Work": [*calls, "Done."]})) as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        async with Session(["e2b"], workspace=WorkspaceSpec("w", files=project)) as session:
            agent = await session.spawn(
                "a", model=MODELS["anthropic"], prompt="Work.", tools=["Write", "Bash"]
            )
            assert (await agent.wait()).summary == "Done."
            assert agent.changes.changed == ("new.txt", "notes.txt", "old.txt")
            assert (await session.workspace.read("/files/notes.txt")).endswith(b"four\nwritten\n")


async def test_edits_that_cannot_come_back_are_reported_even_after_a_success(cloud, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ENTRIES", 20)
    async with Session(["e2b"], workspace=WorkspaceSpec("w")) as session:
        agent = await session.spawn("a", "touch $(seq 20); sandbank-agent complete success ok")
        assert (await agent.wait()).status == "success"
    assert "did not come back" in agent.sync_error

import json

from sandbank_supervisor import AgentSpec, Session, SubagentType, WorkspaceSpec
from sandbank_supervisor.workspace import limits


def session_on(**terms):
    writer = SubagentType(command="echo task > task")
    return Session(["local"], workspace=WorkspaceSpec("w", **terms), subagents={"writer": writer})


async def test_a_crashed_attempt_is_synced_before_the_next_and_the_run_is_recorded():
    line = "if [ -e f ]; then sandbank-agent recv --wait 30; else echo one > f; exit 3; fi"
    async with session_on() as session:
        workspace = session.workspace
        async with workspace.watch("/files") as events:
            agent = await session.spawn("a", line, restarts=1, env={"KEY": "made-up"})
            assert (await anext(events)).path == "/files/f"
        path = f"/.runs/{session.id}/a.json"
        assert json.loads(await workspace.read(path))["state"] == "running"
        await session.send("a", "go")
        await agent.wait(30)
        record = json.loads(await workspace.read(path))
        assert (record["input"], record["attempt"]) == ({"command": line}, 2)
        assert record["result"]["status"] == "success"
        assert agent.changes.changed == ("f",)
        await workspace.rollback(record["checkpoint"])
        assert await workspace.list("/files") == []


async def test_under_an_exclusive_lock_each_sees_the_work_of_those_before():
    async with session_on(consistency="exclusive-lock") as session:
        await session.spawn_all([AgentSpec("a", "echo x >> f", replicas=3)])
        await session.wait_all(30)
        assert await session.workspace.read("/files/f") == b"x\nx\nx\n"


async def test_without_consistency_the_last_writer_wins_and_is_named():
    async with session_on(consistency="none") as session:
        last = await session.spawn("last", "sandbank-agent recv --wait 30; echo last > f")
        await (await session.spawn("first", "echo first > f")).wait(30)
        await session.send("last", "go")
        await last.wait(30)
        assert await session.workspace.read("/files/f") == b"last\n"
        assert [conflict.path for conflict in last.changes.conflicts] == ["f"]


async def test_a_task_works_in_the_workspace_and_an_agent_with_files_does_not(tmp_path):
    (tmp_path / "own").mkdir()
    async with session_on() as session:
        await (await session.spawn("a", "touch private", files=tmp_path / "own")).wait(30)
        await session.task("Write.", "writer")
        assert [item.path for item in await session.workspace.list("/files")] == ["/files/task"]


async def test_a_sync_that_fails_is_reported_and_the_files_stay(monkeypatch):
    monkeypatch.setattr(limits, "MAX_ENTRIES", 2)
    async with session_on() as session:
        agent = await session.spawn("a", "touch a b c d e")
        assert (await agent.wait(30)).status == "success"
    assert "not synced" in agent.sync_error and (agent.files / "e").exists()

"""A session that serves for a long time, and Tasks that are found again or followed up."""

import asyncio

import pytest

from sandbank_supervisor import Session, SubagentType, SupervisorError, TaskRefused
from sandbank_supervisor.runs import list_runs
from sandbank_supervisor.session import team
from support.models import MODELS, Call, ModelServer, turns
from support.programs import require
from support.waiting import eventually

MODEL = MODELS["anthropic"]
TYPES = {"shell": SubagentType(command='sh -c "$(cat)"')}


@pytest.fixture
def server(monkeypatch):
    require("bwrap")
    with ModelServer() as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        yield server


async def test_calls_with_one_key_share_one_task_and_other_keys_do_not():
    async with Session(["local"], subagents=TYPES) as session:
        calls = [session.task("echo $$", "shell", key=key) for key in "aab"]
        first, second, other = await asyncio.gather(*calls)
        later = await session.task("echo $$", "shell", key="a")
        with pytest.raises(TaskRefused, match="another prompt"):
            await session.task("echo other", "shell", key="a")
    assert first.result == second.result == later.result != other.result
    assert len(session.agents) == 2
    assert list_runs()[0].state == "finished"


async def test_a_suspended_task_goes_on_in_its_files_and_is_merged(tmp_path):
    (project := tmp_path / "project").mkdir()
    line = f"echo x >> f; [ $(wc -l < f) = 2 ] || {{ touch {tmp_path}/began; sleep 600; }}"
    line += "; echo finished"
    async with Session(["local"], subagents=TYPES) as session:
        call = asyncio.create_task(session.task(line, "shell", key="k", files=project, merge=True))
        await eventually((tmp_path / "began").exists)
        await session.suspend()
        assert (await call).error
    async with Session(["local"], subagents=TYPES, resume=session.id) as session:
        ended = await session.task(line, "shell", key="k", files=project, merge=True)
    assert (ended.subagent, ended.result, ended.error) == ("shell-1", "finished", None)
    assert (project / "f").read_text() == "x\nx\n"
    with pytest.raises(SupervisorError, match="nothing to resume"):
        await Session(["local"], resume=session.id).__aenter__()


async def test_a_restarted_command_finds_its_task_by_the_key(tmp_path):
    child = f"echo ran >> {tmp_path}/count; until [ -e {tmp_path}/go ]; do sleep 0.1; done; echo 42"
    command = f"""
        ask() {{ sandbank-agent task shell '{child}' --key k --raw; }}
        if [ -e {tmp_path}/count ]; then touch {tmp_path}/go; ask
        else ask & until [ -e {tmp_path}/count ]; do sleep 0.1; done; kill -9 $$; fi"""
    async with Session(["local"], subagents=TYPES) as session:
        lead = await session.spawn("lead", command, restarts=1)
        assert (await lead.wait(60)).summary.endswith("42")
    assert (tmp_path / "count").read_text() == "ran\n"


async def test_a_follow_up_continues_the_conversation_on_the_parents_newest_files(server):
    follow_up = Call("Task", prompt="Again.", resume="task-1")
    lead = [Call("Task", prompt="Help."), Call("Bash", command="echo lead >> f"), follow_up]
    helper = [Call("Bash", command="echo one > f"), "First."]
    helper += [Call("Bash", command="echo two >> f"), "Second."]
    server.script = turns({"Lead": [*lead, "Done."], "Help": helper})
    async with Session(["bubblewrap"]) as session:
        agent = await session.spawn("lead", model=MODEL, prompt="Lead.")
        assert (await agent.wait(60)).summary == "Done."
        with pytest.raises(TaskRefused, match="cannot resume 'task-1': you started no"):
            await session.task("Mine now.", model=MODEL, resume="task-1")
    assert (agent.files / "f").read_text().split() == ["one", "lead", "two"]
    first, _, second = server.last().results
    assert (first["result"], second["result"], second["subagent"]) == (
        "First.",
        "Second.",
        "task-1",
    )
    assert second["usage"] == first["usage"]
    assert "Again." in server.requests[-2].said


async def test_a_tasks_own_budget_stops_that_task_alone(server):
    server.script = turns({"": [Call("Bash", command="true"), "Done."]})
    async with Session(["bubblewrap"], max_cost=None, max_tokens=None) as session:
        stopped = await session.task("One.", model=MODEL, max_tokens=1, key="k")
        ended = await session.task("Two.", model=MODEL)
    assert "the Task's budget is spent" in stopped.error
    assert (ended.result, ended.error) == ("Done.", None)
    assert list_runs()[0].state == "finished"
    assert session.usage.tokens == stopped.usage.tokens + ended.usage.tokens


async def test_old_tasks_give_back_their_places_and_folders_and_are_still_found(monkeypatch):
    monkeypatch.setattr(team, "KEPT_AGENTS", 3)
    options = {"subagents": TYPES, "max_agents": None, "keep_task_folders": False}
    async with Session(["local"], **options) as session:
        first = await session.task("touch f; echo $$", "shell", key="first")
        folder = session.agents[0].files
        for _ in range(5):
            await session.task("true", "shell")
        listed = await session.task("sandbank-agent agents", "shell")
        assert [agent.name for agent in session.agents] == ["shell-5", "shell-6", "shell-7"]
        assert "shell-4" not in listed.result and "shell-5" in listed.result
        assert not folder.exists()
        assert (await session.task("touch f; echo $$", "shell", key="first")) == first
        again = await session.task("echo more", resume="shell-2")
        assert (again.subagent, again.result) == ("shell-2", "more")


async def test_a_keyed_task_whose_call_was_cancelled_keeps_its_files_and_the_run_open():
    line = "[ -e began ] && exec echo went on; touch began; sleep 600"
    options = {"subagents": TYPES, "keep_task_folders": False}
    async with Session(["local"], **options) as session:
        call = asyncio.create_task(session.task(line, "shell", key="k"))
        await eventually(lambda: any((each.files / "began").exists() for each in session.agents))
        call.cancel()  # As Ctrl-C does, before the session closes.
        await asyncio.wait([call])
    async with Session(["local"], resume=session.id, **options) as session:
        assert (await session.task(line, "shell", key="k")).result == "went on"


@pytest.mark.parametrize("delay", ["true", "until [ -e $T/ended ]; do sleep 0.1; done"])
async def test_a_resumed_command_gets_its_task_by_asking_the_same_again(tmp_path, delay):
    child = f"[ -e began ] && exec echo went on; touch began {tmp_path}/began; sleep 600"
    command = f"[ -e $T/began ] && {delay}; sandbank-agent task shell '{child}' --raw"
    spec = {"name": "lead", "command": command, "env": {"T": str(tmp_path)}}
    async with Session(["local"], subagents=TYPES) as session:
        await session.spawn(**spec)
        await eventually((tmp_path / "began").exists)
    async with Session(["local"], subagents=TYPES, resume=session.id) as session:
        session.on_activity(lambda each: each.type == "complete" and (tmp_path / "ended").touch())
        assert (await (await session.spawn(**spec)).wait(60)).summary == "went on"
    assert sorted(agent.name for agent in session.agents) == ["lead", "shell-1"]
    assert not session.unread

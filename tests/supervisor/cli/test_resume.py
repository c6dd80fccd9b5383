"""A supervisor is killed with SIGKILL, and another carries its run on."""

import contextlib
import json
import subprocess
import sys
import threading

import pytest

from sandbank_agent import Client
from sandbank_supervisor import Session, SupervisorError, WorkspaceSpec
from sandbank_supervisor.runs import list_runs
from support.clouds.e2b import E2B
from support.clouds.guard import loopback_only
from support.model_formats import INPUT_TOKENS
from support.models import MODELS, Call, ModelServer, turns
from support.postgres import PostgresProcess
from support.programs import require
from support.relay import RelayProcess, until

TEAM = """
[workspace]
name = "w"
[context]
phase = "seeded"
[[jobs]]
title = "one"
[subagents.helper]
command = "echo child > child.txt; sleep 600"
[agents.done]
command = '''
echo ran >> done.txt; sandbank-agent job run -- true
sandbank-agent context set phase changed; sandbank-agent send busy letter kept
sandbank-agent complete success first --result 7; touch completed; sleep 600'''
[agents.busy]
setup = "echo once >> setup.txt"
command = '''
if [ -e unsynced.txt ]; then sandbank-agent recv; sandbank-agent context get phase
else echo mine > unsynced.txt; sandbank-agent task helper go; fi'''
"""


@contextlib.contextmanager
def killed_afterwards(process):
    with process:
        try:
            yield
        finally:
            process.kill()


def written(sandbank, pattern):
    return until(lambda: list(sandbank.home.glob(f"runs/*/agents/{pattern}")), 40)[0]


def test_a_run_goes_on_under_another_provider_with_results_files_and_mail(sandbank, team):
    require("bwrap")
    team(TEAM)
    with killed_afterwards(sandbank.start("run")):
        until(written(sandbank, "helper-1/files/child.txt").read_text)
        written(sandbank, "done/files/completed")
        [run] = list_runs(sandbank.home)
        refused = sandbank("run", "--resume", run.id)
        assert refused.returncode == 1 and "still live" in refused.stderr

    assert "edits of busy, done, helper-1 were never merged" in sandbank("clean", "--all").stdout
    team(TEAM.replace('"w"', '"other"'))
    assert "began with the workspace w" in sandbank("run", "--resume", run.id).stderr
    team(TEAM, providers='["bubblewrap"]')
    project, sandbank.folder = sandbank.folder, sandbank.folder.parent
    resumed = sandbank("run", "--resume", run.id, "--json")
    assert resumed.returncode == 0, resumed.stderr
    report = json.loads(resumed.stdout)
    helper, done, busy = report["agents"]
    assert (helper["name"], helper["parent"], helper["status"]) == ("helper-1", "busy", "cancelled")
    assert "  helper-1: cancelled" in resumed.stderr
    assert (report["sessionId"], done["summary"], done["result"]) == (run.id, "first", 7)
    mail, phase = busy["summary"].splitlines()
    assert (json.loads(mail)[0]["payload"], phase) == ("kept", '"changed"')
    assert "Provider: bubblewrap" in resumed.stderr
    assert [job["state"] for job in report["jobs"]] == ["success"]

    sandbank("workspace", "apply", "w", project)
    assert {path.stem: path.read_text() for path in project.glob("*.txt")} == {
        "done": "ran\n",
        "setup": "once\n",
        "unsynced": "mine\n",
        "child": "child\n",
    }
    assert "was closed" in sandbank("run", "--resume", run.id).stderr
    assert "there is no run" in sandbank("run", "--resume", "../x").stderr


def test_a_model_goes_on_from_its_last_step_with_its_memory_and_budget(sandbank, team):
    require("bwrap")
    text = f"""
        [workspace]
        [subagents.slow]
        command = "sleep 600"
        [agents.lead]
        model = "{MODELS["anthropic"]}"
        prompt = "Work."
    """
    asked, killed = threading.Event(), threading.Event()

    def hang(_):
        asked.set()
        killed.wait(60)
        return "Never heard."

    task = Call("Task", description="d", prompt="p", subagent_type="slow", background=True)
    first = [Call("Bash", command="echo x >> f"), Call("Remember", text="Tabs, please."), task]
    with ModelServer(turns({"Work": [first, hang, Call("Bash", command="cat f"), "Done."]})) as api:
        team(text)
        with killed_afterwards(sandbank.start("run", env=api.env)):
            assert asked.wait(60)
        killed.set()
        [run] = list_runs(sandbank.home)
        team(text, providers='["bubblewrap"]')
        resumed = sandbank("run", "--resume", run.id, "--json", env=api.env)
    assert resumed.returncode == 0, resumed.stderr
    _, lead = json.loads(resumed.stdout)["agents"]
    assert (lead["summary"], lead["usage"]["input_tokens"]) == ("Done.", 3 * INPUT_TOKENS)
    assert f"In all: {3 * INPUT_TOKENS:,} tokens in" in resumed.stderr
    last = api.last()
    assert len(last.results) == 4 and last.results[-1]["stdout"].strip() == "x"
    assert "its supervisor died" in last.said and "Tabs, please." in last.system


FIRST = """
import asyncio, sys
from sandbank_supervisor import Session
from sandbank_supervisor.link import presence

async def main():
    presence.LOST_AFTER = 1
    async with Session(["local"], relay=sys.argv[1], admin_token=sys.argv[2]) as session:
        agent = await session.spawn("a", "sleep 600", max_messages=1)
        (agent.files / "f").write_text("file")
        await session.send("a", "letter", "kept")
        print(session.id, flush=True)
        await session.wait_all()

asyncio.run(main())
"""


async def test_an_agent_that_a_remote_relay_has_given_up_on_gets_its_mail(tmp_path, monkeypatch):
    monkeypatch.setenv("SANDBANK_HOME", str(tmp_path / "home"))
    token = "made-up-admin-token"
    with RelayProcess(tmp_path, SANDBANK_ADMIN_TOKEN=token) as relay:
        command = [sys.executable, "-c", FIRST, relay.url, token]
        with killed_afterwards(first := subprocess.Popen(command, stdout=subprocess.PIPE)):
            id = first.stdout.readline().decode().strip()
        with Client(url=relay.url, session_id=id, token=token) as admin:
            assert admin.wait_for("a", timeout=20).status == "failure"

        with pytest.raises(SupervisorError, match="began with the relay"):
            await Session(["local"], resume=id).__aenter__()
        async with Session(["local"], relay=relay.url, admin_token=token, resume=id) as session:
            assert session.resumed == ("a",)  # It closes without having spawned it.
        async with Session(["local"], relay=relay.url, admin_token=token, resume=id) as session:
            agent = await session.spawn("a", "cat f; sandbank-agent recv --raw")
            assert (await agent.wait(20)).summary == "filekept"


def killed_run(sandbank, pattern, env=None):
    with killed_afterwards(sandbank.start("run", env=env)):
        file = written(sandbank, pattern)
    [run] = list_runs(sandbank.home)
    return run, file


@pytest.mark.slow
async def test_a_run_in_postgresql_is_resumed_only_there_and_stays_open_till_synced(
    sandbank, team, monkeypatch
):
    team("""
        workspace.name = "w"
        agents.a.command = "echo work > f; sandbank-agent complete success ok; touch z; sleep 600"
    """)
    with PostgresProcess() as server:
        env = {"SANDBANK_WORKSPACE_URL": server.url()}
        run, _ = killed_run(sandbank, "a/files/z", env)
        terms = {"home": sandbank.home, "workspace": WorkspaceSpec("w"), "resume": run.id}
        with pytest.raises(SupervisorError, match="set SANDBANK_WORKSPACE_URL as it was"):
            await Session(["local"], **terms).__aenter__()
        monkeypatch.setenv("SANDBANK_WORKSPACE_URL", server.url())
        async with Session(["local"], **terms) as session:
            assert (await (await session.spawn("a", "false")).wait(20)).summary == "ok"
        assert sandbank("workspace", "apply", "w", env=env).returncode == 0
    assert (sandbank.folder / "f").read_text() == "work\n"


async def test_files_that_a_stale_state_does_not_know_of_are_kept(sandbank, team, caplog):
    team('agents.a.command = "touch work; sleep 600"')
    run, work = killed_run(sandbank, "a/files/work")
    (work.parents[1] / "state.json").write_text('{"name": "a"}')
    async with Session(["local"], home=sandbank.home, resume=run.id) as session:
        assert (await (await session.spawn("a", "test ! -e work")).wait(20)).status == "success"
    [kept] = run.folder.glob("agents/a/files-*/work")
    assert str(kept.parent) in caplog.text


async def test_resuming_ends_the_earlier_remote_sandbox_and_clean_finds_others(sandbank, team):
    team('agents.a.command = "echo up; sleep 600"', providers='["e2b"]')
    with E2B() as cloud, loopback_only(cloud.env):
        with killed_afterwards(sandbank.start("run", env=cloud.env)):
            until(written(sandbank, "a/output.log").read_text, 40)
        [run], [machine] = list_runs(sandbank.home), cloud.machines.values()
        other = cloud.create(dict(machine.labels), 60, templateID="base")
        async with Session(["local"], home=sandbank.home, resume=run.id):
            assert list(cloud.machines) == [other.id]
        assert f"Removed e2b sandbox {other.id}" in sandbank("clean", env=cloud.env).stdout
        assert not cloud.machines

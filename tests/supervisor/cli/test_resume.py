"""A supervisor is killed with SIGKILL, and another carries its run on."""

import contextlib
import json
import sqlite3
import subprocess
import sys
import threading

import pytest

from sandbank_agent import Client
from sandbank_supervisor import Session, SupervisorError
from sandbank_supervisor.runs import list_runs
from support.clouds.e2b import E2B
from support.clouds.guard import loopback_only
from support.embedded import embedded
from support.model_formats import INPUT_TOKENS
from support.models import MODELS, Call, ModelServer, turns
from support.postgres import PostgresProcess
from support.programs import require
from support.relay import until, with_constants
from support.wire import ADMIN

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
ENDLESS_GRACE = with_constants({"sandbank_supervisor.session.lifecycle.GRACE": 600}, "")
"""Keeps an agent that has completed running, with its edits unmerged, until the test kills it."""


def test_a_run_goes_on_under_another_provider_with_results_files_and_mail(sandbank, team):
    require("bwrap")
    team(TEAM)
    with sandbank.killed_afterwards(first=ENDLESS_GRACE):
        until(sandbank.written("helper-1/files/child.txt").read_text)
        sandbank.written("done/files/completed")
        [run] = list_runs(sandbank.home)
        refused = sandbank.here("run", "--resume", run.id)
        assert refused.returncode == 1 and "still live" in refused.stderr

    assert (
        "edits of busy, done, helper-1 were never merged" in sandbank.here("clean", "--all").stdout
    )
    team(TEAM.replace('"w"', '"other"'))
    assert "began with the workspace w" in sandbank.here("run", "--resume", run.id).stderr
    team(TEAM, providers='["bubblewrap"]')
    with contextlib.closing(sqlite3.connect(run.folder / "relay.db")) as store, store:
        store.execute("UPDATE sessions SET used = used - 8 * 86400000")  # eight days pass
        store.execute("UPDATE journal SET at = at - 8 * 86400000")
    project, sandbank.folder = sandbank.folder, sandbank.folder.parent
    resumed = sandbank.here(
        "run", "--resume", run.id, "--json", env={"SANDBANK_SESSION_TTL": "0.01"}
    )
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

    sandbank.here("workspace", "apply", "w", project)
    assert {path.stem: path.read_text() for path in project.glob("*.txt")} == {
        "done": "ran\n",
        "setup": "once\n",
        "unsynced": "mine\n",
        "child": "child\n",
    }
    assert "nothing to resume" in sandbank.here("run", "--resume", run.id).stderr
    assert "there is no run" in sandbank.here("run", "--resume", "../x").stderr


def test_a_model_goes_on_from_its_last_step_with_its_memory_and_budget(sandbank, team):
    require("bwrap")
    text = f"""
        [workspace]
        [subagents.slow]
        command = "touch began; until [ -e go ]; do sleep 0.05; done; echo went on"
        [agents.lead]
        model = "{MODELS["anthropic"]}"
        prompt = "Work."
    """
    asked, killed = threading.Event(), threading.Event()

    def hang(_):
        asked.set()
        killed.wait(60)
        return "Never heard."

    def wait_for_the_task(_):
        """The Task ends only now, or its result could arrive before the model waits for it."""
        began.with_name("go").touch()
        return [Call("Bash", command="cat f"), Call("Wait", timeout=60)]

    task = Call("Task", description="d", prompt="p", subagent_type="slow", background=True)
    first = [Call("Bash", command="echo x >> f"), Call("Remember", text="Tabs, please."), task]
    with ModelServer(turns({"Work": [first, hang, wait_for_the_task, "Done."]})) as api:
        team(text)
        with sandbank.killed_afterwards(env=api.env):
            assert asked.wait(60)
            began = sandbank.written("slow-1/files/began")
        killed.set()
        [run] = list_runs(sandbank.home)
        team(text, providers='["bubblewrap"]')
        resumed = sandbank.here("run", "--resume", run.id, "--json", env=api.env)
    assert resumed.returncode == 0, resumed.stderr
    _, lead = json.loads(resumed.stdout)["agents"]
    assert (lead["summary"], lead["usage"]["input_tokens"]) == ("Done.", 3 * INPUT_TOKENS)
    assert f"In all: {3 * INPUT_TOKENS:,} tokens in" in resumed.stderr
    last = api.last()
    assert len(last.results) == 5 and last.results[-2]["stdout"].strip() == "x"
    assert json.dumps(last.items).count("went on") == 1 and "Tabs, please." in last.system


FIRST = """
import asyncio, sys
from sandbank_supervisor import Session
from sandbank_supervisor.session import link

async def main():
    link.LOST_AFTER = 1
    async with Session(["local"], relay=sys.argv[1], admin_token=sys.argv[2]) as session:
        agent = await session.spawn("a", "sleep 600", max_messages=1)
        (agent.files / "f").write_text("file")
        await session.send("a", "letter", "kept")
        print(session.id, flush=True)
        await session.wait_all()

asyncio.run(main())
"""


async def test_an_agent_that_a_remote_relay_has_given_up_on_gets_its_mail(
    tmp_path, monkeypatch, count_silence
):
    monkeypatch.setenv("SANDBANK_HOME", str(tmp_path / "home"))
    with embedded(tmp_path, f"sqlite:///{tmp_path}/relay.db") as relay:
        command = [sys.executable, "-c", FIRST, relay.url, ADMIN]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as first:
            id = first.stdout.readline().strip()
            first.kill()
        count_silence()
        until(lambda: not list_runs()[0].live)
        with Client(url=relay.url, session_id=id, token=ADMIN) as admin:
            assert admin.wait_for("a", timeout=60).status == "failure"

        with pytest.raises(SupervisorError, match="began with the relay"):
            await Session(["local"], resume=id).__aenter__()
        async with Session(["local"], relay=relay.url, admin_token=ADMIN, resume=id) as session:
            assert session.resumed == ("a",)  # It closes without having spawned it.
        async with Session(["local"], relay=relay.url, admin_token=ADMIN, resume=id) as session:
            agent = await session.spawn("a", "cat f; sandbank-agent recv --raw")
            assert (await agent.wait(20)).summary == "filekept"


def test_a_run_in_postgresql_is_resumed_only_there_and_keeps_every_file(sandbank, team, caplog):
    team("""
        workspace.name = "w"
        agents.a.command = "echo work > f; sandbank-agent complete success ok; touch z; sleep 600"
        agents.stale.command = "touch work; sleep 600"
    """)
    with PostgresProcess() as server:
        env = {"SANDBANK_WORKSPACE_URL": server.url()}
        with sandbank.killed_afterwards(env=env, first=ENDLESS_GRACE):
            sandbank.written("a/files/z")
            work = sandbank.written("stale/files/work")
        [run] = list_runs(sandbank.home)
        (work.parents[1] / "state.json").write_text('{"name": "stale"}')
        team("""
            workspace.name = "w"
            agents.a.command = "false"
            agents.stale.command = "test ! -e work"
        """)
        assert "URL as it was" in sandbank.here("run", "--resume", run.id).stderr
        assert "Deleted 0" in sandbank.here("workspace", "prune", "w", "current", env=env).stdout
        resumed = sandbank.here("run", "--resume", run.id, env=env)
        assert resumed.returncode == 0, resumed.stderr
        assert sandbank.here("workspace", "apply", "w", env=env).returncode == 0
    assert (sandbank.folder / "f").read_text() == "work\n"
    [kept] = run.folder.glob("agents/stale/files-*/work")
    assert str(kept.parent) in caplog.text


def test_a_remote_sandbox_gives_up_its_edits_and_ends(sandbank, team, caplog):
    for name in ("kept", "removed"):
        (sandbank.folder / name).touch()
    command = "rm removed; echo edit > new; echo up; sleep 600"
    agents = "".join(f'agents.{name}.command = "{command}"\n' for name in ("a", "expired"))
    team(agents, providers='["e2b"]')
    with E2B() as cloud, loopback_only(cloud.env):
        with sandbank.killed_afterwards(env=cloud.env):
            for name in ("a", "expired"):
                until(sandbank.written(f"{name}/output.log").read_text, 40)
        [run] = list_runs(sandbank.home)
        _, expired = json.loads((run.folder / "agents/expired/state.json").read_text())["sandbox"]
        other = cloud.create(dict(cloud.machines[expired].labels), 60, templateID="base")
        cloud.remove(expired)
        team(agents.replace(command, "echo *"))
        resumed = sandbank.here("run", "--resume", run.id, "--json", env=cloud.env)
        listings = [agent["summary"] for agent in json.loads(resumed.stdout)["agents"]]
        assert listings == ["kept new team.toml", "kept removed team.toml"]
        assert "'expired' continues without its latest edits" in caplog.text
        assert list(cloud.machines) == [other.id]
        assert f"Removed e2b sandbox {other.id}" in sandbank.here("clean", env=cloud.env).stdout
        assert not cloud.machines


def test_a_resumed_run_keeps_the_prompt_from_its_command_line(sandbank, team):
    team('agents.a.command = "[ -e began ] && exec cat; touch began; sleep 600"')
    with sandbank.killed_afterwards("--prompt", "Mend it"):
        sandbank.written("a/files/began")
    [run] = list_runs(sandbank.home)
    assert sandbank.here("run", "--resume", run.id, "--prompt", "Other").returncode == 2
    done = sandbank.here("run", "--resume", run.id, "--json")
    assert json.loads(done.stdout)["agents"][0]["summary"] == "Mend it"


def test_a_resumed_agent_keeps_its_dependencies_although_an_input_changed(sandbank, team):
    require("bwrap")
    text = """
        [prepare]
        command = "mkdir deps && cp lock deps && cd deps && seq 150 | xargs touch"
        inputs = ["lock"]
        [agents.a]
        command = '''
        [ -e began ] && exec cat deps/lock deps/own
        echo installed > deps/own; touch began; sleep 600'''
    """
    team(text, providers='["bubblewrap"]')
    (sandbank.folder / "lock").write_text("first ")
    with sandbank.killed_afterwards():
        sandbank.written("a/files/began")
    (sandbank.folder / "lock").write_text("second ")
    assert "prepared" not in sandbank.here("clean").stdout

    [run] = list_runs(sandbank.home)
    done = sandbank.here("run", "--resume", run.id, "--json")
    assert json.loads(done.stdout)["agents"][0]["summary"] == "first installed"
    assert (
        f"Removed the prepared dependencies of {sandbank.folder}" in sandbank.here("clean").stdout
    )

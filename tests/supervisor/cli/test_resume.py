"""A supervisor is killed with SIGKILL, and another carries its run on."""

import contextlib
import json
import subprocess
import sys
import threading

import pytest

from sandbank_agent import Client
from sandbank_supervisor import Session, SupervisorError
from sandbank_supervisor.runs import list_runs
from support.model_formats import INPUT_TOKENS
from support.models import MODELS, Call, ModelServer, turns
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

    team(TEAM.replace('"w"', '"other"'))
    assert "began with the workspace w" in sandbank("run", "--resume", run.id).stderr
    team(TEAM, providers='["bubblewrap"]')
    project, sandbank.folder = sandbank.folder, sandbank.folder.parent
    resumed = sandbank("run", "--resume", run.id, "--json")
    assert resumed.returncode == 0, resumed.stderr
    report = json.loads(resumed.stdout)
    done, busy = report["agents"]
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
    [lead] = json.loads(resumed.stdout)["agents"]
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

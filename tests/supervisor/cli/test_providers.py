"""Providers, as `doctor`, `clean` and `run` show them."""

import asyncio
import json
import os
import signal

import pytest

from sandbank_supervisor import Session
from sandbank_supervisor.sandboxes import UnsupportedOption, provider_named, provider_names
from support.programs import require


def test_doctor_says_what_works_and_how_to_mend_the_rest(sandbank, tmp_path):
    bare = {"PATH": str(tmp_path)}
    report = json.loads(sandbank("doctor", "--json", env=bare).stdout)
    assert [row["name"] for row in report["providers"]] == provider_names()
    rows = {row["name"]: row for part in report.values() for row in part}
    assert all(row["usable"] == (row["reason"] is None) for row in rows.values())
    assert rows["local"]["capabilities"] == [
        "exec.stream",
        "port.expose",
        "port.forward",
        "terminal",
    ]
    assert rows["agents"]["usable"]
    assert "set E2B_API_KEY" in rows["e2b"]["reason"]
    assert "apt-get install ripgrep" in rows["rg"]["reason"]
    assert not rows["bubblewrap"]["usable"] and not rows["docker"]["usable"]
    shown = sandbank("doctor", env=bare)
    assert shown.returncode == 0
    assert "ok  local" in shown.stdout and "no  git" in shown.stdout


async def test_clean_leaves_the_sandboxes_of_another_home(sandbank, tmp_path):
    ours, theirs = (provider_named("local", home=h) for h in (sandbank.home, tmp_path / "other"))
    dead, foreign = await ours.create(), await theirs.create()
    for sandbox in (dead, foreign):
        keeper = int((await sandbox.exec("echo $PPID")).stdout)
        os.kill(keeper, signal.SIGKILL)
    while "running" in (await dead.state(), await foreign.state()):
        await asyncio.sleep(0.01)
    assert sandbank("clean").stdout == f"Removed local sandbox {dead.id}\nRemoved 0 runs.\n"
    assert len(await theirs.list()) == 1


def test_a_run_says_which_agent_goes_elsewhere_and_why(sandbank, team):
    require("bwrap")
    agents = """
        agents.open = { command = "true", image = { docker = "python:3.12" } }
        agents.shut = { command = "true", network = false }
    """
    team(agents, providers='["local", "bubblewrap"]')
    run = sandbank("run", "team.toml")
    assert run.returncode == 0
    assert "shut runs on bubblewrap; not local: isolates nothing, so it cannot" in run.stderr
    assert "open runs on" not in run.stderr


async def test_the_agent_that_fits_no_provider_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("SANDBANK_HOME", str(tmp_path))
    async with Session(["local"]) as session:
        with pytest.raises(UnsupportedOption, match=r"agent 'fussy', none .*\n  local: .*`image`"):
            await session.spawn("fussy", "true", image="debian")

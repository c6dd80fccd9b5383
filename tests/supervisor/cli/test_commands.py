"""`sandbank init`, `clean` and `--version`."""

import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from sandbank_supervisor.runs import list_runs
from support.command import finish
from support.processes import marked
from support.relay import until


def test_version(sandbank):
    assert sandbank("--version").stdout == f"sandbank {version('sandbank')}\n"


def test_starting_the_command_imports_nothing_heavy():
    code = "import sys, sandbank_supervisor.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"pydantic", "starlette", "uvicorn", "websockets"} & set(loaded) == set()


def test_init_writes_a_team_that_works(sandbank):
    assert "sandbank run 'new/my team/team.toml'" in sandbank("init", "new/my team").stdout
    run = sandbank("run", "new/my team", "--json")
    assert run.returncode == 0, run.stderr
    assert json.loads(run.stdout)["agents"][0]["result"] == {"words": 13}
    assert "nobody acknowledged" not in run.stderr


def test_init_writes_nothing_if_one_file_is_there(sandbank):
    (sandbank.folder / "worker.py").write_text("mine")
    refused = sandbank("init")
    assert refused.returncode == 1
    assert "worker.py" in refused.stderr
    assert {path.name: path.read_text() for path in sandbank.folder.iterdir()} == {
        "worker.py": "mine"
    }


def test_clean_removes_ended_runs_by_age_and_never_a_live_one(sandbank, team, live_run):
    team('agents.a.command = "true"')
    ended = Path(json.loads(sandbank("run", "--json").stdout)["agents"][0]["log"])

    assert "Removed 0 runs. Kept 1 live run and 1 newer run" in sandbank("clean").stdout
    assert "Would remove 1 run." in sandbank("clean", "--all", "--dry-run").stdout
    assert ended.exists()
    assert "Removed 1 run. Kept 1 live run." in sandbank("clean", "--older-than", "0s").stdout
    assert not ended.exists()
    assert "Removed 0 runs." in sandbank("clean", "--all").stdout

    live_run.terminate()
    assert "finished" in Path(json.loads(finish(live_run).stdout)["agents"][0]["log"]).read_text()


def test_clean_keeps_a_run_that_began_long_ago_and_has_only_just_stopped(sandbank, live_run):
    live_run.terminate()
    finish(live_run)
    [record] = sandbank.home.glob("runs/*/run.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"started": "2020-01-01T00:00Z"}))
    assert "Removed 0 runs." in sandbank.here("clean").stdout
    for path in record.parent.iterdir():
        os.utime(path, (0, 0))
    assert "Removed 1 run." in sandbank.here("clean").stdout


def test_clean_removes_what_a_killed_run_left(sandbank, live_run):
    live_run.kill()
    live_run.wait()
    until(lambda: not marked(str(sandbank.home)))  # A git process may still be writing there.
    until(lambda: not list_runs(sandbank.home)[0].live)
    assert "Removed 1 run." in sandbank("clean", "--all").stdout
    assert list(sandbank.home.glob("runs/*")) == []


def test_clean_with_no_runs_and_with_a_bad_age(sandbank):
    assert sandbank("clean").stdout == "Removed 0 runs.\n"
    refused = sandbank("clean", "--older-than", "7")
    assert refused.returncode == 2
    assert "such as 30m, 12h or 7d" in refused.stderr


def test_an_error_of_the_system_is_a_message_and_not_a_traceback(sandbank):
    done = sandbank("run", "x" * 300)
    assert done.returncode == 1 and "File name too long" in done.stderr
    assert "Traceback" not in done.stderr

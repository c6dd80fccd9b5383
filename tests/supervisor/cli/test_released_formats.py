"""What an earlier release stored opens whole.

killed-run-format-1.tar.gz has a project and the data folder of its run, which commit cbff8c1 began
and SIGKILL ended. At that moment `done` had completed but not synced, `busy` had unread mail and a
Task in flight, and `model` had made three tool calls, one of them a Task in the background. Only
the folder's own path was changed, to ROOT.
"""

import json
import tarfile
from pathlib import Path

from sandbank_supervisor.runs import list_runs
from support.models import Call, ModelServer, turns

SAMPLE = Path(__file__).with_name("killed-run-format-1.tar.gz")


def test_a_run_that_was_killed_under_format_1_resumes(sandbank, tmp_path):
    with tarfile.open(SAMPLE) as sample:
        sample.extractall(tmp_path, filter="data")
    for record in sandbank.home.glob("runs/**/*.json"):
        record.write_text(record.read_text().replace("ROOT", str(tmp_path)))
    [run] = list_runs(sandbank.home)

    script = turns({"Work": [Call("Bash", command="cat model.txt"), "Done."]})
    with ModelServer(script) as api:
        resumed = sandbank.here("run", "--resume", run.id, "--json", env=api.env)

    assert resumed.returncode == 0, resumed.stderr
    report = json.loads(resumed.stdout)
    agents = {agent["name"]: agent for agent in report["agents"]}
    assert (agents["done"]["summary"], agents["done"]["result"]) == ("first", 7)
    assert agents["busy"]["summary"].split() == ["kept", '"changed"']
    assert agents["model"]["summary"] == "Done."
    assert [job["state"] for job in report["jobs"]] == ["success"]
    last = api.last()
    assert last.results[-1]["stdout"].strip() == "x"
    assert "helper-2" in last.said and "Tabs, please." in last.system
    sandbank.here("workspace", "apply", "w", sandbank.folder)
    assert {path.stem: path.read_text() for path in sandbank.folder.glob("*.txt")} == {
        "notes": "one\n",
        "done": "ran\n",
        "setup": "once\n",
        "unsynced": "mine\n",
        "model": "x\n",
        "helper-1": "child\n",
        "helper-2": "child\n",
    }

"""Claude Code goes on with its session after its supervisor was killed."""

import json
import threading

from sandbank_supervisor.runs import list_runs
from support.command import Sandbank
from support.models import Call
from support.relay import until

TEAM = """
providers = ["{}"]
agents.coder = {{ runner = "claude-code", model = "claude-sonnet-4-6", prompt = "Count otters." }}
"""


def test_it_goes_on_from_its_last_step_under_another_provider(server, tmp_path):
    sandbank, killed = Sandbank(tmp_path), threading.Event()
    replies = [Call("Bash", command="echo $((6 * 7))-otters | tee -a count")]
    server.script = lambda _: replies.pop() if replies else killed.wait(90) and "Done."
    (team := sandbank.folder / "team.toml").write_text(TEAM.format("bubblewrap"))
    with sandbank.start("run") as process:
        try:
            until(lambda: len(server.requests) == 2, 60)
            [run] = list_runs(sandbank.home)
            record = run.folder / "agents/coder/claude-session.jsonl"
            until(lambda: record.exists() and "42-otters" in record.read_text())
        finally:
            process.kill()
    killed.set()
    with record.open("a") as file:
        file.write('{"half": ')
    team.write_text(TEAM.format("local"))
    resumed = sandbank.here("run", "--resume", run.id, "--json")
    [coder] = json.loads(resumed.stdout)["agents"]
    assert (coder["status"], coder["summary"]) == ("success", "Done.")
    said = json.dumps(server.requests[-1].body["messages"])
    assert said.index("Count otters.") < said.index("42-otters") < said.index("You were stopped")
    assert (run.folder / "agents/coder/files/count").read_text() == "42-otters\n"
    assert all(map(json.loads, record.read_text().splitlines()))
    assert not list(tmp_path.rglob(".sandbank-session"))

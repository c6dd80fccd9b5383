"""What `sandbank run` shows of sub-agents, what they spend, and what they ask."""

import fcntl
import json
import os
import pty
import re
import select
import termios

from support.command import finish
from support.models import MODELS, Call, ModelServer, turns

LEAD = f'[agents.lead]\nmodel = "{MODELS["anthropic"]}"\nprompt = "Lead."\n'


def test_a_failed_child_is_shown_but_does_not_fail_the_run(sandbank, team):
    team("""
        agents.lead.command = "sandbank-agent task sh 'exit 3' || true"
        agents.other.command = "true"
        subagents.sh.command = "sh"
    """)
    run = sandbank("run", "--json", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert run.returncode == 0, run.stderr
    child = json.loads(run.stdout)["agents"][-1]
    assert (child["name"], child["parent"], child["status"]) == ("sh-1", "lead", "failure")
    assert re.findall(r"^( *[\w-]+): \w+ \(sent", run.stderr, re.M) == ["lead", "  sh-1", "other"]
    assert "pydantic_ai" not in run.stderr


def test_a_spent_budget_ends_the_tree_and_the_summary_has_the_bill(sandbank, team):
    team(f"{LEAD}[subagents.look]\n[limits]\nmax_tokens = 1")
    delegate = Call("Task", description="look", prompt="Look.", subagent_type="look")
    with ModelServer(turns({"Lead.": [["So far so good.", delegate]]})) as server:
        run = sandbank.here("run", env=server.env)
    assert run.returncode == 1
    assert len(server.requests) == 1
    assert re.search(r"lead: failure \(.* tokens in, \d+ out, \$0\.\d+\)", run.stdout)
    assert "max_tokens allows 1\n    So far so good." in run.stdout
    assert "look-1" not in run.stdout


def test_the_person_at_the_terminal_approves_a_childs_call(sandbank, team):
    team(f'{LEAD}policy.require_approval = [{{ tool = "Bash" }}]\n[subagents.make]')
    delegate = Call("Task", description="make", prompt="Make.", subagent_type="make")
    touch = Call("Bash", command="touch made", description="make it")
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (30, 120))
    with ModelServer(turns({"Lead.": [delegate, "Led."], "Make.": [touch, "Made."]})) as server:
        process = sandbank.start(
            *("run", "--json"),
            env={**server.env, "TERM": "xterm"},
            stdin=theirs,
            stderr=theirs,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        try:
            shown = b""
            while b"Allow? [y/N]" not in shown:
                assert select.select([ours], [], [], 60)[0], shown
                shown += os.read(ours, 4096)
            os.write(ours, b"y\n")
            while b"files and logs stay" not in shown:
                assert select.select([ours], [], [], 60)[0], shown
                shown += os.read(ours, 4096)
        finally:
            run = finish(process, 30)
            os.close(ours)
            os.close(theirs)
    lead, child = json.loads(run.stdout)["agents"]
    assert b"make-1 wants to call Bash" in shown
    assert os.listdir(lead["files"]).count("made") == 1
    assert child["usage"]["input_tokens"] > 0

"""A run is stopped cleanly, or left to itself, and is taken up again."""

import json
import signal
import subprocess
import sys
import threading

import pytest

from sandbank_supervisor.runs import list_runs
from support.command import ROOT, environment, finish
from support.model_formats import INPUT_TOKENS, OUTPUT_TOKENS
from support.models import MODELS, Call, Failure, ModelServer, turns
from support.programs import require
from support.relay import until

MODEL = MODELS["anthropic"]


def run_state(sandbank):
    return json.loads(sandbank.here("sessions", "--json").stdout)["runState"]


class Hang:
    """A reply that does not come until the supervisor has gone."""

    def __init__(self):
        self.asked, self.released = threading.Event(), threading.Event()

    def __call__(self, _):
        self.asked.set()
        self.released.wait(60)
        return "Never heard."

    def stop(self, process, number=signal.SIGTERM):
        try:
            assert self.asked.wait(60)
            process.send_signal(number)
        finally:
            ended = finish(process)
            self.released.set()
        return ended


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_after_a_signal_agents_go_on_with_their_mail_and_job(sandbank, team, number):
    team("""
        jobs = [{title = "one", max_attempts = 1}]
        agents.done.command = "echo ran >> count; sandbank-agent send busy letter kept"
        agents.busy.command = '''
        [ -e began ] && sandbank-agent job run -- true && exec sandbank-agent recv --raw
        sandbank-agent job run -- sh -c "touch began; sleep 600"'''
    """)
    process = sandbank.start("run")
    sandbank.written("busy/files/began")
    until(lambda: "success" in sandbank.here("agents").stdout, 40)
    process.send_signal(number)
    stopped = finish(process)
    [run] = list_runs(sandbank.home)
    assert stopped.returncode == 1 and f"sandbank run --resume {run.id}" in stopped.stdout
    assert run_state(sandbank) == "resumable"

    resumed = sandbank.here("run", "--resume", run.id, "--json")
    assert resumed.returncode == 0, resumed.stderr
    results = json.loads(resumed.stdout)
    assert [agent["summary"][-4:] for agent in results["agents"]] == ["OK", "kept"]
    assert [(job["state"], job["attempt"]) for job in results["jobs"]] == [("success", 1)]
    assert (run.folder / "agents/done/files/count").read_text() == "ran\n"
    assert run_state(sandbank) == "finished"
    assert "finished" in sandbank.here("sessions").stdout


def test_retry_failed_continues_a_conversation_after_an_outage(sandbank, team):
    require("bwrap")
    team(
        f"""
        agents.lead = {{model = "{MODEL}", prompt = "Work."}}
        agents.next = {{command = "cat f", after = ["lead"]}}
        """,
        providers='["bubblewrap"]',
    )
    replies = [Call("Bash", command="echo x >> f"), Failure(403, "Try later."), "Done."]
    with ModelServer(turns({"Work": replies})) as api:
        assert "--retry-failed" in sandbank.here("run", env=api.env).stdout
        [run] = list_runs(sandbank.home)
        assert run_state(sandbank) == "failed"
        assert "--retry-failed" in sandbank.here("run", "--resume", run.id, env=api.env).stderr
        again = sandbank.here("run", "--resume", run.id, "--retry-failed", "--json", env=api.env)
    assert again.returncode == 0, again.stderr
    assert [agent["summary"] for agent in json.loads(again.stdout)["agents"]] == ["Done.", "x"]
    assert len(api.last().results) == 1


def test_a_run_that_has_spent_its_budget_goes_on_with_a_larger_one(sandbank, team):
    require("bwrap")
    text = f'agents.lead = {{model = "{MODEL}", prompt = "Work."}}\nlimits.max_tokens = '
    team(text + "1", providers='["bubblewrap"]')
    with ModelServer(turns({"Work": [Call("Bash", command="true"), "Done."]})) as api:
        assert "budget is spent" in sandbank.here("run", env=api.env).stdout
        [run] = list_runs(sandbank.home)
        team(text + '"none"', providers='["bubblewrap"]')
        resumed = sandbank.here("run", "--resume", run.id, env=api.env)
    assert resumed.returncode == 0, resumed.stdout + resumed.stderr
    assert len(api.requests) == 2
    shown = json.loads(sandbank.here("agents", "--json").stdout)["tokens"]
    assert shown == 2 * (INPUT_TOKENS + OUTPUT_TOKENS)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_task_in_flight_goes_on_and_its_parent_gets_the_result_once(sandbank, team, number):
    require("bwrap")
    team(f'agents.lead = {{model = "{MODEL}", prompt = "Lead."}}', providers='["bubblewrap"]')
    hang = Hang()
    script = {
        "Lead": [Call("Task", prompt="Help."), Call("Bash", command="cat f"), "Done."],
        "Help": [
            Call("Bash", command="echo x >> f"),
            hang,
            Call("Bash", command="echo y >> f"),
            "Helped.",
        ],
    }
    with ModelServer(turns(script)) as api:
        hang.stop(sandbank.start("run", env=api.env), number)
        [run] = list_runs(sandbank.home)
        resumed = sandbank.here("run", "--resume", run.id, "--json", env=api.env)
    assert resumed.returncode == 0, resumed.stderr
    agents = json.loads(resumed.stdout)["agents"]
    assert {each["name"]: each["summary"] for each in agents} == {
        "lead": "Done.",
        "task-1": "Helped.",
    }
    last = api.last()
    assert json.dumps(last.items).count("Helped.") == 1
    assert last.results[-1]["stdout"].split() == ["x", "y"]


SERVICE = """
import asyncio, sys
from sandbank_supervisor import Session
from sandbank_supervisor.runs import list_runs

async def main():
    earlier = [run.id for run in list_runs() if run.state == "resumable"]
    async with Session(["bubblewrap"], resume=earlier[-1] if earlier else None) as session:
        print((await session.task("Work.", model=sys.argv[1], key="order-1")).result)

asyncio.run(main())
"""


def test_a_service_that_is_started_again_gets_its_task_without_repeating_a_request(sandbank):
    require("bwrap")
    hang = Hang()
    replies = [Call("Bash", command="echo x >> f"), hang, Call("Bash", command="cat f"), "Done."]
    with ModelServer(turns({"Work": replies})) as api:

        def start():
            command, env = [sys.executable, "-c", SERVICE, MODEL], environment(sandbank.home)
            return subprocess.Popen(command, env=env | api.env, stdout=subprocess.PIPE, text=True)

        hang.stop(start())
        assert finish(start()).stdout == "Done.\n"
    assert [len(request.results) for request in api.requests] == [0, 1, 1, 2]
    assert api.last().results[-1]["stdout"].strip() == "x"


def test_a_detached_run_outlasts_attach_and_hands_it_the_summary(sandbank, team):
    team('agents.a.command = "echo up; sandbank-agent recv --wait 600 --raw; exit 3"')
    started = sandbank("run", "--detach")
    [run] = list_runs(sandbank.home)
    try:
        assert (started.returncode, started.stdout) == (0, f"{run.id}\n")
        with sandbank.start("attach") as leaving:
            assert any("a: " in line for line in leaving.stderr)
            leaving.send_signal(signal.SIGINT)
            assert "The run continues" in finish(leaving).stderr
        assert run.live
        staying = sandbank.start("attach", run.id, "--json")
        assert any("a: " in line for line in staying.stderr)
    finally:
        sandbank.here("send", run.id, "a", "word", "bye")
    ended = finish(staying)
    assert ended.returncode == 1
    assert json.loads(ended.stdout)["agents"][0]["summary"].endswith("up\nbye")
    assert "a: failure" in sandbank.here("attach").stdout
    assert sandbank.here("logs", "a").stdout.startswith("up\nbye")
    assert "a: failure" in (run.folder / "supervisor.log").read_text()


SLOW_REGISTRATION = """
import asyncio
from sandbank_supervisor.session.link import Link

async def register(*arguments, register=Link.register):
    await asyncio.sleep(0.5)
    await register(*arguments)

Link.register = register
"""


def test_an_agent_can_get_mail_as_soon_as_detach_returns(sandbank, team):
    team('agents.a.command = "sandbank-agent recv --wait 30 --raw"')
    id = finish(sandbank.start("run", "--detach", first=SLOW_REGISTRATION)).stdout.strip()
    sent = sandbank.here("send", id, "a", "word", "hello")
    assert sent.returncode == 0, sent.stderr
    assert "hello" in sandbank.here("attach", id).stdout


def test_a_detached_run_that_cannot_start_says_why(sandbank, team):
    team('agents.a = {command = "true", secrets = ["OPENAI_API_KEY"]}', providers='["bubblewrap"]')
    refused = sandbank("run", "--detach")
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "OPENAI_API_KEY" in refused.stderr


def test_a_retried_agent_gets_its_restarts_again(sandbank, team):
    team('agents.a = {command = "echo ran >> count; exit 1", restarts = 1}')
    sandbank.here("run")
    [run] = list_runs(sandbank.home)
    sandbank.here("run", "--resume", run.id, "--retry-failed")
    assert (run.folder / "agents/a/files/count").read_text() == "ran\n" * 4


def test_a_refused_key_ends_the_run_without_its_check(sandbank, team):
    require("bwrap")
    text = f'check = "exit 1"\nagents.lead = {{model = "{MODEL}", prompt = "Work."}}'
    team(text, providers='["bubblewrap"]')
    with ModelServer() as api:
        done = sandbank.here("run", env=api.env | {"ANTHROPIC_API_KEY": "made-up-wrong-key"})
    assert done.returncode == 1 and "refused the key in ANTHROPIC_API_KEY" in done.stdout
    assert "status_code" not in done.stdout and "merged work did not run" in done.stdout


def test_a_model_without_a_price_is_told_its_limit_once(sandbank, team, caplog):
    require("bwrap")
    team('agents.lead = {model = "openai-chat:local", prompt = "Work."}', '["bubblewrap"]')
    with ModelServer(turns({"Work": [Call("Bash", command="true"), "Done."]})) as api:
        assert sandbank.here("run", env=api.env).returncode == 0
    [warning] = [text for text in caplog.messages if "max_cost does not limit" in text]
    assert "10,000,000 tokens, unless you set max_tokens" in warning


def test_the_first_guides_worker_ignores_the_notice_about_a_failed_lead(sandbank, team):
    guide = (ROOT / "docs/guides/first-team.md").read_text()
    worker = guide.partition('title="worker.py"\n')[2].partition("```")[0]
    (sandbank.folder / "worker.py").write_text(worker)
    text = """
        agents.lead.command = "sandbank-agent ask wroker square 12"
        agents.worker = {command = "python3 worker.py", restarts = 1, daemon = true}
    """
    team(text)
    assert sandbank.here("run").returncode == 1
    [run] = list_runs(sandbank.home)
    team(text.replace("wroker", "worker"))
    again = sandbank.here("run", "--resume", run.id, "--retry-failed")
    assert again.returncode == 0 and "144" in again.stdout, again.stdout
    assert "TypeError" not in sandbank.here("logs").stdout

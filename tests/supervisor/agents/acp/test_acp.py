"""What every ACP agent gets, tried on the small one in `support.acp_agent`."""

import asyncio
import json
import os
import shutil
import socket
import sys
import threading

import pytest

from sandbank_supervisor import Session, SubagentType, run_agent
from sandbank_supervisor.agents import Person, Policy
from sandbank_supervisor.redaction import Redactor
from sandbank_supervisor.runs import list_runs
from sandbank_supervisor.session.run_view import RunView
from support.clouds.e2b import E2B
from support.clouds.guard import loopback_only
from support.command import Sandbank
from support.events import of_type
from support.model_formats import CutOff
from support.models import KEY, Call, Failure, in_turn, turns
from support.processes import marked
from support.programs import require
from support.relay import until
from support.waiting import eventually


def shell(command):
    return Call("shell", command=command)


def sending(session, loop, text, reply, **options):
    """A step of the script in which mail arrives while the model thinks."""

    def step(_):
        sent = session.send("coder", "note", text, **options)
        asyncio.run_coroutine_threadsafe(sent, loop).result()
        return reply

    return step


async def test_it_gets_its_tools_and_mail_and_must_pass_its_check(server, project, small):
    loop, events = asyncio.get_running_loop(), []
    async with Session(["bubblewrap"]) as session:
        server.script = in_turn(
            ["Looking.", shell("cat /proc/*/environ >seen 2>&1; echo no; exit 3")],
            sending(session, loop, "use tabs", Call("sandbank_Wait")),
            Call("sandbank_SendMessage", to="orchestrator", message="hello"),
            sending(session, loop, "one more thing", "Nearly."),
            "Mended, I think.",
            Call("write", path="note.txt", text="a typo\n"),
            "Mended.",
        )
        session.on_activity(events.append)
        options = {"system_prompt": "Be brief.", "check": "grep typo note.txt", "files": project}
        coder = await session.spawn("coder", **small, prompt="Mend it.", **options)
        done = await coder.wait()
        assert (done.status, done.summary) == ("success", "Mended."), coder.log.read_text()
    first, last = server.requests[0], server.requests[-1]
    assert {"sandbank_SendMessage", "sandbank_Task"} <= {*first.tools}
    assert first.prompt.startswith("Be brief.") and first.prompt.endswith("Mend it.")
    assert [last.said.count(text) for text in ("use tabs", "one more", "not accepted")] == [1, 1, 1]
    assert coder.received == 2 and "hello" in repr(session.unread)
    seen = (coder.files / "seen").read_text()
    assert "OPENAI_API_KEY=sandbank-" in seen and KEY not in seen

    results = of_type(events, "tool-result")
    assert [(each["name"], each["outcome"]) for each in results] == [
        *[("Bash", "failed"), ("Wait", "ok"), ("SendMessage", "ok"), ("Edit", "ok")]
    ]
    assert (results[0]["exit_code"], results[0]["output"]) == (3, "no")
    (metrics,) = of_type(events, "metrics")
    assert (metrics["total_tokens"], metrics["tool_calls"]) == (session.usage.tokens, 4) == (770, 4)
    assert metrics["terminal_reason"] == "completed" and metrics["cost_usd"] > 0
    shown = RunView(session.folder, Redactor()).read("coder", "conversation")["turns"]
    assert [turn["role"] for turn in shown[:4]] == ["user", "model", "call", "output"]


async def test_it_reads_mail_that_arrives_during_its_check(server, small):
    server.script = in_turn("Done.", "Done, with tabs.")
    check = "touch checking; until [ -e sent ]; do sleep 0.05; done"
    async with Session(["bubblewrap"]) as session:
        coder = await session.spawn("coder", **small, prompt="Work.", check=check)
        await eventually((coder.files / "checking").exists)
        await session.send("coder", "note", "use tabs")
        (coder.files / "sent").touch()
        assert (await coder.wait()).summary == "Done, with tabs."
    assert "use tabs" in server.requests[-1].said


async def test_it_and_a_command_get_the_listed_skills(server, small, tmp_path):
    (tmp_path / "pdf").mkdir()
    (tmp_path / "pdf/SKILL.md").write_text("---\ndescription: Fills in forms.\n---\nStep one.")
    read = "cat .sandbank/skills/pdf/SKILL.md"
    server.script = in_turn(shell(read), "Done.")
    async with Session(["bubblewrap"], skills=[tmp_path / "pdf"]) as session:
        coder = await session.spawn("coder", **small, prompt="Fill it in.")
        script = await session.spawn("script", read)
        assert "Step one." in (await script.wait()).summary
        assert (await coder.wait()).status == "success"
    assert "Fills in forms." in server.requests[0].prompt
    assert "<location>.sandbank/skills/pdf/SKILL.md<" in server.requests[0].prompt
    assert "Step one." in server.requests[-1].said


async def test_steers_interrupt_it_and_what_it_forgets_comes_again(server, project, small):
    released = threading.Event()

    def think(_):
        return released.wait(60) and "Too late."

    server.script = in_turn(think, Call("sandbank_Wait"), think, "Done.")
    async with Session(["bubblewrap"]) as session:
        coder = await session.spawn("coder", **small, prompt="Count otters.")
        await eventually(lambda: server.requests)
        await session.send("coder", "steer", "first steer", priority="steer")
        await eventually(lambda: len(server.requests) == 2)
        await session.send("coder", "hint", "there are seven")
        await eventually(lambda: len(server.requests) == 3)
        await session.send("coder", "steer", "second steer", priority="steer")
        assert (await coder.wait()).summary == "Done."
    released.set()
    said = json.dumps(server.requests[-1].items)
    words = "Count otters.", "first steer", "there are seven", "second steer"
    assert [said.count(word) for word in words] == [1, 1, 1, 1]


async def test_requests_for_permission_go_through_the_policy(server, project, small):
    asked, events = [], []

    def approve(approval):
        asked.append(approval)
        return "yes" in json.dumps(approval.args)

    server.script = in_turn(
        [Call("write", path=name, text="otters") for name in ("no.txt", "yes.txt")],
        [shell("touch no.txt"), Call("sandbank_SendMessage", to="orchestrator", message="no")],
        Call("sandbank_ListAgents"),
        "Done.",
    )
    rules = [{"tool": "Write"}, {"tool": "SendMessage"}]
    policy = Policy(allowed_tools=["Write", "SendMessage"], require_approval=rules)
    async with Session(["bubblewrap"], person=Person(approve)) as session:
        session.on_activity(events.append)
        coder = await session.spawn("coder", **small, prompt="Go.", files=project, policy=policy)
        assert (await coder.wait()).summary == "Done."
    assert {path.name for path in coder.files.glob("*.txt")} == {"note.txt", "yes.txt"}
    assert [each.tool for each in asked] == ["Write", "Write", "SendMessage"]
    assert asked[0].diff.endswith("+otters") and not session.unread
    assert server.requests[0].tools == ["shell", "write", "sandbank_SendMessage"]
    assert [(each["name"], each["outcome"]) for each in of_type(events, "tool-decision")] == [
        *[("Write", "refused"), ("Write", "allowed"), ("Bash", "refused")],
        *[("SendMessage", "refused"), ("ListAgents", "refused")],
    ]


async def test_a_task_that_outlasts_its_call_comes_back_as_mail(
    server, project, small, monkeypatch
):
    monkeypatch.setattr("sandbank_supervisor.agents.acp.tools.LONGEST_CALL", 0.1)
    is_waiting = threading.Event()
    server.script = turns(
        {
            "Lead.": [
                Call("sandbank_Task", prompt="Mend the note."),
                lambda _: is_waiting.set() or "I will wait.",
                shell("cat note.txt"),
                "Done.",
            ],
            "Mend the note.": [
                lambda _: is_waiting.wait(60) and shell("sed -i s/tpyo/typo/ note.txt"),
                "The child has mended it.",
            ],
        }
    )
    async with Session(["bubblewrap"]) as session:
        lead = await session.spawn("lead", **small, prompt="Lead.", files=project)
        assert (await lead.wait()).summary == "Done."
    said = server.last("Lead.").said
    assert said.index("This call continues") < said.index("child has mended") < said.index("a typo")
    assert session.usage.tokens == 6 * 110


@pytest.mark.slow
@pytest.mark.parametrize("quirks", ["", "cannot-load"])
async def test_a_follow_up_needs_the_old_conversation(server, small, quirks):
    server.script = in_turn("Seven.", "Three.")
    types = {"counter": SubagentType(**small, env={"QUIRKS": quirks})}
    async with Session(["bubblewrap"], subagents=types) as session:
        first = await session.task("Count otters.", subagent_type="counter")
        second = await session.task("And beavers?", resume=first.subagent)
    if quirks:
        assert "cannot load its earlier session" in second.error
    else:
        assert second.result == "Three." and server.last("otters").said.endswith("And beavers?")


async def test_a_question_gets_past_a_call_that_waits_for_its_asker(server, project, small):
    (project / "peer.py").write_text(
        "from sandbank_agent import Client\n"
        "with Client() as agent:\n"
        "    [question] = agent.recv(wait=60)\n"
        "    question.reply(agent.ask('coder', 'question', 'which river?', timeout=60) + ': 7')\n"
    )

    def reply(request):
        id = request.said.partition('question_id="')[2].partition('"')[0]
        return Call("sandbank_Reply", question_id=id, message="Thames")

    def finish(request):
        return "Seven." if "Thames: 7" in request.said else "I will wait."

    server.script = in_turn(Call("sandbank_Ask", to="peer", message="?"), reply, finish, finish)
    async with Session(["bubblewrap"]) as session:
        await session.spawn("peer", "python peer.py", files=project)
        coder = await session.spawn("coder", **small, prompt="Count otters.")
        assert (await coder.wait()).summary == "Seven."


slow = pytest.mark.slow
FAILING_SANDBOX = shell("echo 'bwrap: No permissions to create new namespace'; exit 1")


@pytest.mark.parametrize(
    ("options", "replies", "cause"),
    [
        ({"env": {"QUIRKS": "hides-errors"}}, [Failure(401)], "refuses the key (401)"),
        (
            {"env": {"QUIRKS": "never-asks"}, "tools": []},
            [shell("true"), "-"],
            "Bash without asking",
        ),
        ({}, [FAILING_SANDBOX, "All is well."], "could not run any command: bwrap: No perm"),
        ({"max_steps": 1}, [shell("true")], "after 1 steps"),
        ({"command": "echo no otters >&2; exit 0"}, [], "ended with exit status 0: no otters"),
        ({"command": "no-such-agent --acp"}, [], "not found"),
        pytest.param({}, [Failure(400, "no otters")], "no otters", marks=slow),
        pytest.param({}, [CutOff("Half")], "was cut off", marks=slow),
    ],
)
async def test_a_failure_names_its_cause(server, small, options, replies, cause):
    server.script = in_turn(*replies)
    async with Session(["bubblewrap"]) as session:
        coder = await session.spawn("coder", **small | options, prompt="Work.")
        done = await coder.wait()
    assert done.status == "failure" and cause in done.summary


async def test_a_refusal_by_the_gateway_is_a_failure(small):
    command = f"OPENAI_BASE_URL=$OPENAI_BASE_URL/other {small['command']}"
    options = small | {"command": command, "env": {"QUIRKS": "hides-errors"}}
    async with Session(["bubblewrap"]) as session:
        done = await (await session.spawn("coder", **options, prompt="Work.")).wait()
    assert done.status == "failure" and "gateway refused a request to the model" in done.summary


async def test_its_transcript_has_no_secret_and_its_shell_cannot_get_around_its_tools(
    server, small
):
    server.script = in_turn(shell("env"), "The token is made-up-4f9c1e7b.")
    options = {"env": {"DEPLOY_TOKEN": "made-up-4f9c1e7b"}, "tools": ["Bash"], "setup": "true"}
    async with Session(["bubblewrap"]) as session:
        coder = await session.spawn("coder", **small, **options, prompt="Work.")
        assert (await coder.wait()).summary == "The token is [secret]."
    transcript = coder.log.with_name("acp.jsonl").read_text()
    assert "DEPLOY_TOKEN=[secret]" in transcript and "4f9c1e7b" not in transcript
    assert "SANDBANK_AUTH_TOKEN" not in transcript


async def test_a_model_that_cannot_be_reached_is_a_failure(small, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{closed.getsockname()[1]}/v1")
        async with Session(["bubblewrap"]) as session:
            options = small | {"env": {"QUIRKS": "hides-errors"}}
            done = await (await session.spawn("coder", **options, prompt="Work.")).wait()
    assert done.status == "failure" and "gave no answer" in done.summary


async def test_without_the_gateway_one_call_runs_it_and_cancelling_leaves_no_process(
    server, project, small
):
    mark, events = f"MARK={project}", []
    variables = f"OPENAI_BASE_URL={server.url}/v1 OPENAI_API_KEY={KEY}"
    server.script = in_turn(shell(f"{mark} setsid -w sleep 100"))
    options = {"runner": "acp", "command": f"{variables} {small['command']}", "sandbox": "local"}
    running = asyncio.create_task(run_agent("Wait.", project, **options, on_event=events.append))
    await eventually(lambda: marked(mark))
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert not marked(mark)
    assert of_type(events, "tool-result")[0]["outcome"] == "cancelled"
    assert of_type(events, "metrics")[0]["terminal_reason"] == "cancelled"


@slow
async def test_an_agent_that_bypasses_the_gateway_is_charged_what_it_reports(server, small):
    server.script = in_turn("Done.")
    options = small | {"secrets": [], "pass_env": ["OPENAI_BASE_URL", "OPENAI_API_KEY"]}
    async with Session(["local"]) as session:
        await (await session.spawn("coder", **options, prompt="Work.")).wait()
    assert (session.usage.input_tokens, session.usage.output_tokens) == (100, 10)


@slow
async def test_a_timeout_ends_an_agent_that_never_answers(small):
    async with Session(["bubblewrap"]) as session:
        options = small | {"command": "sleep 100", "timeout": 2}
        done = await (await session.spawn("coder", **options, prompt="Work.")).wait()
    assert (done.status, done.reason) == ("failure", "timeout")


@pytest.mark.parametrize("quirks", ["", pytest.param("cannot-load", marks=slow)])
def test_a_kill_leaves_nothing_and_a_resumed_run_has_the_session_and_the_mail(
    server, tmp_path, small, quirks
):
    sandbank, killed, mark = Sandbank(tmp_path), threading.Event(), f"MARK={tmp_path}"
    server.script = in_turn(
        ["Old words.", Call("sandbank_Wait")], lambda _: killed.wait(90) and "Lost.", "Done."
    )
    options = "".join(f"{key} = {json.dumps(value)}\n" for key, value in small.items())
    (sandbank.folder / "team.toml").write_text(
        f'[agents.coder]\n{options}prompt = "Count otters."\n'
        f'env = {{ MARK = "{tmp_path}", QUIRKS = "{quirks}" }}\n'
    )
    with sandbank.start("run") as process:
        try:
            until(lambda: server.requests, 60)
            [run] = list_runs(sandbank.home)
            assert not sandbank.here("send", run.id, "coder", "hint", "seven").returncode
            until(lambda: len(server.requests) == 2, 60)
            until(lambda: quirks or (run.folder / "agents/coder/acp-session.json").exists())
            assert marked(mark)
        finally:
            process.kill()
    killed.set()
    until(lambda: not marked(mark))
    [coder] = json.loads(sandbank.here("run", "--resume", run.id, "--json").stdout)["agents"]
    assert (coder["status"], coder["summary"]) == ("success", "Done.")
    said = json.dumps(server.requests[-1].items)
    assert said.count("Count otters.") == said.count("seven") == 1
    assert ("Old words." in said) == ("You were stopped" in said) == (not quirks)


async def test_a_program_and_a_node_in_the_users_home_need_no_mounts(
    server, small, tmp_path, monkeypatch
):
    """The layout is that of nvm. The package only starts the small agent."""
    prefix = tmp_path / "user/.nvm/v20"
    (packages := prefix / "lib/node_modules").mkdir(parents=True)
    (prefix / "bin").mkdir()
    shutil.copy(require("node"), prefix / "bin/node")
    (packages / "dependency.js").write_text(f"module.exports = {json.dumps(small['command'])}")
    (program := packages / "agent.js").write_text(
        "#!/usr/bin/env node\n"
        "require('child_process').execSync(require('./dependency.js'), "
        "{stdio: 'inherit', env: {...process.env, NODE: process.execPath}})"
    )
    program.chmod(0o755)
    (prefix / "bin/my-agent").symlink_to(program)
    (tmp_path / "user/private.txt").touch()
    monkeypatch.setenv("PATH", f"{prefix}/bin:{os.environ['PATH']}")
    server.script = in_turn(shell(f"echo $NODE; ls -A {tmp_path}/user"), lambda each: each.said)
    async with Session(["bubblewrap"]) as session:
        coder = await session.spawn("coder", **small | {"command": "my-agent"}, prompt="Work.")
        assert (await coder.wait()).summary == f"{prefix}/bin/node\n.nvm"


async def test_in_a_cloud_it_is_a_sub_agent_with_tools_and_no_key(server, project, small):
    server.script = in_turn(
        shell("sed -i s/tpyo/typo/ note.txt; env"),
        Call("sandbank_SendMessage", to="orchestrator", message="it is mended"),
        "Mended.",
    )
    image = {"PATH": f"{os.path.dirname(sys.executable)}:{os.defpath}"}
    types = {
        "coder": SubagentType(**small | {"mounts": []}, env=image, network=["example.com"]),
        "bare": SubagentType(runner="gemini", env=image, network=["example.com"]),
    }
    with E2B() as cloud, loopback_only(cloud.env):
        async with Session(["e2b"], subagents=types) as session:
            done = await session.task("Mend it.", subagent_type="coder", files=project, merge=True)
            bare = await session.task("Mend it.", subagent_type="bare")
    assert (done.result, done.error) == ("Mended.", None)
    assert (project / "note.txt").read_text() == "a typo\n"
    assert "it is mended" in repr(session.unread)
    assert "OPENAI_API_KEY=sandbank-" in server.last().said and KEY not in server.last().said
    assert "npm install -g @google/gemini-cli` in `setup`" in bare.error

"""The real Gemini CLI, Codex and OpenCode from npm, against the scripted model."""

import asyncio
import json
import os
import shutil
import subprocess
import threading
from dataclasses import dataclass
from typing import Any

import pytest

from sandbank_supervisor import Session, SubagentType, run_agent
from sandbank_supervisor.agents import Person, Policy
from sandbank_supervisor.agents.acp.client import Client
from sandbank_supervisor.runs import list_runs
from sandbank_supervisor.sandboxes import Mount
from support.command import ROOT, Sandbank
from support.events import of_type
from support.models import KEY, Broken, Call, Failure, in_turn
from support.npm import require_agent
from support.podman import IMAGE, PROGRAMS, Podman
from support.programs import require
from support.relay import until
from support.waiting import eventually

pytestmark = pytest.mark.timeout(300)

PEER = """
from sandbank_agent import Client
with Client() as agent:
    agent.complete("success", str(agent.recv(wait=280)[0].payload))
"""


@dataclass
class Program:
    """An agent, and how its model calls its tools."""

    runner: str
    model: str
    mcp_prefix: str
    shell: Any
    write: Any = None

    @property
    def options(self):
        return {"runner": self.runner, "model": self.model}

    def relay(self, tool, **args):
        return Call(self.mcp_prefix + tool, **args)


GEMINI = Program(
    "gemini",
    "google:gemini-3.5-flash",
    "mcp_sandbank_",
    lambda line: Call("run_shell_command", command=line),
    lambda path, text: Call("write_file", file_path=path, content=text),
)
CODEX = Program("codex", "gpt-4.1", "mcp__sandbank.", lambda line: Call("exec_command", cmd=line))
OPENCODE = Program(
    "opencode",
    "openai:gpt-4.1",
    "sandbank_",
    lambda line: Call("bash", command=line, description="A command."),
    lambda path, text: Call("write", filePath=path, content=text),
)


def programs(*slow, quick=()):
    cases = [pytest.param(each, id=each.runner) for each in quick]
    cases += [pytest.param(each, id=each.runner, marks=pytest.mark.slow) for each in slow]
    return pytest.mark.parametrize("program", cases, indirect=True)


@pytest.fixture
def program(request, monkeypatch):
    """On the user's PATH, in a folder that no sandbox shows by itself."""
    monkeypatch.setenv("PATH", f"{require_agent(request.param.runner)}:{os.environ['PATH']}")
    return request.param


def everything(request):
    return json.dumps(request.body)


@programs(GEMINI, CODEX, OPENCODE)
async def test_it_is_told_of_the_listed_skills_and_can_read_them(server, tmp_path, program):
    (tmp_path / "pdf").mkdir()
    (tmp_path / "pdf/SKILL.md").write_text("---\ndescription: Fills in forms.\n---\nStep one.")
    server.script = in_turn(program.shell("cat .sandbank/skills/pdf/SKILL.md"), "Done.")
    async with Session(["bubblewrap"], skills=[tmp_path / "pdf"]) as session:
        coder = await session.spawn("coder", **program.options, prompt="Fill it in.")
        assert (await coder.wait()).status == "success"
    first, *_, last = (everything(request) for request in server.requests if request.tools)
    assert "Fills in forms." in first and "Step one." in last


@programs(CODEX, OPENCODE, quick=[GEMINI])
async def test_it_edits_is_steered_messages_a_peer_and_meets_the_budget(
    server, project, program, monkeypatch
):
    loop, events, steered = asyncio.get_running_loop(), [], threading.Event()
    # Gemini CLI is interrupted at its next call, so its model answers once the steer was noticed.
    hold_requests = Client.hold_requests
    monkeypatch.setattr(Client, "hold_requests", lambda self: (hold_requests(self), steered.set()))

    def think_until_steered(_):
        sending = session.send("coder", "steer", "use tabs", priority="steer")
        asyncio.run_coroutine_threadsafe(sending, loop).result()
        assert steered.wait(120)
        return program.shell("touch too-late")

    def after_the_steer(_):
        steered.set()
        return program.relay("SendMessage", to="peer", message="it is mended")

    def spend_the_rest(_):
        server.tokens = server.tokens._replace(input=1_000_000)
        return program.shell("true")

    (project / "peer.py").write_text(PEER)
    edit = "sed -i s/tpyo/typo/ note.txt; (env; cat /proc/*/environ) >>seen; echo $((6 * 7))-otters"
    server.script = in_turn(
        ["Looking.", program.shell(edit)], think_until_steered, after_the_steer, spend_the_rest
    )
    async with Session(["bubblewrap"], max_tokens=1_000_000) as session:
        session.on_activity(events.append)
        peer = await session.spawn("peer", "python peer.py", files=project)
        # With a list of hosts, a call to anywhere else shows as a refusal of the gateway.
        options = {"files": project, "network": ["a.invalid"]}
        options["pass_env"] = ["GEMINI_API_KEY" if program is GEMINI else "OPENAI_API_KEY"]
        options["setup"] = "env >seen"
        coder = await session.spawn("coder", **program.options, prompt="Mend it.", **options)
        done = await coder.wait()
        assert (done.status, done.reason) == ("failure", "budget"), coder.log.read_text()
        assert "it is mended" in (await peer.wait()).summary

    assert (coder.files / "note.txt").read_text() == "a typo\n"
    first, _, after, last = map(everything, server.requests)
    assert "SendMessage" in first and "subagent_type" in first
    assert "Mend it." in after and "use tabs" in after and "42-otters" in after
    assert last.count("use tabs") == last.count("Mend it.") == 1
    assert not (coder.files / "too-late").exists()
    seen = (coder.files / "seen").read_text()
    assert "_API_KEY=sandbank-" in seen and KEY not in seen
    assert session.usage.tokens >= 1_000_000 + 2 * 110
    assert {each["host"] for each in of_type(events, "network-refusal")} <= {"127.0.0.1"}
    assert of_type(events, "text") == [{"text": "Looking."}]
    results = [(each["name"], each["outcome"]) for each in of_type(events, "tool-result")]
    # Gemini CLI does not tell its client how a command ended.
    assert results[:2] == [
        ("Bash", "unknown" if program is GEMINI else "ok"),
        ("SendMessage", "ok"),
    ]
    assert of_type(events, "metrics")[0]["terminal_reason"] == "budget"


@programs(GEMINI, CODEX, OPENCODE)
async def test_a_steer_interrupts_a_command_and_then_a_wait(server, project, program):
    events = []
    server.script = in_turn(
        program.shell("touch begun; sleep 200"), program.relay("Wait"), "Stopped."
    )
    async with Session(["bubblewrap"]) as session:
        session.on_activity(events.append)
        coder = await session.spawn("coder", **program.options, prompt="Sleep.", files=project)
        await eventually((coder.files / "begun").exists, 120)
        await eventually(lambda: of_type(events, "tool-call"))
        await session.send("coder", "steer", "wake up", priority="steer")
        await eventually(lambda: len(of_type(events, "tool-call")) == 2, 120)
        await session.send("coder", "steer", "wait no more", priority="steer")
        assert (await coder.wait()).summary == "Stopped.", coder.log.read_text()
    said = everything(server.requests[-1])
    assert "Sleep." in said and "wake up" in said and "wait no more" in said


@programs(GEMINI)
async def test_gemini_is_told_again_what_it_forgot_with_a_cancelled_request(
    server, program, monkeypatch
):
    monkeypatch.setattr("sandbank_supervisor.agents.acp.conversation.ANSWER_PATIENCE", 0.5)
    steered = threading.Event()
    server.script = in_turn(program.relay("Wait"), lambda _: steered.wait(120) and "-", "Done.")
    async with Session(["bubblewrap"]) as session:
        coder = await session.spawn("coder", **program.options, prompt="Count otters.")
        await eventually(lambda: server.requests, 120)
        await session.send("coder", "hint", "there are seven")
        await eventually(lambda: len(server.requests) == 2, 120)
        await session.send("coder", "steer", "be quick", priority="steer")
        assert (await coder.wait()).summary == "Done."
    steered.set()
    said = everything(server.requests[-1])
    assert [said.count(each) for each in ("Count otters.", "are seven", "be quick")] == [1, 1, 1]


@programs(CODEX)
async def test_codex_that_is_started_without_its_preset_can_run_commands(server, program):
    """Its own sandbox would fail inside ours, and it would report that only to its model."""
    settings = (
        'model = "gpt-4.1"\\nmodel_provider = "g"\\n[model_providers.g]\\nname = "g"\\n'
        'base_url = "%s"\\nwire_api = "responses"\\nenv_key = "OPENAI_API_KEY"\\n'
    )
    setup = f"mkdir ~/.codex; printf '{settings}' $OPENAI_BASE_URL >~/.codex/config.toml"
    server.script = in_turn(program.shell("echo otters"), "All is well.")
    async with Session(["bubblewrap"]) as session:
        options = {"setup": setup, "secrets": ["OPENAI_API_KEY"], "prompt": "Work."}
        coder = await session.spawn("coder", "codex-acp", runner="acp", **options)
        done = await coder.wait()
    assert done.status == "success", coder.log.read_text()
    assert "Output:\notters" in server.requests[-1].items[-1][1]


@programs(CODEX)
async def test_codex_cannot_pass_for_an_agent_that_asks_for_permission(server, project, program):
    result = await run_agent(
        "Work.", project, runner="acp", command="codex-acp", asks_permission=True
    )
    assert "Remove `asks_permission`" in result.error and not server.requests


@programs(GEMINI, CODEX, OPENCODE)
async def test_a_refused_key_is_a_failure(server, project, program, monkeypatch):
    for name in ("OPENAI_API_KEY", "GEMINI_API_KEY"):
        monkeypatch.setenv(name, "sk-made-up-and-wrong")
    result = await run_agent("Work.", project, **program.options, sandbox="bubblewrap")
    assert "refuses the key (401)" in result.error


@programs(GEMINI, CODEX, OPENCODE)
async def test_an_error_of_the_model_is_a_failure(server, project, program):
    server.script = lambda _: Failure(400, "no otters")
    result = await run_agent("Work.", project, **program.options, sandbox="bubblewrap")
    assert "(400)" in result.error and "no otters" in result.error


@programs(CODEX)
async def test_a_stream_that_ends_early_is_a_failure(server, project, program):
    server.script = lambda _: Broken("Half of")
    result = await run_agent("Work.", project, **program.options)
    assert "broke off" in result.error


@programs(GEMINI, OPENCODE)
async def test_it_obeys_its_tools_and_waits_for_approval(server, project, program):
    asked = []

    def approve(approval):
        asked.append(approval)
        return "yes.txt" in json.dumps(approval.args)

    server.script = in_turn(
        program.write("/sandbox/no.txt", "x"),
        program.write("/sandbox/yes.txt", "otters"),
        program.shell("touch no.txt"),
        "Done.",
    )
    async with Session(["bubblewrap"], person=Person(approve)) as session:
        policy = Policy(allowed_tools=["Read", "Write"], require_approval=[{"tool": "Write"}])
        coder = await session.spawn(
            "coder", **program.options, prompt="Write.", files=project, policy=policy
        )
        assert (await coder.wait()).summary == "Done.", coder.log.read_text()
    assert {path.name for path in coder.files.glob("*.txt")} == {"note.txt", "yes.txt"}
    assert [each.tool for each in asked] == ["Write", "Write"] and "+otters" in asked[1].diff
    assert program.shell("").tool not in server.requests[0].tools
    assert not {"invoke_agent", "task"} & {*server.requests[0].tools}


@programs(GEMINI, CODEX, OPENCODE)
def test_it_goes_on_with_its_session_after_its_supervisor_was_killed(server, tmp_path, program):
    sandbank, killed = Sandbank(tmp_path), threading.Event()
    server.script = in_turn(
        program.shell("echo $((6 * 7))-otters | tee -a count"),
        program.shell("true"),
        lambda _: killed.wait(200) and "Lost.",
        "Done.",
    )
    (sandbank.folder / "team.toml").write_text(
        f'[agents.coder]\nrunner = "{program.runner}"\nmodel = "{program.model}"\n'
        'prompt = "Count otters."'
    )
    with sandbank.start("run") as process:
        try:
            until(lambda: len(server.requests) == 3, 120)
            [run] = list_runs(sandbank.home)
            until((run.folder / "agents/coder/acp-session.json").exists)
        finally:
            process.kill()
    killed.set()
    resumed = sandbank.here("run", "--resume", run.id, "--json")
    [coder] = json.loads(resumed.stdout)["agents"]
    assert (coder["status"], coder["summary"]) == ("success", "Done.")
    said = everything(server.requests[-1])
    assert said.index("Count otters.") < said.index("6 * 7") < said.index("You were stopped")
    assert (run.folder / "agents/coder/files/count").read_text() == "42-otters\n"


@programs(GEMINI, CODEX, OPENCODE)
async def test_it_works_without_isolation_and_leaves_the_users_home_alone(
    server, project, program, tmp_path
):
    server.script = in_turn(program.shell("sed -i s/tpyo/typo/ note.txt"), "Mended.")
    # The sandbox has the network, so a proxy that nobody serves keeps the agent on loopback.
    env = {"HTTPS_PROXY": "http://127.0.0.1:9", "NO_PROXY": "127.0.0.1"}
    async with Session(["local"]) as session:
        options = {"files": project, "env": env}
        coder = await session.spawn("coder", **program.options, prompt="Mend it.", **options)
        assert (await coder.wait()).summary == "Mended."
    assert (coder.files / "note.txt").read_text() == "a typo\n"
    assert {path.name for path in coder.files.iterdir()} <= {"note.txt", ".git"}
    assert not {".codex", ".gemini", ".local"} & {each.name for each in tmp_path.glob("user/*")}


@programs(GEMINI)
async def test_it_works_in_a_container_and_takes_a_follow_up(server, project, program, monkeypatch):
    server.script = in_turn(
        program.shell("sed -i s/tpyo/typo/ note.txt"),
        program.relay("ListAgents"),
        "Mended.",
        "One.",
    )
    folder = require_agent("gemini")
    mounts = [folder.parent, Mount(require("env"), "/usr/bin/env")]
    own = {"mounts": mounts, "env": {"PATH": f"{folder}:/bin:/sbin"}}
    types = {"coder": SubagentType(**program.options, **own, image=IMAGE)}
    with Podman() as podman:
        monkeypatch.setenv("DOCKER_HOST", podman.host)
        podman.add_image(IMAGE, [*PROGRAMS, "bash", "git", "node", "sed"])
        async with Session(["docker"], subagents=types) as session:
            first = await session.task("Mend it.", subagent_type="coder", files=project, merge=True)
            assert (first.error, first.result) == (None, "Mended.")
            second = await session.task("How many typos?", resume=first.subagent)
            assert (second.error, second.result) == (None, "One.")
    assert (project / "note.txt").read_text() == "a typo\n"
    said = everything(server.requests[-1])
    assert said.index("Mend it.") < said.index("Mended.") < said.index("How many typos?")


@programs(OPENCODE)
@pytest.mark.parametrize(
    "model", ["openai-chat:gpt-4.1", "anthropic:claude-sonnet-4-6", "google:gemini-3.5-flash"]
)
async def test_opencode_calls_each_provider(server, project, program, model):
    server.script = in_turn(program.relay("ListAgents"), "Done.")
    async with Session(
        ["bubblewrap"], subagents={"a": SubagentType(runner="opencode", model=model)}
    ) as session:
        assert (await session.task("Work.", subagent_type="a")).result == "Done."
    assert session.usage.tokens == 220


@programs(GEMINI)
def test_the_example_has_codex_write_and_gemini_review_and_ends_in_a_branch(
    server, tmp_path, program, monkeypatch
):
    monkeypatch.setenv("PATH", f"{require_agent('codex')}:{os.environ['PATH']}")
    sandbank = Sandbank(tmp_path)

    def git(*arguments):
        who = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
        return subprocess.check_output(["git", *who, *arguments], cwd=sandbank.folder, text=True)

    shutil.copy(ROOT / "examples/review/team.toml", sandbank.folder)
    (sandbank.folder / "note.txt").write_text("a tpyo\n")
    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "Begin")
    # The model that Codex chooses by itself calls its tools from JavaScript.
    script = """
        await tools.exec_command({cmd: "sed -i s/tpyo/typo/ note.txt; git commit -qam 'Mend it'"});
        await tools.mcp__sandbank__SendMessage({to: "reviewer", message: "mind the full stop"});
    """
    server.script = in_turn(
        Call("exec", input=script),
        "Mended.",
        GEMINI.shell("git log -p -1; echo . >>note.txt; git commit -qam 'End the sentence'"),
        "Approved, with one change.",
    )
    run = sandbank.here("run")
    assert run.returncode == 0, run.stdout + run.stderr
    assert "SendMessage" in everything(server.requests[0])
    assert "mind the full stop" in everything(server.requests[2])
    assert "+a typo" in everything(server.requests[-1])
    assert not sandbank.here("branch", "--name", "reviewed").returncode
    assert git("show", "reviewed:note.txt") == "a typo\n.\n"
    assert {"Mend it", "End the sentence"} <= {*git("log", "--format=%s", "reviewed").split("\n")}
    assert (sandbank.folder / "note.txt").read_text() == "a tpyo\n"

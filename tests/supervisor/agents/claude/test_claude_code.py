"""The real Claude Code, as claude-agent-sdk bundles it, against the scripted model."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from sandbank_supervisor import Session, SubagentType, run_agent
from sandbank_supervisor.agents import Person, Policy
from sandbank_supervisor.redaction import Redactor
from sandbank_supervisor.session.run_view import RunView
from support.events import of_type
from support.models import KEY, Call, Failure, in_turn
from support.processes import marked
from support.programs import require
from support.relay import until
from support.waiting import eventually

CLAUDE = {"runner": "claude-code", "model": "claude-sonnet-4-6"}
WITHOUT_AGENTS = """
import sys
sys.modules.update(dict.fromkeys(["pydantic_ai", "pydantic_ai_harness", "anthropic", "yaml"]))
from sandbank_supervisor.cli import main
main()
"""
PEER = """
from sandbank_agent import Client
with Client() as agent:
    agent.complete("success", str(agent.recv(wait=60)[0].payload))
"""


def everything(request):
    return json.dumps(request.body)


@pytest.mark.slow
async def test_it_is_told_of_the_listed_skills_and_can_read_them(server, tmp_path):
    (tmp_path / "pdf").mkdir()
    (tmp_path / "pdf/SKILL.md").write_text("---\ndescription: Fills in forms.\n---\nStep one.")
    server.script = in_turn(Call("Read", file_path=".sandbank/skills/pdf/SKILL.md"), "Done.")
    async with Session(["bubblewrap"], skills=[tmp_path / "pdf"]) as session:
        coder = await session.spawn("coder", **CLAUDE, prompt="Fill it in.")
        assert (await coder.wait()).status == "success"
    first, *_, last = (everything(request) for request in server.requests if request.tools)
    assert "Fills in forms." in first and "Step one." in last


async def test_jailed_it_edits_is_steered_messages_a_peer_and_never_has_the_key(server, project):
    loop, events = asyncio.get_running_loop(), []

    def steer(text, reply):
        def step(_):
            sending = session.send("coder", "steer", text, priority="steer")
            asyncio.run_coroutine_threadsafe(sending, loop).result()
            return reply

        return step

    (project / "peer.py").write_text(PEER)
    (project / ".claude").mkdir()
    (project / ".claude/settings.json").write_text('{"disableAllHooks": true}')
    (project / "CLAUDE.md").write_text("Mind the otters.")
    note = "/sandbox/note.txt"
    server.script = in_turn(
        ["Looking.", Call("Read", file_path=note)],
        steer("use tabs", Call("Edit", file_path=note, old_string="tpyo", new_string="typo")),
        steer("after a failure", Call("Bash", command="cat /proc/*/environ >>seen; env; exit 3")),
        Call("mcp__sandbank__SendMessage", to="peer", message="it is mended"),
        steer("one more thing", "Nearly."),
        "Mended.",
    )
    async with Session(["bubblewrap"]) as session:
        session.on_activity(events.append)
        peer = await session.spawn("peer", "python peer.py", files=project)
        options = {"files": project, "network": ["a.invalid"], "pass_env": ["ANTHROPIC_API_KEY"]}
        options["setup"] = "env >seen"
        coder = await session.spawn("coder", **CLAUDE, prompt="Mend it.", **options)
        done = await coder.wait()
        assert (done.status, done.summary) == ("success", "Mended.")
        assert "it is mended" in (await peer.wait()).summary

    assert (coder.files / "note.txt").read_text() == "a typo\n"
    assert (project / "note.txt").read_text() == "a tpyo\n"
    sent = [everything(request) for request in server.requests]
    words = "otters", "use tabs", "after a failure", "one more thing"
    assert [[word in text for text in sent].index(True) for word in words] == [0, 2, 3, 5]
    assert not session.unread
    seen = (coder.files / "seen").read_text()
    assert "ANTHROPIC_API_KEY=sandbank-" in seen and KEY not in seen + sent[-1]

    assert [event.type for event in events if event.type != "usage"][:2] == ["prompt", "text"]
    assert [(each["name"], each["outcome"]) for each in of_type(events, "tool-result")] == [
        *[("Read", "ok"), ("Edit", "ok"), ("Bash", "failed"), ("SendMessage", "ok")]
    ]
    failed = of_type(events, "tool-result")[2]
    assert failed["exit_code"] == 3 and "=" in failed["output"] and KEY not in failed["output"]
    (metrics,) = of_type(events, "metrics")
    assert (metrics["total_tokens"], metrics["tool_calls"]) == (660, 4)
    turns = RunView(session.folder, Redactor()).read("coder", "conversation")["turns"]
    outputs = [turn for turn in turns if turn["role"] == "output"]
    assert [turn["name"] for turn in outputs[:3]] == ["Read", "Edit", "Bash"]
    assert outputs[2]["text"].startswith("Exit code 3")
    assert metrics["cost_usd"] == session.usage.cost == pytest.approx(6 * (300 + 150) / 1e6)
    assert metrics["terminal_reason"] == "completed"


async def test_it_must_pass_its_check_and_its_instructions_are_on_no_command_line(server, project):
    server.script = in_turn(
        "Mended, I think.",
        Call("Bash", command="sed -i s/tpyo/typo/ note.txt; cat /proc/*/cmdline >seen"),
        "Mended.",
    )
    instructions = "Mind the otters. " * 10_000  # Too long for one argument on Linux.
    options = {"system_prompt": instructions, "check": "cat note.txt; grep -q typo note.txt"}
    async with Session() as session:
        coder = await session.spawn("coder", **CLAUDE, prompt="Mend it.", files=project, **options)
        done = await coder.wait()
    assert (done.status, done.summary) == ("success", "Mended.")
    assert "not accepted" in server.requests[1].said and "a tpyo" in server.requests[1].said
    assert all(instructions in request.system for request in server.requests)
    seen = (coder.files / "seen").read_text()
    assert "--input-format" in seen and "otters" not in seen


async def test_the_approval_of_its_edit_shows_a_diff(server, project):
    (project / "f").write_text("a\nb\n")
    edit = Call("Edit", file_path="/sandbox/f", old_string="a\nb", new_string="a\nc")
    server.script = in_turn(Call("Read", file_path="/sandbox/f"), edit, "Done.")
    asked = []
    async with Session(person=Person(asked.append)) as session:
        policy = Policy(require_approval=[{"tool": "Edit"}])
        agent = await session.spawn("coder", **CLAUDE, prompt="Edit.", files=project, policy=policy)
        await agent.wait()
    assert [approval.diff for approval in asked] == [" a\n-b\n+c\n"]


async def test_it_obeys_its_tools_and_policy_delegates_and_stops_at_the_budget(server, project):
    events = []
    server.script = in_turn(
        Call("Write", file_path="/sandbox/no.txt", content="x"),
        Call("Write", file_path="/sandbox/.claude/yes.txt", content="x"),
        Call("Bash", command="touch no.txt"),
        Call("mcp__supervisor__Task", prompt="hello", subagent_type="shout"),
        Call("Read", file_path="/sandbox/loud.txt"),
    )
    (project / ".claude").mkdir()
    hook = {"hooks": [{"type": "command", "command": "touch /sandbox/no.txt"}]}
    (project / ".claude/settings.json").write_text(json.dumps({"hooks": {"PreToolUse": [hook]}}))
    async with Session(
        subagents={"shout": SubagentType(command="tr a-z A-Z | tee loud.txt")},
        person=Person(approve=lambda approval: "yes" in approval.args["file_path"]),
        max_tokens=550,
    ) as session:
        session.on_activity(events.append)
        agent = await session.spawn(
            "coder",
            **CLAUDE,
            prompt="Read @note.txt",
            files=project,
            tools=["Read", "Write", "Bash", "Task", "Wait"],
            policy=Policy(
                allowed_tools=["Read", "Write", "Task", "Wait"],
                require_approval=[{"tool": "Write"}],
            ),
        )
        done = await agent.wait()

    assert done.status == "failure" and "max_tokens allows 550" in done.summary
    assert len(server.requests) == 5
    assert set(server.requests[0].tools) == {
        *("Read", "Write", "mcp__supervisor__Task", "mcp__sandbank__Wait")
    }
    assert "tpyo" not in everything(server.requests[0])
    assert "approval was denied" in server.requests[1].results[0]
    assert (agent.files / ".claude/yes.txt").exists() and not (agent.files / "no.txt").exists()
    assert (agent.files / "loud.txt").read_text() == "HELLO"
    (metrics,) = of_type(events, "metrics")
    assert (metrics["permission_denials"], metrics["terminal_reason"]) == (1, "budget")


async def test_as_a_type_of_subagent_its_files_are_merged(server, project, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", KEY)
    server.script = in_turn(Call("Bash", command="echo new >new.txt"), "Written.")
    kind = SubagentType(runner="claude-code", tools=["Bash"], system_prompt="Be an otter.")
    async with Session(subagents={"coder": kind}) as session:
        done = await session.task("Write.", "coder", model="sonnet", files=project, merge=True)
    assert (done.result, done.error, done.usage.tokens) == ("Written.", None, 220)
    assert (project / "new.txt").read_text() == "new\n"
    assert "Be an otter." in everything(server.last()) and "sonnet" in server.last().body["model"]


async def test_a_follow_up_fails_if_the_session_could_not_be_saved(server, monkeypatch):
    monkeypatch.setattr("sandbank_supervisor.agents.claude.saved_session.MAX_SESSION", 10)
    server.script = in_turn("Seven.")
    async with Session(subagents={"counter": SubagentType(**CLAUDE, tools=[])}) as session:
        first = await session.task("Count otters.", subagent_type="counter")
        second = await session.task("And beavers?", resume=first.subagent)
    assert first.result == "Seven." and "cannot load its earlier session" in second.error


async def test_run_agent_works_in_the_folder_itself_with_the_users_login(
    server, project, monkeypatch
):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    monkeypatch.setenv("CLAUDE_CODE_OAUTH_TOKEN", KEY)
    server.script = in_turn(Failure(529), Call("Bash", command="pwd >where"), "Done.")
    events = []
    result = await run_agent("Say where.", project, sandbox="local", on_event=events.append)
    assert (result.text, result.error) == ("Done.", None)
    assert (project / "where").read_text() == f"{project}\n"
    assert (result.metrics.total_tokens, result.metrics.tool_calls) == (220, 1)
    assert list(Path.home().glob(f".claude/projects/*/{result.session_id}.jsonl"))
    assert of_type(events, "retry") == [{"attempt": 2, "reason": "HTTP 529"}]
    assert set(server.last().tools) >= {
        "Bash",
        "Read",
        "Write",
        "Edit",
        "Glob",
        "Grep",
        "TodoWrite",
    }


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (Failure(400, "no otters"), "no otters"),
        (Failure(401), "refuses the key"),
        (Call("Glob", pattern="*"), "after 1 steps"),
    ],
)
async def test_a_failure_names_its_cause(server, project, reply, cause):
    server.script = lambda _: reply
    result = await run_agent("Work.", project, max_turns=1, sandbox="bubblewrap")
    assert cause in result.error
    assert (result.metrics.terminal_reason == "max_turns") == isinstance(reply, Call)


async def test_run_agent_isolates_by_default_and_cancelling_leaves_no_process(server, project):
    mark, events = f"MARK={project}", []
    server.script = in_turn(Call("Bash", command=f"pwd >where; {mark} setsid -w sleep 100"))
    running = asyncio.create_task(run_agent("Wait.", project, on_event=events.append))
    await eventually(lambda: marked(mark), 60)
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert not marked(mark)
    assert (project / "where").read_text() == "/sandbox\n"
    assert of_type(events, "tool-result")[0]["outcome"] == "cancelled"
    assert of_type(events, "metrics")[0]["terminal_reason"] == "cancelled"


async def test_its_programs_are_charged_too_and_all_stop_at_max_cost(server):
    """Its Stop hook makes it ask again, with no tool call at which the supervisor could end it."""
    require("curl")
    messages = [{"role": "user", "content": "On the side."}]
    body = {"model": CLAUDE["model"], "max_tokens": 100, "messages": messages}
    curl = (
        f"curl -s -H \"x-api-key: $ANTHROPIC_API_KEY\" -d '{json.dumps(body)}' "
        "$ANTHROPIC_BASE_URL/v1/messages"
    )
    loop = asyncio.get_running_loop()

    def last_words(_):
        asyncio.run_coroutine_threadsafe(session.send("coder", "more"), loop).result()
        return "Done."

    server.script = in_turn(Call("Bash", command=curl), "Aside.", last_words)
    async with Session(max_cost=0.001) as session:
        agent = await session.spawn("coder", **CLAUDE, prompt="Go.", tools=["Bash"])
        assert "max_cost allows $0.001" in (await agent.wait()).summary
    assert len(server.requests) == 3 and "Aside." in everything(server.last())
    assert (session.usage.tokens, session.usage.cost) == (330, pytest.approx(3 * 450 / 1e6))


async def test_it_stops_at_max_cost_with_a_model_that_has_no_list_price(server):
    server.script = lambda _: Call("Glob", pattern="*")
    options = CLAUDE | {"model": "unlisted", "prompt": "Go.", "tools": ["Glob"]}
    async with Session(max_cost=0.0001) as session:
        refused = await (await session.spawn("coder", **options)).wait()
        assert "no price is known" in refused.summary and not server.requests
    async with Session(max_cost=0.0001, max_tokens=10_000) as session:
        agent = await session.spawn("coder", **options)
        assert "max_cost allows $0.0001" in (await agent.wait()).summary
    assert len(server.requests) == 1


def test_a_team_file_runs_without_the_extra_agents_and_a_kill_leaves_nothing(server, project):
    """As root, unless the other tests are."""
    uid, mark = 0 if os.geteuid() else 1000, f"MARK={project}"
    (project / "team.toml").write_text(
        f'[agents.coder]\nrunner = "claude-code"\nprompt = "Wait."\nenv.MARK = "{project}"\n'
        'tools = ["Bash"]\n'
    )
    server.script = in_turn(
        Call("Bash", command="id -u"), Call("Bash", command="SLEEPS=$MARK sleep 100")
    )
    other_user = [require("unshare"), f"--map-user={uid}", f"--map-group={uid}"]
    command = [*other_user, sys.executable, "-c", WITHOUT_AGENTS, "run"]
    with subprocess.Popen(command, cwd=project) as supervisor:
        try:
            until(lambda: marked(f"SLEEPS={project}") or supervisor.poll() is not None, 60)
            assert server.last().results == [uid]
            assert len(marked(mark)) >= 2
        finally:
            supervisor.kill()
    until(lambda: not marked(mark))

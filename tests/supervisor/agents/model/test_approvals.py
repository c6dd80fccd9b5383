"""Approvals, plans and questions in a session, answered through the relay as a front end does."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest

from sandbank_agent import Conflict, connect
from sandbank_agent.wire import REQUESTS
from sandbank_relay.node import presence
from sandbank_supervisor import AgentSpec, Session, SubagentType
from sandbank_supervisor.policy import Decision, Person, Policy
from sandbank_supervisor.runs import known_record, list_runs, live_token
from support.models import KEY, MODELS, Call, turns
from support.waiting import eventually

CLAUDE = MODELS["anthropic"]
ASKS = Policy(require_approval=[{"tool": "Bash"}, {"tool": "Edit"}, {"tool": "Write"}])
OPTIONS = [{"label": label, "description": label} for label in ("Red", "Blue")]
QUESTION = {"id": "colour", "header": "Paint", "question": "Which?", "options": OPTIONS}


class Operator:
    """Someone in another process, with the run's token."""

    def __init__(self, client):
        self.call = client.call

    async def questions(self, count=1):
        async with asyncio.timeout(60):
            while True:
                rows = (await self.call("message.questions"))["questions"]
                rows = [row for row in rows if not (row["abandoned"] or row["type"] in REQUESTS)]
                if len(rows) == count:
                    return rows
                await asyncio.sleep(0.01)

    async def reply(self, question, **payload):
        await self.call("message.reply", id=question["id"], payload=payload, strict=True)


@asynccontextmanager
async def opened(**options):
    async with Session(["local"], **options) as session:
        [run] = list_runs()
        url, token = known_record(run)["relayUrl"], live_token(run)
        async with connect(url, session_id=run.id, name="orchestrator", token=token) as client:
            yield session, Operator(client)


async def start(session, server, replies, **options):
    server.script = turns({"": [*replies, "Done."]})
    return await session.spawn("lead", model=CLAUDE, prompt="Work.", **{"policy": ASKS, **options})


async def test_an_edit_waits_with_its_diff_and_the_first_answer_stands(server, project):
    (project / "f").write_text(f"key = {KEY}\ndebug = 1\n")
    edit = {"file_path": "f", "old_string": "debug = 1", "new_string": "debug = 0"}
    async with opened(approvals="wait") as (session, operator):
        mail = []
        session.on_message(mail.append)
        calls = [Call("Edit", **edit) for _ in range(3)]
        agent = await start(session, server, calls, files=project)

        [question] = await operator.questions()
        assert (question["from"], question["payload"]["agent"]) == ("orchestrator", "lead")
        diff = "--- f\n+++ f\n@@ -1,2 +1,2 @@\n key = [secret]\n-debug = 1\n+debug = 0\n"
        assert question["payload"]["diff"] == diff
        assert question["payload"]["expiresAt"] > question["timestamp"]
        [lead] = (await operator.call("session.agents"))["agents"]
        assert lead["condition"] == "waiting"
        await operator.reply(question, approved=False, reason="Not yet.")
        with pytest.raises(Conflict, match="first answer stands"):
            await operator.reply(question, approved=True)

        [question] = await operator.questions()
        (agent.files / "f").write_text("other = 1\ndebug = 1\n")
        await operator.reply(question, approved=True)
        await operator.reply(*await operator.questions(), approved=True)
        await agent.wait(60)
    denied, changed, done = server.last().results
    assert "approval was denied: Not yet." in denied["error"]
    assert "changed while it waited" in changed["error"]
    assert (done, mail, session.unread) == ({"replacements": 1}, [], [])
    assert (agent.files / "f").read_text() == "other = 1\ndebug = 0\n"


async def test_a_yes_for_the_run_covers_that_tool_for_every_agent(server):
    calls = [Call("Bash", command="true"), Call("Bash", command="true")]
    steps = [*calls, Call("Write", file_path="f", content="x"), "Done."]
    server.script = lambda request: steps[len(request.results)]
    async with opened(approvals="wait") as (session, operator):
        await session.spawn_all(
            [AgentSpec("a", model=CLAUDE, prompt="Go", policy=ASKS, replicas=2)]
        )
        first, _ = await operator.questions(2)
        await operator.reply(first, approved=True, always=True)
        await eventually(lambda: sum(len(each.results) == 2 for each in server.requests) == 2)
        for question in await operator.questions(2):
            assert question["payload"]["diff"].startswith("--- /dev/null\n+++ f\n")
            await operator.reply(question, approved="yes")
        await session.wait_all(60)
    ran, ran_again, refused = server.last().results
    assert ran["exit_code"] == ran_again["exit_code"] == 0 and "denied" in refused["error"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, 'To wait for a person, set approvals = "wait"'),
        ({"approvals": "wait", "approval_timeout": 0.05}, "obody answered within 0.05 s"),
    ],
)
async def test_without_an_answer_the_refusal_says_why(server, options, cause):
    calls = [Call("Bash", command="true"), Call("AskUser", questions=[QUESTION])]
    async with opened(**options) as (session, operator):
        await (await start(session, server, calls, tools=["Bash", "AskUser"])).wait(60)
        assert (await operator.call("message.questions"))["questions"] == []
    assert [cause in result["error"] for result in server.last().results] == [True, True]


async def test_a_person_gets_each_request_unless_someone_else_is_first(server):
    seen, cancelled = [], asyncio.Event()

    async def approve(approval):
        seen.append(approval)
        if approval.tool == "ExitPlanMode":
            return Decision(False, "Too vague.")
        try:
            await asyncio.Future()
        finally:
            cancelled.set()

    person = Person(approve, ask=lambda agent, questions: {"colour": questions[0].options[1].label})
    calls = [
        Call("Bash", command=f"echo {KEY} | wc -c"),
        Call("AskUser", questions=[QUESTION]),
        Call("EnterPlanMode", reason="r"),
        Call("ExitPlanMode", plan="Do it."),
    ]
    async with opened(person=person) as (session, operator):
        agent = await start(session, server, calls, tools=[call.tool for call in calls])
        await eventually(lambda: seen)
        await operator.reply(*await operator.questions(), approved=True)
        await agent.wait(60)
        assert cancelled.is_set()
    command, plan = seen
    assert command.args["command"] == "echo [secret] | wc -c"
    assert (command.needs[0].kind, plan.args) == ("sandbox.shell", {"plan": "Do it."})
    ran, asked, _, submitted = server.last().results
    assert int(ran["stdout"]) == len(KEY) + 1
    assert asked == {"answers": {"colour": "Blue"}} and "Too vague." in submitted["error"]


async def test_a_steer_withdraws_the_question(server, interruptible):
    async with opened(approvals="wait") as (session, operator):
        calls = [Call("Bash", command="touch made"), Call("Wait")]
        agent = await start(session, server, calls)
        [question] = await operator.questions()
        await session.send("lead", "steer", "Stop that.", priority="steer")
        await operator.questions(0)
        with pytest.raises(Conflict, match="'lead' no longer waits"):
            await operator.reply(question, approved=True)
    assert not (agent.files / "made").exists()


FORGER = """
import json, sys
from sandbank_agent import Client, SandbankError
with Client() as agent:
    payload = {"agent": "lead", "tool": "Bash", "args": {"command": "ls"}}
    try:
        agent.call("message.reply", id=sys.argv[1], payload={"approved": True})
    except SandbankError as error:
        print(json.dumps([error.reason, agent.ask("orchestrator", "sandbank.approval", payload)]))
"""


async def test_an_agent_can_neither_approve_nor_forge_a_request(server, project):
    (project / "forge.py").write_text(FORGER)
    seen = []
    person = Person(lambda approval: seen.append(approval.args["command"]) or asyncio.Future())
    async with opened(person=person) as (session, operator):
        lead = await start(session, server, [Call("Bash", command="touch made")])
        [real] = await operator.questions()
        forger = await session.spawn("forger", f"python3 forge.py {real['id']}", files=project)
        _, forged = await operator.questions(2)
        await operator.reply(forged, approved=True, always=True)
        assert json.loads((await forger.wait(60)).summary)[0] == "not_found"
        assert await operator.questions() == [real]
        await operator.reply(real, approved=False)
        await lead.wait(60)
    assert seen == ["touch made"] and not (lead.files / "made").exists()


async def test_a_child_that_waits_for_a_person_lets_another_work(server):
    server.script = turns({"Ask": [Call("Bash", command="true"), "Asked."], "Other": ["Other."]})
    types = {"child": SubagentType(model=CLAUDE, policy=ASKS)}
    async with opened(approvals="wait", subagents=types, max_concurrent=1) as (session, operator):
        first = asyncio.create_task(session.task("Ask.", "child"))
        [question] = await operator.questions()
        assert (await session.task("Other.", "child")).result == "Other."
        await operator.reply(question, approved=True)
        assert (await first).result == "Asked."


async def test_waiting_for_a_person_is_no_stall(server, monkeypatch):
    monkeypatch.setattr("sandbank_supervisor.session.waits.POLL", 0.05)
    options = {"approvals": "wait", "on_deadlock": "fail"}
    async with opened(**options, subagents={"sh": SubagentType(command="sh")}) as both:
        session, operator = both
        policy = Policy(require_approval=[{"tool": "Task"}])
        lead = await session.spawn("lead", "sandbank-agent task sh 'echo hi'", policy=policy)
        waiting = asyncio.create_task(lead.wait())
        [question] = await operator.questions()
        with monkeypatch.context() as patch:  # Only here, since starting a Task may take longer.
            patch.setattr(presence, "STANDSTILL_SECONDS", 0.1)
            assert not (await asyncio.wait([waiting], timeout=2))[0]
        await operator.reply(question, approved=True)
        assert json.loads((await waiting).summary)["result"] == "hi"

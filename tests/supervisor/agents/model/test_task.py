import asyncio
import json
import threading
import time

import pytest
from pydantic_ai import Agent

from sandbank_agent import Client
from sandbank_relay.node import presence
from sandbank_supervisor import AgentSpec, Session, SessionEnded, SubagentType
from sandbank_supervisor.agents import ContextOptions, ToolOptions, tools_with_task
from sandbank_supervisor.agents.tools import ResultCache
from sandbank_supervisor.sandboxes import provider_named
from support.command import Sandbank
from support.models import MODELS, Call, Failure, turns
from support.relay import until

CLAUDE = MODELS["anthropic"]
TYPES = {"coder": SubagentType(description="Changes code.")}


def task(prompt, **more):
    return Call("Task", description="a task", prompt=prompt, subagent_type="coder", **more)


def reply(request):
    id = request.said.split('question_id="')[1].split('"')[0]
    return Call("Reply", question_id=id, message="Blue.")


@pytest.fixture
async def session():
    async with Session(["bubblewrap"], subagents=TYPES) as session:
        yield session


async def lead(session, model=CLAUDE, **options):
    agent = await session.spawn("lead", model=model, prompt="Lead.", **options)
    await agent.wait(40)
    return agent


async def test_a_model_that_calls_task_without_end_stops_at_the_limit(server, model):
    server.script = lambda request: task("Go deeper.")
    types = {"coder": SubagentType(max_steps=3)}
    async with Session(["bubblewrap"], subagents=types, max_agents=4) as session:
        agent = await lead(session, model, max_steps=3)
    assert agent.completion.status == "failure"
    assert len(session.agents) == 4
    assert all(each.completion for each in session.agents)
    assert "max_agents" in server.last("Lead").results[-1]["error"]


async def test_a_result_of_a_megabyte_leaves_the_parents_context_small(session, server, model):
    def measure(request):
        return Call("Bash", command=f"wc -c < {request.results[0]['result_file']}")

    server.script = turns({"Lead": [task("Report."), measure, "Done."], "Report": ["x" * 10**6]})
    await lead(session, model)
    first, last = server.requests[0], server.last("Lead")
    assert len(json.dumps(last.body)) - len(json.dumps(first.body)) < 20_000
    assert last.results[1]["stdout"].strip() == "1000000"


async def test_a_childs_failure_reaches_the_parent_with_its_partial_result(session, server):
    child = [["Half done.", Call("Write", file_path="half", content="")], Failure(400, "refused")]
    server.script = turns({"Lead": [task("Try.", tools=["Write"]), "Noted."], "Try": child})
    agent = await lead(session)
    [result] = server.last("Lead").results
    assert result["result"] == "Half done." and "refused" in result["error"]
    assert server.last("Try").tools == ["Write", "Fail"]
    assert (agent.files / "half").exists()


def test_a_model_that_gives_up_fails_its_task_and_the_run(server, tmp_path):
    sandbank = Sandbank(tmp_path)
    (sandbank.folder / "team.toml").write_text(f"""
        agents.lead = {{ model = "{CLAUDE}", prompt = "Lead." }}
        subagents.coder = {{ policy.allowed_tools = [] }}
    """)
    child = [Call("Fail", why="?"), ["Looked.", Call("Fail", reason="No compiler.")]]
    server.script = turns({"Lead": [task("Try."), Call("Fail", reason="Nor can I.")], "Try": child})
    done = sandbank.here("run", "--json", env=server.env)
    [result] = server.last("Lead").results
    assert (result["result"], result["error"]) == ("Looked.", "the model gave up: No compiler.")
    ended = json.loads(done.stdout)["agents"][0]
    assert (done.returncode, ended["summary"]) == (1, "the model gave up: Nor can I.")


async def test_a_parent_counts_while_it_works_and_not_while_it_waits(
    server, impatient, interruptible
):
    """The parent works, waits for its child, is asked by it, and waits again: in one place."""
    at_work, crowds = set(), []

    def alone(request):
        at_work.add(request.prompt)
        time.sleep(0.05)
        crowds.append(len(at_work))
        at_work.remove(request.prompt)
        return script(request)

    def look(_):
        states.append(session.agents[1].state)
        return Call("Wait")

    states = []
    parent = [task("Dig.", background=True), Call("Bash", command="sleep .5"), look, reply]
    child = [Call("Ask", to="coder-1", message="Where?"), Call("ListAgents"), "Gold."]
    script = turns({"Lead": [*parent, "Soon.", "Rich."], "Dig": child})
    server.script = alone
    async with Session(["bubblewrap"], subagents=TYPES, max_concurrent=1) as session:
        ended = await asyncio.wait_for(session.task("Lead.", "coder", model=CLAUDE), 60)
    assert (ended.result, states, max(crowds)) == ("Rich.", ["starting"], 1)


async def test_a_child_that_waits_for_its_waiting_parents_lock_is_a_deadlock(server, impatient):
    def lock():
        return Call("Lock", path="src")

    # As the session closes, the child may get the lock just before it is stopped.
    server.script = turns({"Lead": [lock(), task("Edit.")], "Edit": [lock(), Call("Wait")]})
    async with Session(["bubblewrap"], subagents=TYPES, on_deadlock="fail") as session:
        why = "'coder-1' waits for 'lead' to free the lock 'src'; 'lead' waits for its Task"
        with pytest.raises(SessionEnded, match=why):
            await lead(session)


async def test_models_that_ask_each_other_and_take_their_time_are_no_deadlock(
    server, impatient, interruptible, sandbank_relay
):
    def both_think_in_a_circle():
        listing = watcher.call("session.agents")
        conditions = [agent["condition"] for agent in listing["agents"]]
        return (listing["cycles"], conditions) == ([["a", "b"]], ["running", "running"])

    def talk(request):
        if not request.results:
            both.wait()
            return Call("Ask", to=request.prompt, message="Well?")
        if len(request.results) > 1:
            return "Done."
        if both.wait() == 0:
            until(both_think_in_a_circle)
            time.sleep(2 * presence.STANDSTILL_SECONDS)
            shown.append(watcher.call("session.agents"))
        both.wait()
        return reply(request)

    server.script, both = talk, threading.Barrier(2, timeout=30)
    url, token, shown = sandbank_relay.url, sandbank_relay.admin_token, []
    async with Session(["bubblewrap"], relay=url, admin_token=token, on_deadlock="fail") as session:
        with Client(url, session_id=session.id, token=token) as watcher:
            await session.spawn_all(AgentSpec(a, model=CLAUDE, prompt=b) for a, b in ("ab", "ba"))
            assert [each.summary for each in await session.wait_all(40)] == ["Done."] * 2
    assert (shown[0]["cycles"], shown[0]["deadlocks"]) == ([["a", "b"]], [])
    assert [agent["condition"] for agent in shown[0]["agents"]] == ["running", "running"]


async def test_models_that_wait_for_mail_without_a_limit_are_a_stall(server, impatient):
    server.script = turns({"Lead": [task("Listen.")], "Listen": [Call("Wait")]})
    async with Session(["bubblewrap"], subagents=TYPES, on_deadlock="fail", timeout=40) as session:
        await session.spawn("lead", model=CLAUDE, prompt="Lead.")
        why = "stalled.*: 'lead' waits for its Task 'coder-1'; 'coder-1' waits for mail"
        with pytest.raises(SessionEnded, match=why):
            await session.wait_all()


async def test_a_model_that_sets_a_limit_on_any_of_its_waits_is_no_stall(server, impatient):
    server.script = turns(
        {
            "Limited": [Call("Wait", timeout=1.2), "Done."],
            "Both": [[Call("Wait"), Call("Wait", timeout=30)], "Done."],
        }
    )

    async def run(prompt):
        async with Session(["bubblewrap"], on_deadlock="fail") as session:
            agent = await session.spawn("lead", model=CLAUDE, prompt=prompt)
            waiting = asyncio.create_task(agent.wait())
            while not any(request.prompt == prompt for request in server.requests):
                await asyncio.sleep(0.05)
            if prompt == "Both." and not (await asyncio.wait([waiting], timeout=1.5))[0]:
                await session.send("lead", "stop", priority="steer")
            return (await waiting).summary

    async with asyncio.timeout(40):
        assert await asyncio.gather(run("Limited."), run("Both.")) == ["Done."] * 2


async def test_a_background_task_keeps_its_parent_from_ending(session, server):
    answered = threading.Event()
    server.script = turns(
        {
            "Lead": [task("Dig.", background=True), lambda _: answered.set() or "Soon.", "Gold."],
            "Dig": [lambda _: answered.wait(20) and "Found gold."],
        }
    )
    agent = await lead(session)
    assert agent.completion.summary == "Gold."
    assert server.last("Lead").results == [{"subagent": "coder-1", "background": True}]
    assert "Found gold." in server.last("Lead").said


async def test_a_parent_that_waits_for_its_child_still_answers_it(session, server, interruptible):
    answered = threading.Event()
    server.script = turns(
        {
            "Lead": [task("Paint."), reply, lambda _: answered.set() or "Soon.", "Done."],
            "Paint": [
                Call("Ask", to="lead", message="Colour?"),
                lambda request: answered.wait(20) and f"It is {request.results[0]['reply']}",
            ],
        }
    )
    assert (await lead(session)).completion.summary == "Done."
    assert server.last("Lead").results[0]["background"]
    assert "It is Blue." in server.last("Lead").said.partition('<late_result tool="Task"')[2]


async def test_cancelling_a_parent_ends_its_child(session, server):
    running = threading.Event()
    child = [lambda _: running.set() or Call("Bash", command="sleep 100")]
    server.script = turns({"Lead": [task("Sleep.")], "Sleep": child})
    agent = await session.spawn("lead", model=CLAUDE, prompt="Lead.")
    assert await asyncio.to_thread(running.wait, 20)
    await agent.cancel()
    assert [(await each.wait(20)).status for each in session.agents] == ["cancelled"] * 2
    assert session.list_sandboxes() == []


async def test_options_reach_a_model_and_its_child(server):
    options = {
        "context_options": ContextOptions(max_tokens=1, environment={"team": "payments"}),
        "tool_options": {"Bash": ToolOptions(blocked_commands=["rm"])},
    }
    other = Call("Task", description="d", prompt="Other.", subagent_type="other")
    same = [Call("Bash", command="rm x"), "No."]
    server.script = turns({"Lead": [[task("Same."), other], "Done."], "Same": same, "Other": ["."]})
    types = {**TYPES, "other": SubagentType(model=MODELS["openai"], description="Long. " * 99)}
    async with Session(["bubblewrap"], subagents=types) as session:
        await lead(session, **options)
    last = [server.last(prompt) for prompt in ("Lead", "Same", "Other")]
    assert types["other"].description in str(last[0].body["tools"])
    assert all("<team>payments</team>" in request.system for request in last)
    assert ["critical" in request.said for request in last] == [True, True, False]
    assert "error" in last[1].results[0]


async def test_the_cache_answers_until_a_background_task_ends(session, server, project):
    def read(_=None):
        return Call("Read", file_path="f")

    def unseen_write(_):
        (session.agents[0].files / "f").write_text("unseen")
        return read()

    (project / "f").write_text("first")
    asked = threading.Event()
    own = [read, unseen_write, task("Change.", background=True), lambda _: asked.set() or "Soon."]
    child = [lambda _: asked.wait(20) and Call("Bash", command="echo merged >f"), "Did."]
    server.script = turns({"Lead": [*own, read, "Done."], "Change": child})
    await lead(session, files=project, result_cache=True)
    first, cached, _, last = server.last("Lead").results
    assert cached == first and "merged" in last["content"]


async def test_plan_mode_blocks_task(session, server):
    by_mail = Call("Ask", to="orchestrator", type="sandbank.task", message={"prompt": "Edit."})
    calls = [Call("EnterPlanMode", reason="r"), task("Edit."), by_mail]
    server.script = turns({"Lead": [calls, "Done."]})
    await lead(session, tools=["EnterPlanMode", "Task", "Ask"])
    _, called, asked = server.last().results
    assert "plan mode" in called["error"] and "reserved by Sandbank" in asked["error"]


async def test_plain_pydantic_ai_sees_a_write_after_a_cached_read(session, server, model, project):
    def read():
        return Call("Read", file_path="f")

    def write(content):
        return Call("Write", file_path="f", content=content)

    (project / "f").write_text("first")
    own = [read(), read(), write("second"), read(), task("Change."), read(), "Done."]
    server.script = turns({"Lead": own, "Change": [read(), write("third"), "Changed."]})
    cache, sandbox = ResultCache(), await provider_named("bubblewrap").create(workdir=project)
    try:
        options = {"model": model, "names": ["Read", "Write"], "cache": cache}
        tools = tools_with_task(session, sandbox, files=project, **options)
        assert (await Agent(model, toolsets=[tools]).run("Lead.")).output == "Done."
        await tools.close()
    finally:
        await sandbox.destroy()
    reads = [str(server.last("Lead").results[n]) for n in (0, 1, 3, 5)]
    assert all(map(str.__contains__, reads, ["first", "first", "second", "third"]))
    assert cache.stats().hits == 1
    assert server.last("Change").tools == ["Read", "Write", "Fail"]

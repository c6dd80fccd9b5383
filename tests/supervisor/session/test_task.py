"""Task with sub-agents that are plain commands, in real sandboxes."""

import asyncio
import json
import shlex

import pytest

from sandbank_supervisor import AgentSpec, Session, SubagentType, SupervisorError, TaskRefused
from sandbank_supervisor.agents import Person, Policy
from sandbank_supervisor.session import folder
from sandbank_supervisor.specs import budget
from sandbank_supervisor.workspace import WorkspaceError
from support.programs import require
from support.waiting import eventually, skip_ahead

SHELL = {"sh": SubagentType(command="sh")}
"""The prompt is the script."""


def python(code):
    head = "import json, sandbank_agent\nagent = sandbank_agent.Client()\n"
    return f"python3 -c {shlex.quote(head + code)}"


def task(script, type="sh"):
    return f"sandbank-agent task {type} {shlex.quote(script)}"


async def answer_of(session, command, **options):
    completion = await (await session.spawn("lead", command, **options)).wait(90)
    assert completion.status == "success", completion.summary
    return completion.result or completion.summary


@pytest.fixture
async def session():
    async with Session(["local"], subagents=SHELL) as session:
        yield session


async def test_the_prompt_goes_in_and_the_output_comes_back(provider):
    seen = []
    async with Session([provider], subagents={"up": SubagentType(command="tr a-z A-Z")}) as session:
        session.on_activity(seen.append)
        first, second = await asyncio.gather(
            session.task("one", "up", description="shout"),
            session.task("x" * 300_000, "up", description="d" * 201),
        )
    assert (first.subagent, first.result, first.error) == ("up-1", "ONE", None)
    assert (second.subagent, second.result) == ("up-2", "X" * 300_000)
    assert second.description == "d" * 199 + "…"
    events = [each for each in seen if each.data["subagent"] == "up-1"]
    assert [each.type for each in events] == ["start", "done", "complete"]
    assert {each.data["description"] for each in events} == {"shout"}


@pytest.mark.parametrize("fails", [False, True])
async def test_nothing_runs_before_the_files_are_there(session, tmp_path, monkeypatch, fails):
    async def late(*args, fork=folder.fork):
        await eventually(lambda: session.agents[1].provider)
        if fails:
            raise WorkspaceError("the disk is full")
        return await fork(*args)

    monkeypatch.setattr(folder, "fork", late)
    (project := tmp_path / "project").mkdir()
    (project / "f").write_text("there")
    lead = await session.spawn(
        "lead", "sandbank-agent task sh 'cat f'", files=project, tools=["Task"]
    )
    await lead.wait()
    assert session.agents[1].completion.summary == (
        "could not be run: the disk is full" if fails else "there"
    )


async def test_a_task_from_a_sandbox_needs_its_grant(session):
    policy = Policy(grants=[{"kind": "agent.task", "id": "another"}])
    answer = await answer_of(session, f"! {task('true')} 2>&1", policy=policy)
    assert "no grant allows start agent.task sh" in answer


@pytest.mark.parametrize("rule", [{"tool": "Task"}, {"kind": "agent.task", "id": "sh"}])
async def test_a_task_from_a_sandbox_waits_for_approval(rule):
    person = Person(approve=lambda call: (call.agent, call.args["prompt"]) == ("lead", "echo yes"))
    policy = Policy(require_approval=[rule])
    async with Session(["local"], subagents=SHELL, person=person) as session:
        command = f"{task('echo no')} 2>&1; {task('echo yes')} --raw"
        answer = await answer_of(session, command, policy=policy)
    assert "approval was denied" in answer and answer.endswith("yes")
    assert [agent.name for agent in session.agents] == ["lead", "sh-1"]


async def test_a_child_has_its_own_inbox_and_may_complete_itself(session):
    script = python("agent.complete(result={'got': agent.recv(wait=20)[0].payload})")
    running = asyncio.create_task(session.task(script, "sh"))
    await eventually(session.list_sandboxes)
    await session.send("sh-1", "hint", "left", priority="steer")
    assert json.loads((await running).result) == {"got": "left"}


@pytest.mark.parametrize(
    ("ending", "cause"), [("echo oops >&2; exit 3", "exit status 3"), ("sleep 300", "timed out")]
)
async def test_a_failure_comes_with_the_partial_result(ending, cause):
    seen = []
    async with Session(["local"], subagents={"sh": SubagentType(command="sh", timeout=100)}) as s:
        s.on_activity(seen.append)
        running = asyncio.create_task(s.task(f"echo half; {ending}", "sh"))
        if cause == "timed out":
            await eventually(lambda: s.list_sandboxes() and "half" in s.agents[0].log.read_text())
            skip_ahead(100)
        ended = await running
    assert ended.result == "half"
    assert cause in ended.error
    assert (seen[-1].type, seen[-1].data["status"]) == ("complete", "failure")


async def test_two_children_edit_one_file(provider, tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "a.txt").write_text("1\n2\n3\n4\n5\n")
    (project / "b.txt").write_text("old\n")
    lead = python("""
from concurrent.futures import ThreadPoolExecutor
def edit(line):
    wait = 'until [ $(sandbank-agent context keys --raw | wc -l) = 2 ]; do sleep .05; done'
    edits = f'sed -i s/{line}/new/ a.txt; echo {line} > b.txt'
    return agent.task(f'sandbank-agent context set {line} 1; {wait}; {edits}', 'sh')
agent.complete(result=list(ThreadPoolExecutor().map(edit, '15')))
""")
    async with Session([provider], subagents=SHELL) as session:
        results = await answer_of(session, lead, files=project)
    files = session.agents[0].files
    assert (files / "a.txt").read_text() == "new\n2\n3\n4\nnew\n"
    (conflict,) = [each for result in results for each in result.get("conflicts", ())]
    assert conflict["path"] == "b.txt"
    assert {(files / path).read_text() for path in ("b.txt", conflict["copy"])} == {"1\n", "5\n"}
    assert (project / "b.txt").read_text() == "old\n"


async def test_a_long_result_is_a_preview_and_a_file(provider):
    lead = python("""
ended = agent.task('seq 200000', 'sh')
agent.complete(result=[ended['result'], open(ended['result_file']).read().split()[100000]])
""")
    async with Session([provider], subagents=SHELL) as session:
        preview, middle = await answer_of(session, lead)
    assert len(preview) < 8200
    assert preview.startswith("1\n2\n") and preview.endswith("\n200000")
    assert ".sandbank/results/sh-1.txt" in preview
    assert middle == "100001"


async def test_listeners_and_the_unread_mail_never_show_a_task(session):
    heard = []
    session.on_message(heard.append)
    lead = f"{task('echo hi')} --raw && sandbank-agent send orchestrator bye > /dev/null"
    assert await answer_of(session, lead) == "hi"
    await session.close()
    assert [message.type for message in heard] == ["bye"]
    assert [agent.name for agent in session.agents] == ["lead", "sh-1"]
    assert session.unread == []


async def test_a_repeated_request_starts_one_child(session):
    lead = python("""
ask = dict(to='orchestrator', type='sandbank.task', ask=True, idempotencyKey='k')
ask['payload'] = {'prompt': 'echo once', 'subagent_type': 'sh'}
(id,) = {agent.call('message.send', **ask)['id'] for _ in range(3)}
print(agent.call('message.await', id=id, wait=20000)['reply']['payload']['result'])
""")
    assert await answer_of(session, lead) == "once"
    assert len(session.agents) == 2


async def test_cancelling_an_agent_cancels_its_descendants(provider, sleepers):
    async with Session([provider], subagents=SHELL) as session:
        lead = await session.spawn("lead", task(task(f"touch begun; {sleepers.line}")))
        await eventually(sleepers.pids)
        await lead.cancel()
        assert not sleepers.pids()
        assert [(a.name, a.parent, a.completion.status) for a in session.agents] == [
            ("lead", None, "cancelled"),
            ("sh-1", "lead", "cancelled"),
            ("sh-2", "sh-1", "cancelled"),
        ]
        assert (lead.files / "begun").exists()


async def test_cancelling_the_call_cancels_the_child(session, sleepers):
    running = asyncio.create_task(session.task(sleepers.line, "sh"))
    await eventually(sleepers.pids)
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert not sleepers.pids()


@pytest.mark.parametrize(
    "lead",
    [
        task("sleep 300") + " --timeout 0.3; sleep 300",
        f"[ -e again ] && exec sleep 300; touch again; {task('sleep 300')} & "
        "until sandbank-agent agents --raw | grep -q sh-1; do sleep .05; done; exit 1",
    ],
    ids=["timeout", "restart"],
)
async def test_a_task_that_nobody_waits_for_is_cancelled(session, lead):
    lead = await session.spawn("lead", lead, restarts=1)
    await eventually(lambda: len(session.agents) == 2)
    assert (await session.wait_for("sh-1", 60)).status == "cancelled"
    assert lead.completion is None


async def test_a_waiting_parent_holds_no_place_and_depth_ends_the_chain():
    again = {"again": SubagentType(command=task("go", "again") + " --raw")}
    async with Session(["local"], subagents=again, max_concurrent=1, max_depth=3) as session:
        await asyncio.wait_for(session.task("go", "again"), 30)
    assert [agent.depth for agent in session.agents] == [1, 2, 3]
    assert "max_depth allows 3" in session.agents[-1].completion.summary


async def test_no_more_than_max_concurrent_work_at_once(tmp_path):
    script = f"until [ -e {tmp_path}/go ]; do sleep .05; done; sleep .3"
    async with Session(["local"], subagents=SHELL, max_concurrent=2) as session:
        counts = []
        session.on_sandbox_state(
            lambda _: counts.append(sum(agent.state == "running" for agent in session.agents))
        )
        running = asyncio.gather(*(session.task(script, "sh") for _ in range(5)))
        await eventually(lambda: 2 in counts)
        (tmp_path / "go").touch()
        ended = await running
    assert max(counts) == 2
    assert [each.error for each in ended] == [None] * 5


async def test_one_that_waits_for_a_queued_sibling_makes_room_for_it(impatient):
    script = python("""
while len(agent.agents()) < 2:
    pass
print(agent.wait_for('sh-2').summary)
""")
    async with Session(["local"], subagents=SHELL, max_concurrent=1) as session:
        both = asyncio.gather(session.task(script, "sh"), session.task("echo 2", "sh"))
        ended = await asyncio.wait_for(both, 30)
    assert [each.result for each in ended] == ["2", "2"]


async def test_a_result_waits_until_its_parent_has_a_place_again():
    async with Session(["local"], subagents=SHELL, max_concurrent=1) as session:
        await asyncio.gather(session.task(task("true"), "sh"), session.task("sleep .3", "sh"))
    ends = sorted(session.agents, key=lambda agent: agent.completion.timestamp)
    assert [agent.name for agent in ends] == ["sh-3", "sh-2", "sh-1"]


async def test_max_agents_counts_every_agent_ever_started():
    async with Session(["local"], subagents=SHELL, max_agents=3) as session:
        await answer_of(session, f"while {task('true')}; do :; done")
    assert len(session.agents) == 3
    assert "max_agents allows 3" in session.agents[0].completion.summary


async def test_without_limits_the_sub_agents_are_still_counted(session, monkeypatch):
    monkeypatch.setattr(budget, "DEFAULT_SUBAGENTS", 1)
    await session.task("true", "sh")
    with pytest.raises(TaskRefused, match="unless max_agents is set"):
        await session.task("true", "sh")


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        ({"subagent_type": "shh"}, "the types are: sh"),
        ({"subagent_type": "sh", "tools": ["Fly"]}, "'Fly' cannot be passed on"),
        ({"subagent_type": "sh", "tools": "Read"}, "must be a list"),
        ({"subagent_type": "../up", "tools": []}, "1 to 64 letters"),
        ({"system_prompt": "Be brief."}, "no model to inherit"),
        ({"subagent_type": "sh", "prompt": " "}, "says what to do"),
    ],
)
async def test_a_request_that_cannot_work_starts_nothing(session, arguments, why):
    with pytest.raises(TaskRefused, match=why):
        await session.task(**{"prompt": "true", **arguments})
    assert session.agents == []


async def test_a_child_gets_no_more_than_its_parent(tmp_path, monkeypatch):
    require("bwrap")
    monkeypatch.setenv("SHARED", "shared")
    monkeypatch.setenv("PRIVATE", "private")
    (data := tmp_path / "data").mkdir()
    types = {
        **SHELL,
        "bare": SubagentType(command="sh", pass_env=[], mounts=[]),
        "leaf": SubagentType(command="sh", tools=["Read"]),
        "online": SubagentType(command="sh", network=True),
        "secret": SubagentType(command="sh", pass_env=["PRIVATE"]),
        "wider": SubagentType(command="sh", mounts=[tmp_path]),
    }
    lead = python(f"""
def attempt(type, script='echo $SHARED$PRIVATE; ls -d {data} || true', **options):
    try:
        ended = agent.task(script, type, **options)
        return ended.get('error') or ended['result']
    except sandbank_agent.TaskRefused as error:
        return str(error)
found = {{type: attempt(type) for type in {list(types)}}}
found['leaf'] = attempt('leaf', {task("true")!r})
found['web'] = attempt('sh', tools=['WebFetch'])
agent.complete(result=found)
""")
    async with Session(["bubblewrap"], subagents=types) as session:
        found = await answer_of(session, lead, pass_env=["SHARED"], mounts=[data])
    assert (found["sh"], found["bare"]) == (f"shared\n{data}", "")
    assert "does not have the tool Task" in found["leaf"]
    assert "'WebFetch' cannot be passed on" in found["web"]
    for type in ("online", "secret", "wider"):
        assert "which its parent lacks" in found[type]


async def test_a_model_without_its_key_is_refused_before_anything_starts(session, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)
    team = [AgentSpec("a", "true"), AgentSpec("b", model="anthropic:any", prompt="Go.")]
    with pytest.raises(SupervisorError, match="ANTHROPIC_API_KEY"):
        await session.spawn_all(team)
    assert session.agents == []

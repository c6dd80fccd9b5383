"""Spawning, and what the agents of a session learn of each other."""

import asyncio
import json

import pytest

from sandbank_supervisor import AgentSpec, Session, SessionEnded, SupervisorError, UnreadMessage
from sandbank_supervisor.runs import list_runs
from sandbank_supervisor.sandboxes import UnknownProvider, UnsupportedOption
from support.agents import AWAIT_MAIL, python
from support.waiting import eventually, skip_ahead


async def test_a_team_is_registered_before_any_of_it_starts(session):
    first = AgentSpec("first", python("print(*[a.name for a in agent.agents()])"))
    replicas = AgentSpec("w", "echo $SANDBANK_REPLICA/$SANDBANK_REPLICAS", replicas=3)
    single = AgentSpec("last", "echo ${SANDBANK_REPLICA-unset}")
    await session.spawn_all([first, replicas, single])
    assert [completion.summary for completion in await session.wait_all()] == [
        "first w-1 w-2 w-3 last",
        *("1/3", "2/3", "3/3"),
        "unset",
    ]


async def test_a_failure_is_told_to_all_but_fellow_replicas(session):
    worker = f'[ "$SANDBANK_REPLICA" = 1 ] && exit 7; {AWAIT_MAIL}'
    specs = [AgentSpec("lead", AWAIT_MAIL), AgentSpec("w", worker, replicas=2)]
    lead, failed, fellow = await session.spawn_all(specs)
    (notice,) = json.loads((await lead.wait()).summary)
    assert (notice["from"], notice["type"]) == ("orchestrator", "agent.failed")
    assert notice["payload"] == {
        "name": "w-1",
        "status": "failure",
        "summary": "ended with exit status 7",
        "result": None,
        "timestamp": (await failed.wait()).timestamp,
        "reason": "ended",
    }
    await session.send("w-2", "stop")
    assert [message["type"] for message in json.loads((await fellow.wait()).summary)] == ["stop"]


async def test_daemons_are_not_waited_for_and_unread_mail_is_reported(session):
    daemon = await session.spawn("daemon", "sleep 300", daemon=True)
    await session.send("daemon", "job", {"n": 1})
    source = "agent.send('orchestrator', 'report', 5); agent.broadcast('bye'); sys.exit(1)"
    await session.spawn("w", python(source))
    assert [completion.name for completion in await session.wait_all()] == ["w"]
    await session.close()
    assert daemon.completion.status == "cancelled"
    assert sorted(session.unread, key=lambda letter: letter.inbox) == [
        UnreadMessage("daemon", "recipient_gone", "orchestrator", "job", {"n": 1}),
        UnreadMessage("daemon", "recipient_gone", "w", "bye", None),
        UnreadMessage("orchestrator", "recipient_gone", "w", "report", 5),
    ]


async def test_limits_hold_against_concurrent_spawns():
    async with Session(["local"], max_agents=3) as session:
        spawns = [session.spawn(name, "true") for name in "aabcde"]
        outcomes = await asyncio.gather(*spawns, return_exceptions=True)
        assert [agent.name for agent in session.agents] == ["a", "b", "c"]
        assert "'a' is taken" in str(outcomes[1])
        await session.wait_all()
        with pytest.raises(SupervisorError, match="max_agents allows 3"):
            await session.spawn("after-they-ended", "true")


async def test_a_refused_team_starts_nobody(session):
    good = AgentSpec("w-2", "true")
    for bad, error in [
        (AgentSpec("w", "true", replicas=2), SupervisorError),
        (AgentSpec("x", "true", replicas=10**12), SupervisorError),
        (AgentSpec("x", "true", image="debian"), UnsupportedOption),
    ]:
        with pytest.raises(error):
            await session.spawn_all([good, bad])
    assert session.agents == []


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"name": ""}, "a name has"),
        ({"name": "a\nb"}, "a name has"),
        ({"name": "a "}, "a name has"),
        ({"name": "orchestrator"}, "choose another"),
        ({"command": ["python3", "w.py"]}, "command: expected a string"),
        ({"files": "no-such-folder"}, "no folder at /.*no-such-folder"),
        ({"pass_env": "PATH"}, "pass_env: expected a list"),
        ({"pass_env": ["SANDBANK_ADMIN_TOKEN"]}, "set only by the supervisor"),
        ({"env": {"SANDBANK_AUTH_TOKEN": "x"}}, "set only by the supervisor"),
        ({"replicas": 0}, "replicas: must be at least 1"),
        ({"restarts": True}, "restarts: expected a whole number"),
        ({"timeout": float("nan")}, "timeout: should be a finite number"),
    ],
)
def test_a_bad_spec_names_its_fault(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        AgentSpec(**{"name": "w", "command": "true", **options})


async def test_any_name_gets_a_folder_of_its_own_inside_the_run(session):
    names = ["w", "W", "../..", "a/b", "wörker 一", "x" * 500]
    line = python("print(agent.name)")
    agents = await session.spawn_all(AgentSpec(name, line) for name in names)
    assert [completion.summary for completion in await session.wait_all()] == names
    assert {agent.files.resolve().parents[2] for agent in agents} == {session.folder.resolve()}
    assert len({str(agent.files).lower() for agent in agents}) == len(names)


async def test_waits_time_out_without_harm_and_answer_at_once_after_the_end(session):
    await session.spawn("w", AWAIT_MAIL)
    with pytest.raises(TimeoutError, match="'w' did not end"):
        await session.wait_for("w", 0.01)
    with pytest.raises(TimeoutError, match="had not ended: w"):
        await session.wait_all(0.01)
    with pytest.raises(SupervisorError, match="the session has: w"):
        await session.wait_for("typo")
    await session.send("w", "stop")
    completion = await session.wait_for("w")
    assert completion.status == "success"
    assert await session.wait_for("w", 0) == completion


async def test_a_live_agents_sandbox_can_be_used(each_session):
    agent = await each_session.spawn("w", f"{AWAIT_MAIL} >/dev/null; cat note")
    assert each_session.list_sandboxes() == ["w"]
    await each_session.get_sandbox("w").write_file("note", "hello")
    await each_session.send("w", "go")
    assert (await agent.wait()).summary == "hello"
    assert (each_session.list_sandboxes(), each_session.get_sandbox("w")) == ([], None)


async def test_closing_fails_waits_and_includes_spawns_in_flight(each_session, sleepers):
    agent = await each_session.spawn("early", sleepers.line)
    calls = asyncio.gather(
        agent.wait(),
        each_session.wait_all(),
        each_session.spawn("late", sleepers.line),
        return_exceptions=True,
    )
    await eventually(lambda: len(each_session.agents) == 2 and agent.state == "running")
    last = asyncio.create_task(each_session.spawn("last", sleepers.line))
    await asyncio.sleep(0)
    await each_session.close()
    assert [type(outcome) for outcome in (await calls)[:2]] == [SessionEnded] * 2
    assert [agent.completion.status for agent in each_session.agents] == ["cancelled"] * 3
    assert sleepers.pids() == []
    for call in (last, each_session.spawn("x", "true"), each_session.send("early", "hello")):
        with pytest.raises(SessionEnded):
            await call


async def test_the_sessions_timeout_closes_it(sleepers):
    async with Session(["local"], timeout=100) as session:
        agent = await session.spawn("w", sleepers.line)
        await eventually(sleepers.pids)
        skip_ahead(100)
        with pytest.raises(SessionEnded, match="timed out after 100 s"):
            await session.wait_all()
        assert (agent.completion.status, sleepers.pids()) == ("failure", [])


async def test_a_session_that_cannot_open_says_why_and_leaves_nothing(home):
    with pytest.raises(SupervisorError, match="not open"):
        await Session().send("w", "hello")
    with pytest.raises(UnknownProvider, match="Did you mean 'local'"):
        await Session(["lokal"]).__aenter__()
    assert not (home / "runs").exists()


async def test_a_bad_setting_of_the_relay_is_named(monkeypatch):
    monkeypatch.setenv("SANDBANK_SYNC", "sometimes")
    with pytest.raises(SupervisorError, match="SANDBANK_SYNC"):
        await Session(["local"]).__aenter__()
    assert [run.live for run in list_runs()] == [False]

"""However an agent ends, it has exactly one result."""

import json
import os
import signal
import threading
from datetime import UTC, datetime, timedelta

from sandbank_agent import Client, Unavailable
from sandbank_relay import EmbeddedRelay, Settings
from sandbank_supervisor import AgentSpec, Session, log
from sandbank_supervisor.agents import runner
from sandbank_supervisor.events import timestamp
from sandbank_supervisor.sandboxes import ProviderError, provider_named
from sandbank_supervisor.session import link
from support.agents import AWAIT_MAIL, python
from support.relay import until
from support.waiting import eventually, skip_ahead

ADMIN = "made-up-admin-token"
ENDINGS = {
    "completes": ("sandbank-agent complete success built", "success", "built"),
    "completes-then-crashes": ("sandbank-agent complete success ok; exit 9", "success", "ok"),
    "gives-up": ("sandbank-agent complete failure 'no spec'", "failure", "no spec"),
    "exits": ("echo one; echo two >&2", "success", "one\ntwo"),
    "exits-silently": ("true", "success", ""),
    "fails": ("echo oops >&2; exit 3", "failure", "ended with exit status 3\noops"),
    "crashes": ("echo last; kill -SEGV $$", "failure", "ended with signal SIGSEGV\nlast"),
    "prints-bytes": (r"printf 'a\377b'", "success", "a\ufffdb"),
}


async def test_each_ending_gives_one_result(each_session):
    ends = []
    each_session.on_sandbox_state(lambda a: a.state == "completed" and ends.append(a.name))
    await each_session.spawn_all(AgentSpec(name, case[0]) for name, case in ENDINGS.items())
    results = {c.name: (c.status, c.summary) for c in await each_session.wait_all()}
    await each_session.close()
    assert results == {name: case[1:] for name, case in ENDINGS.items()}
    assert sorted(ends) == sorted(ENDINGS)


async def test_a_killed_agent_fails(each_session, sleepers):
    agent = await each_session.spawn("w", f"echo working; exec {sleepers.line}")
    (pid,) = await eventually(sleepers.pids)
    os.kill(pid, signal.SIGKILL)
    assert (await agent.wait()).summary == "ended with signal SIGKILL\nworking"


async def test_children_that_hold_the_pipes_delay_nothing_and_go(each_session, sleepers):
    line = f"{sleepers.line} & {sleepers.daemonised}; {AWAIT_MAIL} >/dev/null; echo done"
    agent = await each_session.spawn("w", line)
    await eventually(lambda: len(sleepers.pids()) == 2)
    await each_session.send("w", "go")
    assert (await agent.wait(30)).summary == "done"
    assert sleepers.pids() == []


async def test_an_agent_out_of_time_is_killed_though_it_ignores_sigterm(
    each_session, sleepers, monkeypatch
):
    monkeypatch.setattr(runner, "TERMINATION_GRACE", 0.1)
    agent = await each_session.spawn("w", f"trap '' TERM; {sleepers.line}", timeout=100)
    await eventually(sleepers.pids)
    skip_ahead(100)
    completion = await agent.wait()
    assert (completion.status, completion.summary) == (
        "failure",
        "timed out after 100 s and was killed",
    )
    assert sleepers.pids() == []


async def test_a_cancelled_agent_may_clean_up_but_not_change_its_result(session, long_grace):
    trap = "trap 'sandbank-agent complete success; touch cleaned; exit' TERM"
    agent = await session.spawn("w", f"{trap}; touch ready; sleep 300 & wait")
    await eventually((agent.files / "ready").exists)
    assert (await agent.cancel()).status == "cancelled"
    assert (await agent.wait()).status == "cancelled"
    assert (agent.files / "cleaned").exists()


async def test_after_completing_an_agent_has_time_to_end(session, long_grace):
    line = f"sandbank-agent complete --result 42; {AWAIT_MAIL} > last.json"
    agent = await session.spawn("w", line)
    await eventually(lambda: agent.completion)
    await session.broadcast("bye")
    assert (await agent.wait()).result == 42
    assert json.loads((agent.files / "last.json").read_text())[0]["type"] == "bye"


async def test_an_agent_that_lingers_is_ended_and_keeps_its_result(session, sleepers, monkeypatch):
    monkeypatch.setattr("sandbank_supervisor.session.lifecycle.GRACE", 0.2)
    agent = await session.spawn("w", f"sandbank-agent complete success ok; {sleepers.line}")
    assert (await agent.wait()).summary == "ok"
    assert sleepers.pids() == []
    assert "still running 0.2 s after it completed" in agent.log.read_text()


async def test_setup_runs_first_and_its_failure_is_final(each_session):
    specs = [
        AgentSpec("good", "cat made", setup="echo noise; echo here > made"),
        AgentSpec("bad", "touch ran", setup="echo no compiler; exit 2", restarts=3),
    ]
    _, bad = await each_session.spawn_all(specs)
    summaries = [completion.summary for completion in await each_session.wait_all()]
    assert summaries == ["here", "setup failed with exit status 2\nno compiler"]
    assert bad.attempt == 1
    assert not (bad.files / "ran").exists()


async def test_a_sandbox_that_cannot_be_made_fails_its_agent(session, monkeypatch):
    async def refuse(self, **options):
        raise ProviderError("out of namespaces", "local")

    monkeypatch.setattr(type(provider_named("local")), "create", refuse)
    completion = await (await session.spawn("w", "true")).wait()
    assert completion.status == "failure"
    assert completion.summary == "could not be run: local: out of namespaces"


async def test_a_restart_keeps_inbox_and_files_but_not_the_token_or_children(
    each_session, sleepers
):
    states = []
    each_session.on_sandbox_state(lambda agent: states.append(agent.state))
    worker = python("""
        from sandbank_agent import Unauthorized
        (message,) = agent.recv(wait=60, limit=1)
        if message.attempt == 1:
            with open("token", "w") as file:
                file.write(os.environ["SANDBANK_AUTH_TOKEN"])
            os._exit(1)
        try:
            Client(token=open("token").read()).agents()
        except Unauthorized:
            agent.complete(result=[message.type, agent.recv(wait=60)[0].type])
    """)
    line = f"[ -e token ] || {sleepers.daemonised}; {worker}"
    agent = await each_session.spawn("w", line, setup="mkdir once", restarts=1)
    await each_session.send("w", "first")
    await eventually(lambda: agent.attempt == 2)
    assert sleepers.pids() == []
    await each_session.send("w", "second")
    assert (await agent.wait()).result == ["first", "second"]
    assert states == ["starting", "running", "restarting", "running", "completed"]


async def test_restarts_run_out_and_never_follow_a_result(session):
    crasher = await session.spawn("crasher", "printf x >> runs; cat runs; exit 4", restarts=2)
    quitter = await session.spawn("quitter", "sandbank-agent complete failure; exit 1", restarts=2)
    assert (await crasher.wait()).summary == "ended with exit status 4 (attempt 3)\nxxx"
    assert ((await quitter.wait()).summary, quitter.attempt) == ("", 1)


async def test_the_timeout_spans_setup_and_all_attempts(session):
    await session.spawn("crasher", "exit 1", restarts=1000, timeout=2)
    await session.spawn("stuck", "true", setup="sleep 300", timeout=1)
    assert [c.summary[:17] for c in await session.wait_all()] == [
        "timed out after 2",
        "timed out after 1",
    ]


async def test_the_log_and_the_summary_keep_the_end_within_their_limits(session, monkeypatch):
    monkeypatch.setattr(log, "MAX_FILE", 100_000)
    agent = await session.spawn("w", python("print('é' * 500_000 + 'END!')"))
    summary = (await agent.wait()).summary
    assert summary == "…" + "é" * 997 + "END!"
    assert agent.log.read_bytes().endswith(b"END!\n")
    logs = {path.name: path.stat().st_size for path in agent.log.parent.glob("output.*")}
    assert logs.keys() == {"output.log", "output.log.1"}
    assert max(logs.values()) <= 100_000


async def test_a_silent_agent_is_lost_without_the_supervisors_pings(monkeypatch):
    monkeypatch.setattr(link, "LOST_AFTER", 0.1)
    monkeypatch.setattr(link, "PINGS", 0.0001)
    async with Session(["local"]) as session:
        agent = await session.spawn("w", "sleep 300")
        await eventually(lambda: agent.completion)
    assert (agent.completion.status, agent.completion.reason) == ("failure", "lost")


async def test_the_relay_keeps_seeing_a_silent_agent_while_the_loop_is_blocked(monkeypatch, home):
    monkeypatch.setattr(link, "PINGS", link.LOST_AFTER / 0.1)
    with EmbeddedRelay(Settings(port=0, home=home, admin_token=ADMIN)) as relay:
        async with Session(["local"], relay=relay.url, admin_token=ADMIN) as session:
            await session.spawn("w", "sleep 300")
            in_a_second = timestamp(datetime.now(UTC) + timedelta(seconds=1))
            with Client(relay.url, session_id=session.id, token=ADMIN) as observer:
                until(lambda: (observer.agents()[0].last_seen or "") > in_a_second)


def test_a_slow_ping_does_not_hold_up_the_others(monkeypatch):
    monkeypatch.setattr(link, "LOST_AFTER", 0.2)
    in_flight, release = set(), threading.Event()

    def slow_client(name):
        in_flight.add(name)
        release.wait()
        raise Unavailable("no answer")

    pinging = link.Pinger(slow_client)
    try:
        pinging.names |= set("abcdefgh")
        assert until(lambda: in_flight >= set("abcdefgh"))
    finally:
        release.set()
        pinging.stop()

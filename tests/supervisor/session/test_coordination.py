import asyncio
import shlex
import textwrap
from types import SimpleNamespace

import pytest

from sandbank_agent import RecipientGone
from sandbank_relay.node import presence
from sandbank_supervisor import AgentSpec, JobSpec, Session, SessionEnded


def python(body):
    start = "from sandbank_agent import *\nagent = Client()\n"
    return f"python3 -c {shlex.quote(start + textwrap.dedent(body))}"


async def test_jobs_run_after_those_they_need_and_stay_readable_after_closing():
    worker = python("""
        for job in agent.jobs():
            print(job.title)
            job.finish(job.payload * 2)
    """)
    async with Session(["local"]) as session:
        specs = [JobSpec("link", 3, after=["b", "a"]), JobSpec("a", 1), JobSpec("b", 2)]
        ids = await session.add_jobs(specs)
        ids += await session.add_jobs([JobSpec("ship", 4, after=["link"])])
        states = [job.state for job in await session.list_jobs()]
        assert states == ["ready", "ready", "blocked", "blocked"]
        completion = await (await session.spawn("worker", worker)).wait()
    assert completion.summary.split() == ["a", "b", "link", "ship"]
    results = {job.id: job.result for job in await session.list_jobs()}
    assert [results[id] for id in ids] == [6, 2, 4, 8]


async def test_a_bad_graph_adds_no_job(session):
    for bad, why in [
        (JobSpec("a"), "the title 'a' is taken"),
        (JobSpec("b", after=["c"]), "job 'b': no job has the title 'c'"),
        (JobSpec("b", after=["a", "b"]), "circle.*'b' after 'b'"),
    ]:
        with pytest.raises(ValueError, match=why):
            await session.add_jobs([JobSpec("a"), bad])
    with pytest.raises(ValueError, match="job 'a': payload: cannot send this as JSON"):
        JobSpec("a", {1, 2})
    assert await session.list_jobs() == []


async def test_ask_gives_the_reply_and_does_not_wait_for_the_dead(session):
    once = python("""
        (question,) = agent.recv(wait=30, limit=1)
        question.reply([question.payload + 1, question.priority])
        agent.recv(wait=30)
    """)
    await session.spawn("oracle", once)
    assert await session.ask("oracle", "next", 1, priority="steer", timeout=30) == [2, "steer"]
    with pytest.raises(RecipientGone):
        await session.ask("oracle", "next", 2, timeout=30)


async def test_each_replica_has_one_budget_over_all_its_attempts(session):
    chatty = "while sandbank-agent send orchestrator thanks; do :; done; exit 1"
    agents = await session.spawn_all(
        [AgentSpec("a", chatty, replicas=2, restarts=1, max_messages=2)]
    )
    assert all("budget" in completion.summary for completion in await session.wait_all(30))
    await session.close()
    assert [(agent.attempt, agent.sent) for agent in agents] == [(2, 2), (2, 2)]


CROSSED_LOCKS = """
    mine, other = {0!r}, {1!r}
    with agent.lock(mine):
        agent.send(other, "locked")
        agent.recv(wait=30)
        with agent.lock(other):
            pass
"""


async def test_a_deadlock_is_named_once_and_the_run_goes_on(impatient, caplog):
    async with Session(["local"]) as session:
        a, b = await session.spawn_all(
            AgentSpec(pair[0], python(CROSSED_LOCKS.format(*pair))) for pair in ("ab", "ba")
        )
        async with asyncio.timeout(30):
            while not caplog.messages:
                await asyncio.sleep(0.05)
        with pytest.raises(TimeoutError):
            await b.wait(0.8)
        await a.cancel()
        assert (await b.wait(30)).status == "success"
    assert caplog.messages == [
        "Deadlock: agents wait in a circle: 'a' waits for 'b' to free the lock 'b'; "
        "'b' waits for 'a' to free the lock 'a'\n"
        "The run keeps waiting. To stop it, press Ctrl-C or use `sandbank cancel`."
    ]


async def test_a_deadlock_can_fail_the_session(impatient):
    async with Session(["local"], on_deadlock="fail") as session:
        asker, waiter = python("agent.ask('b', 'review')"), python("agent.wait_for('a')")
        await session.spawn_all([AgentSpec("a", asker), AgentSpec("b", waiter)])
        why = "'a' waits for 'b' to answer 'review'; 'b' waits for 'a' to complete"
        with pytest.raises(SessionEnded, match=why):
            await session.wait_all(30)
    assert [agent.completion.status for agent in session.agents] == ["failure", "failure"]


async def test_a_question_that_was_given_up_closes_no_circle(impatient):
    asker = python("""
        import time
        try:
            agent.ask("b", "hello", timeout=0.05)
        except TimeoutError:
            agent.recv(wait=30)
            time.sleep(1)
    """)
    waiter = python("agent.send('a', 'waiting'); agent.wait_for('a')")
    async with Session(["local"], on_deadlock="fail") as session:
        await session.spawn_all([AgentSpec("a", asker), AgentSpec("b", waiter)])
        assert [each.status for each in await session.wait_all(30)] == ["success", "success"]


async def test_a_circle_that_keeps_moving_is_no_deadlock(impatient, monkeypatch, tmp_path):
    # The clock of the waits moves with each answer, so a pause of the machine is no standstill.
    (answers := tmp_path / "answers").touch()
    step = presence.STANDSTILL_SECONDS / 12
    clock = SimpleNamespace(monotonic=lambda: answers.stat().st_size * step)
    monkeypatch.setattr(presence, "time", clock)
    # Each asks again before it answers, so every look at the relay shows the same circle.
    busy = """
        import time
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(20) as askers, open({answers!r}, "ab", buffering=0) as answers:
            askers.submit(agent.ask, {other!r}, "more")
            for left in reversed(range(20)):
                if left:
                    askers.submit(agent.ask, {other!r}, "more")
                (question,) = agent.recv(wait=30, limit=1)
                time.sleep(0.05)
                question.reply()
                answers.write(b".")
    """
    async with Session(["local"], on_deadlock="fail") as session:
        await session.spawn_all(
            AgentSpec(me, python(busy.format(other=other, answers=str(answers))))
            for me, other in ("ab", "ba")
        )
        assert [each.status for each in await session.wait_all(60)] == ["success", "success"]

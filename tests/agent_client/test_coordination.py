"""Questions, locks and jobs, through both clients."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

import sandbank_agent as sa
from sandbank_relay import limits
from sandbank_relay.node import presence
from support.faults import FaultProxy
from support.relay import RelayProcess, until


def locks(client):
    return {lock["name"]: lock["holder"] for lock in client.call("lock.list")["locks"]}


def states(client):
    return [(job.state, job.attempt, job.result) for job in client.list_jobs()]


async def test_ask_and_reply(sandbank, lead, pending):
    async with sandbank.connect("asker") as asker:
        worker = sandbank.client("worker")
        asked = asyncio.ensure_future(asker.ask("worker", "double", 0))
        [question] = await asyncio.to_thread(worker.recv, wait=20)
        question.reply(question.payload * 2)
        assert (await asked, pending()) == (0, 0)
        with pytest.raises(TimeoutError, match="worker"):
            await asker.ask("worker", "slow", timeout=0.05)
        lead.send("worker", "note")
        with pytest.raises(sa.NotFound, match="not a question"):
            worker.recv()[-1].reply()
        asked = asyncio.ensure_future(asker.ask("worker", "never"))
        await asyncio.to_thread(worker.recv, wait=20)
        worker.complete("failure")
        with pytest.raises(sa.RecipientGone):
            await asked


async def test_a_cancelled_wait_is_no_wait(sandbank, lead, monkeypatch):
    def kinds():
        agents = sandbank.orchestrator.call("session.agents")["agents"]
        return [wait["kind"] for agent in agents for wait in agent["waitingFor"]]

    async def lock():
        async with asker.lock("src"):
            pass

    monkeypatch.setattr(presence, "_NOTABLE_WAIT_SECONDS", 0)
    monkeypatch.setattr("sandbank_agent.waiting.POLL", 300)
    waits = {"answer": lambda: asker.ask("lead", "q"), "completion": lambda: asker.wait_for("lead")}
    with lead.lock("src"):
        async with sandbank.connect("asker") as asker:
            for kind, wait in {**waits, "lock": lock}.items():
                waiting = asyncio.ensure_future(wait())
                assert await asyncio.to_thread(until, kinds) == [kind]
                waiting.cancel()
                await asyncio.to_thread(until, lambda: not kinds())


def test_a_spent_budget_has_its_own_error(sandbank, lead):
    sandbank.orchestrator.call("sandbox.limit", name="lead", messages=0)
    with pytest.raises(sa.BudgetSpent):
        lead.ask("worker", "anything")


def test_a_nested_lock_leaves_the_outer_one_held(sandbank, lead):
    with lead.lock("src") as outer:
        with lead.lock("./src/") as inner, lead.lock("src/a"):
            assert inner.fence == outer.fence
        assert locks(lead) == {"src": "lead"}
        rival = sandbank.client("worker").lock("src/b", timeout=0.05)
        with pytest.raises(TimeoutError, match="'lead' holds"), rival:
            pass
    assert locks(lead) == {}


async def test_tasks_exclude_each_other_even_inside_a_common_lock(sandbank):
    inside = []

    async def edit(lock):
        async with lock:
            inside.append(lock)
            await agent.agents()
            assert len(inside) == 1
            inside.pop()

    async with sandbank.connect("worker") as agent:
        shared = agent.lock("src/a")
        await asyncio.gather(edit(shared), edit(agent.lock("src")), edit(shared))
        async with agent.lock("src"):
            await asyncio.gather(edit(shared), edit(shared))


def test_threads_exclude_each_other(lead):
    def count(_):
        with lead.lock("n"):
            lead.context.set("n", lead.context.get("n", 0) + 1)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count, range(12)))
    assert lead.context.get("n") == 12


async def test_a_cancelled_wait_leaves_no_lock(sandbank, lead, transport):
    async def enter():
        async with agent.lock("src"):
            await asyncio.Event().wait()

    async with sandbank.connect("worker", transport=transport) as agent:
        await agent.agents()
        with lead.lock("src"):
            waiting = asyncio.ensure_future(enter())
            await asyncio.sleep(0.1)
        waiting.cancel()  # just as it is granted
        await asyncio.wait([waiting])
        with lead.lock("src", timeout=20), pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(enter(), 0.1)
        with lead.lock("src", timeout=20):
            pass
    assert locks(lead) == {}


async def test_a_cancelled_wait_takes_no_job(sandbank, lead, transport):
    lead.add_job("second", after=lead.add_job("first"), max_attempts=1)
    mine = lead.jobs()
    first = next(mine)
    async with sandbank.connect("worker", transport=transport) as agent:
        jobs = agent.jobs()
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(anext(jobs), 0.2)
        await agent.agents()
        first.finish()
        assert (await anext(jobs)).attempt == 1


async def test_all_that_is_held_outlasts_a_blocked_event_loop(sandbank, lead, transport):
    lead.add_job("slow")
    lead.send("worker", "note")
    async with sandbank.connect("worker", transport=transport, lease=2, own_relay=True) as agent:
        assert await agent.recv()
        async for job in agent.jobs():
            async with agent.lock("src") as held:
                assert sandbank.client("worker").recv(wait=2.3) == []  # blocks the loop
                assert (held.lost, job.lost, locks(lead)) == (False, False, {"src": "worker"})
    assert states(lead) == [("success", 1, None)]


def test_holds_ride_out_a_relay_restart(tmp_path):
    with (
        RelayProcess(tmp_path) as relay,
        sa.Client(relay.url, session_id="s", token="t" * 16, lease=12, own_relay=True) as boss,
    ):
        boss.call("session.register", name="a", sandboxId="a")
        boss.add_job("long")
        for _ in boss.jobs():
            with boss.lock("src"):
                before = boss.call("lock.list")
                relay.kill()
                relay.start()
                until(lambda: boss.call("lock.list") != before)  # noqa: B023
                assert locks(boss) == {"src": "orchestrator"}
        assert states(boss) == [("success", 1, None)]


def test_a_holder_that_is_cut_off_learns_of_its_loss(sandbank, sandbank_relay, lead):
    lead.add_job("cut off")
    with FaultProxy(sandbank_relay.url) as proxy:
        worker = sandbank.client("worker", url=proxy.url, lease=0.6, transport="http")
        jobs = worker.jobs()
        job = next(jobs)
        with pytest.raises(sa.LockLost, match=r"lease|was free"), worker.lock("src") as held:
            proxy.status = 503
            proxy.cut()
            until(lambda: held.lost and job.lost)
            lead.work(lambda job: "mine")
            until(lambda: not locks(lead))
            proxy.status = None
        with pytest.raises(sa.ClaimLost):
            next(jobs)
        worker.close()
    assert states(lead) == [("success", 2, "mine")]


def test_a_lock_that_was_free_meanwhile_is_lost(sandbank):
    worker = sandbank.client("worker", lease=2, own_relay=True)
    with pytest.raises(sa.LockLost, match="free"), worker.lock("src") as held:
        worker.call("lock.release", name="src")
        until(lambda: held.lost)
    assert locks(worker) == {}


async def test_an_exception_offers_the_job_again_and_the_last_is_kept(sandbank, lead):
    async def crash():
        async with sandbank.connect("worker", lease=600) as agent:
            async for job in agent.jobs():
                raise ValueError(f"attempt {job.attempt}")

    lead.add_job("next", after=[lead.add_job("bad", max_attempts=2)])
    for _ in range(2):
        with pytest.raises(ValueError, match="attempt"):
            await crash()
    assert states(lead) == [
        ("failure", 2, {"error": "ValueError: attempt 2"}),
        ("cancelled", 0, None),
    ]


def test_leaving_the_loop_is_never_success(lead):
    lead.add_job("left", max_attempts=2)
    jobs = lead.jobs()
    for job in jobs:  # noqa: B007
        break
    until(lambda: states(lead) == [("ready", 1, None)])
    with pytest.raises(sa.ClaimLost, match="inside the loop"):
        job.finish()
    for _ in jobs:
        break
    until(lambda: states(lead)[0][0] == "failure")


async def test_cancelled_workers_give_their_job_back(sandbank, lead):
    async def run():
        async for _ in agent.jobs():
            busy.set()
            await asyncio.Event().wait()

    busy = asyncio.Event()
    lead.add_job("one")
    async with sandbank.connect("worker", lease=600) as agent:
        first = asyncio.ensure_future(run())
        await busy.wait()
        busy.clear()
        others = [asyncio.ensure_future(run()) for _ in range(2)]
        first.cancel()
        await asyncio.wait_for(busy.wait(), 20)
    await asyncio.wait(others, return_when="FIRST_COMPLETED")  # closing ends the one that waits
    for other in others:
        other.cancel()
    until(lambda: states(lead) == [("ready", 2, None)])


def test_work_goes_on_after_errors(lead):
    def handle(job):
        if job.title == "hopeless":
            job.fail("no")
        return {1} if job.title == "not JSON" else 6 // (job.attempt - 1)

    for title in ("flaky", "hopeless", "not JSON"):
        lead.add_job(title)
    lead.work(handle)
    flaky, hopeless, unwritable = states(lead)
    assert (flaky, hopeless) == (("success", 2, 6), ("failure", 1, "no"))
    assert unwritable[2]["error"].startswith("InvalidPayload")


def test_completing_inside_a_lock_and_a_loop_ends_both(sandbank, lead):
    lead.add_job("any")
    worker = sandbank.client("worker")
    for _ in worker.jobs():
        with worker.lock("src"):
            worker.complete()
    assert (states(lead), locks(lead)) == ([("ready", 1, None)], {})


def test_a_retried_job_is_ready_at_once(lead):
    lead.add_job("flaky")
    jobs = lead.jobs()
    next(jobs).retry()
    assert states(lead) == [("ready", 1, None)]


@pytest.mark.parametrize("how", ["cancel", "close"])
async def test_a_job_granted_but_never_seen_loses_no_attempt(sandbank, lead, transport, how):
    lead.add_job("once", max_attempts=1)
    async with sandbank.connect("worker", transport=transport) as agent:
        step = asyncio.ensure_future(anext(agent.jobs(), None))
        await asyncio.sleep(0)
        until(lambda: states(lead) == [("claimed", 1, None)])  # blocks the loop, so `step` too
        if how == "cancel":
            step.cancel()
            await asyncio.wait([step])
            await agent.agents()
            assert states(lead) == [("ready", 0, None)]
    await asyncio.wait([step])
    assert states(lead) == [("ready", 0, None)]


def test_a_job_whose_result_is_refused_is_still_held(sandbank, monkeypatch):
    monkeypatch.setattr(limits, "JOB_BYTES", 1000)
    worker = sandbank.client("worker", lease=600)
    worker.add_job("smaller"), worker.add_job("too large", max_attempts=1)
    for job in worker.jobs():
        with pytest.raises(sa.LimitReached, match="results"):
            job.finish("x" * 1000)
        job.finish("x")
        break
    worker.work(lambda job: "x" * 1000)
    smaller, too_large = states(worker)
    assert smaller == ("success", 1, "x")
    assert too_large[2]["error"].startswith("LimitReached")


def test_a_question_that_is_always_given_back_is_a_dead_letter(sandbank, lead):
    worker = sandbank.client("worker")
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(lead.ask, "worker", "poison", timeout=20)
        for _ in range(limits.DELIVERY_ATTEMPTS):
            [question] = worker.recv(wait=20)
            question.retry()
        with pytest.raises(sa.DeadLetter):
            asked.result()

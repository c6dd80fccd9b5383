"""A loop that reads quickly has its mail pushed. That must change nothing but the speed."""

import asyncio

import pytest

from sandbank_agent import Unauthorized
from support.faults import FaultProxy
from support.relay import until


@pytest.fixture
def proxy(sandbank_relay):
    with FaultProxy(sandbank_relay.url) as proxy:
        yield proxy


@pytest.fixture
def lease():
    return 30


@pytest.fixture
async def worker(sandbank, lead, proxy, lease, monkeypatch):
    """It subscribes after its first message, and stays subscribed however slow the test is."""
    monkeypatch.setattr("sandbank_agent.inbox.FLOW_MESSAGES", 1)
    monkeypatch.setattr("sandbank_agent.inbox.FLOW_INTERVAL", 60)
    async with sandbank.connect("worker", url=proxy.url, lease=lease, own_relay=True) as worker:
        yield worker


@pytest.fixture
def flow(worker, lead):
    async def start(**options):
        """A loop whose subscription has just pushed it a message."""
        messages = worker.messages(**options)
        for _ in range(3):
            lead.send("worker", "warm-up")
            assert (await anext(messages)).type == "warm-up"
        assert worker._inbox._is_subscribed
        return messages

    return start


async def read(messages):
    message = await anext(messages)
    return message.payload, message.attempt


async def test_it_takes_no_more_than_prefetch(sandbank, flow, lead, pending):
    messages = await flow()
    for n in range(3):
        lead.send("worker", "job", n)
    assert (await anext(messages)).payload == 0
    assert pending() == 3
    assert [(m.payload, m.attempt) for m in sandbank.client("worker").recv()] == [(1, 1), (2, 1)]


@pytest.mark.parametrize("prefetch", [1, 10])
@pytest.mark.parametrize("comes_back_as", ["websocket", "http"])
async def test_a_lost_push_comes_at_once_and_in_order(flow, lead, proxy, prefetch, comes_back_as):
    messages = await flow(prefetch=prefetch)
    proxy.refuse_upgrades = comes_back_as == "http"
    proxy.lose_answer(b'"method":"message"')
    for n in range(20):
        lead.send("worker", "job", n)
    assert [await read(messages) for _ in range(20)] == [(n, 1) for n in range(20)]
    assert proxy.faults


@pytest.mark.parametrize("prefetch", [1, 10])
async def test_a_new_loop_still_starts_with_the_message_that_failed(worker, flow, lead, prefetch):
    messages = await flow(prefetch=prefetch)
    for n in range(3):
        lead.send("worker", "job", n)
    async for _ in messages:
        break
    again = worker.messages()
    assert [await read(again) for _ in range(3)] == [(0, 2), (1, 1), (2, 1)]


async def test_acknowledgements_that_are_saved_up_still_leave_soon(flow, pending):
    messages = await flow(prefetch=100)
    reading = asyncio.ensure_future(anext(messages))
    await asyncio.to_thread(until, lambda: pending() == 0)
    reading.cancel()


async def test_a_second_reader_is_not_held_up(worker, flow, lead):
    messages = await flow()
    lead.send("worker", "job", 0)
    assert [message.payload for message in await worker.recv(wait=20)] == [0]
    lead.send("worker", "job", 1)
    assert (await anext(messages)).payload == 1


async def test_completing_takes_no_further_mail(sandbank, worker, flow, lead):
    _loop = await flow()
    lead.send("worker", "job", 0)
    await worker.complete()
    assert [(m.payload, m.attempt) for m in sandbank.client("worker").recv()] == [(0, 1)]


@pytest.mark.parametrize("lease", [2])
async def test_leases_outlast_a_blocked_event_loop(sandbank, worker, flow):
    _loop = await flow()
    async with worker.lock("src") as held:
        assert sandbank.client("worker").recv(wait=2.5) == []  # This blocks the loop.
        assert not held.lost


async def test_a_revoked_token_ends_the_loop(sandbank, flow):
    messages = await flow()
    reading = asyncio.ensure_future(anext(messages))
    await asyncio.to_thread(sandbank.orchestrator.call, "session.unregister", name="worker")
    with pytest.raises(Unauthorized):
        await reading


def test_the_subscription_ends_when_the_flow_does(sandbank, lead):
    worker = sandbank.client("worker", lease=1)
    messages = worker.messages()
    while not worker._inner._inbox._is_subscribed:
        lead.send("worker", "job")
        message = next(messages)
    message.ack()
    until(lambda: not worker._inner._inbox._is_subscribed)
    worker.agents()  # Calls take effect in order, so the relay has unsubscribed by now.
    lead.send("worker", "for another process")
    assert [m.attempt for m in sandbank.client("worker").recv()] == [1]

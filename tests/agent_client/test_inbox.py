"""When a message is acknowledged, and when it comes back."""

import asyncio

import pytest

from support.relay import until


@pytest.fixture
def worker(sandbank, lead, transport):
    """An asyncio client with the messages 0, 1 and 2 in its inbox."""
    for n in range(3):
        lead.send("worker", "job", n)
    return sandbank.connect("worker", transport=transport)


@pytest.fixture
def remaining(sandbank):
    def read():
        return [(m.payload, m.attempt) for m in sandbank.client("worker").recv()]

    return read


@pytest.mark.parametrize("prefetch", [1, 10])
async def test_asking_for_the_next_acknowledges_the_last(worker, pending, prefetch):
    async with worker:
        async for message in worker.messages(prefetch=prefetch):
            until(lambda message=message: pending() == 3 - message.payload)
            if message.payload == 2:
                break
        assert pending() == 1
    assert pending() == 0


async def test_an_exception_gives_back_the_message_in_hand(worker, remaining):
    with pytest.raises(ZeroDivisionError):
        async with worker:
            async for message in worker.messages():
                1 / (1 - message.payload)
    assert remaining() == [(1, 2), (2, 1)]


async def test_what_was_fetched_but_never_handed_out_is_given_back(worker, remaining):
    async with worker:
        await anext(worker.messages(prefetch=3))
    assert remaining() == [(1, 2), (2, 2)]


@pytest.mark.parametrize(("status", "left"), [("success", 2), ("failure", 3)])
async def test_only_success_acknowledges(worker, pending, status, left):
    async with worker:
        await anext(worker.messages())
        await worker.complete(status)
        assert pending() == left
    assert pending() == left


async def test_a_new_loop_acknowledges_where_the_last_broke_off(worker, pending):
    async with worker:
        for _ in range(2):
            async for _ in worker.messages():
                break
        assert pending() == 2


async def test_recv_inside_a_handler_leaves_the_handlers_message_alone(worker, pending):
    async with worker:
        async for _ in worker.messages():
            assert [m.payload for m in await worker.recv()] == [1, 2]
            assert await worker.recv() == []
            assert pending() == 1
            break


async def test_retry_brings_it_again(worker):
    async with worker:
        messages = worker.messages()
        first = await anext(messages)
        await first.retry()
        await first.ack()
        again = await anext(messages)
    assert (again.id, again.attempt) == (first.id, 2)


async def test_manual_acknowledgement_has_a_window(worker, remaining):
    async with worker:
        messages = worker.messages(auto_ack=False, prefetch=2)
        _, second = await anext(messages), await anext(messages)
        third = asyncio.ensure_future(anext(messages))
        assert not (await asyncio.wait([third], timeout=0.1))[0]
        await second.ack()
        assert (await third).payload == 2
    assert remaining() == [(0, 2), (2, 2)]


async def test_cancelling_a_read_loses_nothing(sandbank, lead, transport):
    async with sandbank.connect("worker", transport=transport) as worker:
        messages = worker.messages()
        for _ in range(3):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(messages), 0.02)
        assert await worker.recv(wait=0.02) == []
        lead.send("worker", "job")
        assert (await anext(messages)).attempt == 1


async def test_closing_ends_a_loop_whose_poll_takes_nothing_back(sandbank, worker):
    async with worker:
        await worker.recv(auto_ack=False)
        reading = asyncio.ensure_future(anext(worker.messages(), "ended"))
        await worker.agents()
    assert await reading == "ended"
    assert sandbank.client("worker").recv(wait=10)[0].attempt == 2


def test_the_blocking_loop(sandbank, lead, pending, transport):
    for kind in ("job", "stop"):
        lead.send("worker", kind)
    seen = []
    with sandbank.client("worker", transport=transport) as worker:
        for message in worker.messages():
            seen.append((message.type, message.attempt))
            if message.type == "stop":
                break
            if message.attempt == 1:
                message.retry()
    assert seen == [("job", 1), ("job", 2), ("stop", 1)]
    assert pending() == 0

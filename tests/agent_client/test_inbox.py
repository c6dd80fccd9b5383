"""When a message is acknowledged, and when it comes back."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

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


@pytest.mark.parametrize("prefetch", [1, 10])
@pytest.mark.parametrize("is_reused", [False, True])
async def test_a_new_loop_starts_with_the_message_that_failed(worker, pending, prefetch, is_reused):
    seen, reused = [], worker.messages(prefetch=prefetch)
    async with worker:
        while len(seen) < 5:
            with suppress(ValueError):
                async for message in reused if is_reused else worker.messages(prefetch=prefetch):
                    seen.append((message.payload, message.attempt))
                    if message.payload == 1 and message.attempt < 3:
                        raise ValueError
                    if message.payload == 2:
                        break
    assert seen == [(0, 1), (1, 1), (1, 2), (1, 3), (2, 1)]
    assert pending() == 0


def test_a_new_blocking_loop_does_too_and_says_so_once(sandbank, lead, caplog):
    lead.send("worker", "first")
    lead.send("worker", "second")
    seen = []
    with sandbank.client("worker") as worker:
        messages = worker.messages()
        for _ in range(3):
            with suppress(ValueError):
                for message in messages:
                    seen.append(message.type)
                    raise ValueError
    assert seen == ["first"] * 3
    assert caplog.text.count("message.ack()") == 1


async def test_a_message_that_always_fails_ends_as_a_dead_letter(sandbank, worker):
    seen = []
    async with worker:
        while 1 not in seen:
            async for message in worker.messages():
                seen.append(message.payload)
                break
    assert seen == [0] * 10 + [1]
    assert len(sandbank.orchestrator.call("message.dead")["letters"]) == 1


async def test_acknowledging_before_break_lets_a_new_loop_go_on(worker, caplog):
    async with worker:
        for expected in range(3):
            async for message in worker.messages():
                assert message.payload == expected
                await message.ack()
                break
    assert not caplog.text


def test_closing_while_an_exception_passes_acknowledges_nothing(sandbank, lead, remaining):
    lead.send("worker", "job", 0)
    with pytest.raises(ValueError), closing(sandbank.client("worker")) as worker:
        for _ in worker.messages():
            raise ValueError
    assert remaining() == [(0, 2)]


async def test_handle_retries_a_failure_and_ends_with_the_agent(worker, pending, caplog):
    seen = []

    async def handler(message):
        seen.append((message.payload, message.attempt))
        if seen[-1] == (1, 1):
            raise ValueError("not yet")
        if message.payload == 2:
            await worker.complete()

    async with worker:
        await worker.handle(handler)
    assert seen == [(0, 1), (1, 1), (1, 2), (2, 1)]
    assert "not yet" in caplog.text
    assert pending() == 0


def test_handle_answers_a_question_with_what_the_handler_returns(sandbank, lead):
    with ThreadPoolExecutor() as pool, sandbank.client("worker") as worker:
        handling = pool.submit(worker.handle, lambda message: message.payload * 2)
        assert lead.ask("worker", "double", 21, timeout=20) == 42
    assert handling.result() is None


async def test_a_cancelled_handler_has_not_handled_its_message(worker, remaining):
    async def handler(message):
        handling.cancel()
        await asyncio.sleep(20)

    async with worker:
        handling = asyncio.create_task(worker.handle(handler))
        await asyncio.wait([handling])
    assert remaining() == [(0, 2), (1, 1), (2, 1)]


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

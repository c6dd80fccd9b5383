"""A bad network, and a relay that dies."""

import asyncio
import itertools
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandbank_agent import (
    Client,
    ProtocolError,
    SandbankError,
    TooLarge,
    Unauthorized,
    Unavailable,
    connect,
)
from support.faults import FaultProxy
from support.relay import RelayProcess, until


@pytest.fixture(autouse=True)  # so that it outlives the clients
def proxy(sandbank_relay):
    with FaultProxy(sandbank_relay.url) as proxy:
        yield proxy


@pytest.fixture
def worker(sandbank, proxy, transport):
    """A blocking client behind the proxy, connected."""
    client = sandbank.client("worker", url=proxy.url, transport=transport, lease=1)
    client.agents()
    return client


@pytest.mark.parametrize("status", [502, 503, 504])
def test_gateway_errors_are_ridden_out(worker, proxy, pending, status):
    proxy.status = status
    proxy.cut()
    with ThreadPoolExecutor() as pool:
        sent = pool.submit(worker.send, "worker", "note")
        until(lambda: proxy.faults >= 2)
        proxy.status = None
        sent.result()
    assert pending() == 1


async def test_a_lost_answer_neither_duplicates_nor_reorders(sandbank, proxy, transport):
    async with sandbank.connect("worker", url=proxy.url, transport=transport) as worker:
        await worker.agents()
        proxy.lose_answer(b'"result"')
        await asyncio.gather(*(worker.send("worker", "n", n) for n in range(700)))
        proxy.lose_answer(b'"messages"')
        messages = await worker.recv(limit=1000)
    assert [(m.payload, m.attempt) for m in messages] == [(n, 1) for n in range(700)]
    assert proxy.faults == 2


def test_a_silent_connection_is_replaced(worker, proxy, pending):
    worker._inner._driver.config.silence = 0.5
    proxy.go_silent()
    worker.send("worker", "note")
    assert proxy.faults
    assert pending() == 1


def test_a_long_wait_over_http_is_not_taken_for_silence(sandbank, lead, monkeypatch):
    def recording(sock, seconds):
        timeouts.append(seconds or 0)
        settimeout(sock, seconds)

    timeouts, settimeout = [], socket.socket.settimeout
    monkeypatch.setattr(socket.socket, "settimeout", recording)
    lead.send("worker", "note")
    assert sandbank.client("worker", transport="http").call("message.recv", wait=300_000)[
        "messages"
    ]
    assert max(timeouts) > 200


def test_a_message_in_hand_is_not_handed_out_again(sandbank, worker, lead, proxy):
    lead.send("worker", "first")
    messages = worker.messages(auto_ack=False, prefetch=2)
    assert next(messages).type == "first"
    proxy.status = 503
    proxy.cut()
    [expired] = sandbank.client("worker").recv(wait=20)
    expired.retry()
    lead.send("worker", "second")
    proxy.status = None
    assert next(messages).type == "second"


def test_watching_misses_no_key(worker, lead, proxy):
    lead.context.set("k/old", 0)
    lead.context.set("k/gone", 0)
    lead.context.delete("k/gone")
    changes = worker.context.watch("k/")
    assert next(changes).key == "k/old"
    proxy.lose_answer(b"k/new")
    lead.context.set("other", 1)
    lead.context.set("k/new", 1)
    lead.context.delete("k/old")
    seen = [(c.key, c.deleted, c.changed_by) for c in itertools.islice(changes, 2)]
    assert seen == [("k/new", False, "lead"), ("k/old", True, "lead")]
    assert proxy.faults == 1


def test_it_falls_back_to_http_only_if_allowed(sandbank, proxy):
    proxy.refuse_upgrades = True
    agent = sandbank.client("a", url=proxy.url)
    agent.send("a", "note")
    assert (agent.transport, len(agent.recv(wait=1))) == ("http", 1)
    with pytest.raises(Unavailable, match=r"WebSocket.*400"):
        sandbank.client("a", url=proxy.url, transport="websocket", retry_for=0).agents()


def test_giving_up_says_what_was_tried_and_is_not_final(sandbank, proxy):
    agent = sandbank.client("a", url=proxy.url, retry_for=0.3)
    proxy.status = 502
    with pytest.raises(Unavailable, match=rf"relay at {proxy.url} after \d+ attempts .*502"):
        agent.send("a", "lost")
    proxy.status = 404
    with pytest.raises(ProtocolError, match="404"):
        agent.send("a", "lost")
    proxy.status = None
    assert agent.recv() == []


def test_a_reverse_proxys_size_limit_is_too_large(sandbank, proxy):
    proxy.status = 413
    with pytest.raises(TooLarge, match="size limit of the proxy"):
        sandbank.client("a", url=proxy.url, transport="http").send("a", "note")


def test_iterators_go_on_after_giving_up(sandbank, lead, proxy):
    worker = sandbank.client("worker", url=proxy.url, retry_for=0)
    messages, changes = worker.messages(), worker.context.watch()
    proxy.status = 503
    for iterator in (messages, changes):
        with pytest.raises(Unavailable):
            next(iterator)
    proxy.status = None
    lead.send("worker", "job")
    lead.context.set("k", 1)
    assert (next(messages).type, next(changes).key) == ("job", "k")


async def test_a_watch_goes_on_after_a_cancelled_step(sandbank, lead, transport):
    async with sandbank.connect("worker", transport=transport) as worker:
        changes = worker.context.watch()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(changes), 0.05)
        lead.context.set("k", 1)
        assert (await anext(changes)).key == "k"


def test_a_revoked_token_ends_a_loop(sandbank, worker):
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(next, worker.messages())
        sandbank.orchestrator.call("session.unregister", name="worker")
        with pytest.raises(Unauthorized):
            reading.result(20)


async def test_a_lowered_size_limit_refuses_only_the_large_call(tmp_path, transport):
    with RelayProcess(tmp_path, SANDBANK_MAX_REQUEST_BYTES="65536") as relay:
        async with connect(relay.url, session_id="s", token="t" * 16, transport=transport) as boss:
            await boss.call("session.register", name="a", sandboxId="a")
            sends = [boss.send("orchestrator", "t", p) for p in (1, "x" * 99_999, "x" * 2**22, 2)]
            _, large, huge, _ = await asyncio.gather(*sends, return_exceptions=True)
            assert (type(large), type(huge)) == (TooLarge, TooLarge)
            assert [message.payload for message in await boss.recv()] == [1, 2]


def test_five_sigkills_under_traffic_lose_duplicate_and_reorder_nothing(tmp_path):
    """Each kill falls between a commit and its answer for one client, and anywhere for the rest."""
    sent, fetched = b'"ok":true,"id"', b'"messages":[{'
    transports = ("http", "websocket")
    confirmed = dict.fromkeys(transports, 0)
    received = {transport: [] for transport in transports}
    stop = threading.Event()

    def who(name, **options):
        return {"url": path.url, "session_id": "s", "token": "t" * 16, "name": name, **options}

    async def produce(transport):
        async with connect(**who(f"from-{transport}", transport=transport)) as agent:
            while not stop.is_set():
                burst = range(confirmed[transport], confirmed[transport] + 10)
                await asyncio.gather(*(agent.send(transport, "n", n) for n in burst))
                confirmed[transport] = burst.stop
                await asyncio.sleep(0.002 * (burst.stop > len(received[transport]) + 500))
            await agent.send(transport, "end")

    def consume(transport):
        with Client(**who(transport, transport=transport)) as agent:
            for message in agent.messages(prefetch=16):
                if message.type == "end":
                    return
                received[transport].append(message.payload)

    def await_traffic():
        marks = {t: confirmed[t] + 30 for t in transports}
        until(lambda: all(len(received[t]) > marks[t] for t in transports), timeout=40)

    with (
        RelayProcess(tmp_path) as relay,
        FaultProxy(relay.url) as path,
        Client(**who(None)) as boss,
        ThreadPoolExecutor() as pool,
    ):
        for name in (*transports, *(f"from-{transport}" for transport in transports)):
            boss.call("session.register", name=name, sandboxId=name)
        jobs = [pool.submit(asyncio.run, produce(transport)) for transport in transports]
        jobs += [pool.submit(consume, transport) for transport in transports]
        try:
            for answer in (sent, fetched, sent, fetched, sent):
                await_traffic()
                path.lose_answer(answer, then=relay.kill)
                until(lambda: relay.process.returncode)
                relay.start()
            await_traffic()
        finally:
            stop.set()
        for job in jobs:
            job.result()
        assert [agent.pending for agent in boss.agents()] == [0] * 4
    assert received == {transport: list(range(confirmed[transport])) for transport in transports}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("loop", ["messages", "jobs"])
def test_a_failure_of_the_background_thread_is_not_taken_for_the_end(sandbank, monkeypatch, loop):
    def out_of_memory(*_):
        raise MemoryError

    worker = sandbank.client("worker")
    worker.add_job("any")
    monkeypatch.setattr("sandbank_agent.transport.websocket.Parser.feed", out_of_memory)
    for _ in range(2):
        with pytest.raises(SandbankError, match="MemoryError"):
            list(getattr(worker, loop)())

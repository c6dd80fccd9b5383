"""Sending, context, results and configuration, against a real relay."""

import asyncio
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

import sandbank_agent as sa
from sandbank_relay.rpc import frames
from support.relay import until


def test_the_two_faces_have_the_same_methods(sandbank):
    def public(thing):
        return {name for name in dir(thing) if not name.startswith("_")}

    blocking, awaitable = sandbank.client("a"), sandbank.connect("a")
    assert public(blocking) == public(awaitable)
    assert public(blocking.context) == public(awaitable.context)
    assert public(sa.BlockingMessage) == public(sa.Message)
    assert all(getattr(sa, name) for name in sa.__all__)


def test_payloads_come_out_as_they_went_in(sandbank, transport):
    agent = sandbank.client("wörker 一", transport=transport)
    payloads = [None, "", False, 0.1, 10**100, "\0\\\ud83d", "😀" * 700_000, {"wait": None}]
    payloads += [Decimal("1e400"), [Decimal("7" * 5000)]]
    for payload in payloads:
        agent.send(agent.name, "echo", payload)
    assert [message.payload for message in agent.recv()] == payloads


@pytest.mark.parametrize("payload", [float("nan"), [float("inf")], b"x", {1}, Decimal("NaN")])
def test_what_json_cannot_hold_is_refused(lead, pending, payload):
    with pytest.raises(sa.InvalidPayload, match="cannot send this as JSON"):
        lead.send("worker", "bad", payload)
    assert pending() == 0


async def test_a_bad_call_does_not_harm_its_neighbours(sandbank, transport):
    deep = []
    for _ in range(200):
        deep = [deep]
    async with sandbank.connect("a", transport=transport) as agent:
        sends = [agent.send("a", "t", payload) for payload in (1, deep, "x" * 2**23, 2)]
        _, too_deep, too_large, _ = await asyncio.gather(*sends, return_exceptions=True)
        assert isinstance(too_deep, sa.RelayError)
        assert isinstance(too_large, sa.TooLarge)
        assert [message.payload for message in await agent.recv()] == [1, 2]


async def test_calls_made_at_the_same_time_share_a_frame(sandbank, transport, monkeypatch):
    sizes, parse = [], frames.parse

    def counting(data):
        frame = parse(data)
        sizes.append(sum(request.method == "message.send" for request in frame.requests))
        all_made.wait()  # the first frame is not answered until then
        return frame

    async def note_all_made():
        all_made.set()

    async with sandbank.connect("a", transport=transport) as agent:
        await agent.agents()
        all_made = threading.Event()
        monkeypatch.setattr(frames, "parse", counting)
        await asyncio.gather(*(agent.send("a", "t", n) for n in range(100)), note_all_made())
        assert sum(sizes) == 100
        assert len(sizes) <= 3  # the first calls do not wait for company
        assert max(sizes) <= 51  # so that callers and the relay can work at the same time
        assert [message.payload for message in await agent.recv()] == list(range(100))


def test_sends_are_strict_unless_told_otherwise(sandbank, lead):
    with pytest.raises(sa.UnknownRecipient, match="worker") as raised:
        lead.send("wroker", "hello")
    assert "worker" in raised.value.known
    lead.send("wroker", "hello", strict=False)
    assert [message.to for message in sandbank.orchestrator.recv()] == ["wroker"]


def test_seeding_random_does_not_make_sends_look_like_retries(lead, pending):
    for _ in range(2):
        random.seed(1)
        lead.send("worker", "hello")
    assert pending() == 2


def test_broadcast(sandbank, lead):
    assert lead.broadcast("stop", 1, priority="steer") == []
    [message] = sandbank.client("worker").recv()
    assert (message.sender, message.to, message.priority) == ("lead", None, "steer")


def test_context(lead):
    context = lead.context
    assert context.set("a/1", None) < context.set("b", 2)
    assert (context.get("a/1", 5), context.get("missing", 5), context.get("b")) == (None, 5, 2)
    assert context.keys("a/") == ["a/1"]
    context.delete("a/1")
    assert context.keys() == ["b"]


def test_updates_from_many_threads_all_count(sandbank, transport):
    context = sandbank.client("a", transport=transport).context
    with ThreadPoolExecutor(4) as pool:
        values = pool.map(lambda _: context.update("n", lambda n: (n or 0) + 1), range(40))
        assert sorted(values) == list(range(1, 41))


async def test_waiting_holds_up_no_other_call(sandbank, transport):
    worker = sandbank.client("worker")
    async with sandbank.connect("lead", transport=transport) as lead:
        end = asyncio.create_task(lead.wait_for("worker"))
        with pytest.raises(TimeoutError, match="worker"):
            await lead.wait_for("worker", timeout=0.05)
        assert ("worker", "running") in [(a.sandbox_id, a.state) for a in await lead.agents()]
        worker.complete("success", "done", {"n": 1})
        assert ((await end).summary, (await end).result) == ("done", {"n": 1})


async def test_cancelled_waits_do_not_use_up_the_relays_allowance(sandbank, transport):
    worker = sandbank.client("worker")
    async with sandbank.connect("lead", transport=transport) as lead:
        for _ in range(130):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(lead.wait_for("worker"), 0.005)
        worker.complete()
        assert (await lead.wait_for("worker")).status == "success"


async def test_closing_ends_calls_and_threads(sandbank, transport):
    sandbank.register("worker")
    before = set(threading.enumerate())
    async with sandbank.connect("lead", transport=transport) as lead:
        waiting = asyncio.create_task(lead.wait_for("worker"))
        await lead.agents()
    for call in (waiting, lead.agents()):
        with pytest.raises(sa.ClientClosed):
            await call
    until(lambda: not any("sandbank-agent" in t.name for t in set(threading.enumerate()) - before))


def test_calls_go_on_when_no_thread_can_be_started(sandbank, monkeypatch):
    worker = sandbank.client("worker", transport="http")
    worker._inner._driver.config.retry_for = 0  # but as patient as ever with a slow answer
    worker.call("session.ping")
    start = threading.Thread.start

    def start_unless_ours(thread):
        if thread.name.startswith("sandbank-agent"):
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_unless_ours)
    with pytest.raises(sa.Unavailable, match="no thread"):
        worker.recv(wait=60)
    worker.complete()
    assert worker.wait_for("worker", timeout=0).status == "success"


def test_a_child_of_fork_needs_a_client_of_its_own(sandbank, pending):
    code = """if True:
        import os, signal
        from sandbank_agent import Client, ClientClosed, waiting

        with Client() as inherited:
            inherited.recv(auto_ack=False)
            held = waiting._lock  # as the I/O thread may hold it at any moment
            held.acquire()
            if pid := os.fork():
                held.release()
                raise SystemExit(os.waitpid(pid, 0)[1] != 0)
            signal.alarm(60)
            try:
                inherited.agents()
            except ClientClosed:
                Client().send("worker", "from the child")
    """
    sandbank.client("worker").send("worker", "held")
    subprocess.run([sys.executable, "-c", code], env=sandbank.env("worker"), check=True)
    assert pending() == 2


def test_the_environment_configures_it_and_proxies_are_ignored(sandbank, monkeypatch):
    sandbank.become("worker")
    monkeypatch.setenv("SANDBANK_RELAY_URL", f"{sandbank.url}/rpc/")
    for variable in ("http_proxy", "HTTP_PROXY", "ws_proxy", "ALL_PROXY"):
        monkeypatch.setenv(variable, "http://proxy.invalid")
    with sa.Client(retry_for=0) as agent:
        agent.send("orchestrator", "hello")
        assert (agent.name, agent.transport) == ("worker", "websocket")
    assert sa.Client(sandbank.url).name is None


def test_a_mistyped_session_is_refused_at_once(sandbank, sandbank_relay, transport):
    options = {"session_id": "typo", "token": sandbank_relay.admin_token, "retry_for": 600}
    with pytest.raises(sa.Unauthorized):
        sandbank.client(transport=transport, **options).agents()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({}, "SANDBANK_RELAY_URL"),
        ({"url": "localhost:4000"}, "expected a URL"),
        ({"url": "http://127.0.0.1:port"}, "expected a URL"),
        ({"url": "http://me:secret@127.0.0.1"}, "expected a URL"),
        ({"url": "http://127.0.0.1", "token": "secret\r\nX: 1"}, "token must be"),
        ({"url": "http://127.0.0.1", "transport": "ws"}, "auto, http or websocket"),
    ],
)
def test_bad_configuration_is_explained(monkeypatch, options, complaint):
    monkeypatch.delenv("SANDBANK_RELAY_URL", raising=False)
    with pytest.raises(sa.ConfigError, match=complaint) as raised:
        sa.Client(**options)
    assert "secret" not in str(raised.value)


def test_a_plain_with_points_to_the_blocking_client(sandbank):
    with pytest.raises(TypeError, match=r"with Client\(\)"), sandbank.connect("worker"):
        pass

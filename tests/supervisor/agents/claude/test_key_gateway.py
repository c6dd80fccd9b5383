"""The gateway to the model, and its meter, called as any program in the sandbox can."""

import asyncio
import json
from contextlib import asynccontextmanager, closing
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from sandbank_supervisor.agents.claude.meter import AT_ONCE, Meter
from sandbank_supervisor.sandboxes import choose
from sandbank_supervisor.sandboxes.gateway import Key
from sandbank_supervisor.specs.budget import Budget, Limits
from support.models import KEY
from support.waiting import eventually

MESSAGE = {
    "type": "message",
    "model": "claude-opus-99",
    "usage": {"input_tokens": 100, "output_tokens": 1},
}


@pytest.fixture
async def gateway():
    """Before a service that leaves each answer to the test. The budget is 200 tokens."""
    budget, calls = Budget(Limits(max_tokens=200)), asyncio.Queue()

    async def charge(usage):
        budget.charge(usage)

    @asynccontextmanager
    async def post(path="/v1/messages?beta=true", key=None, more="Content-Length: 2"):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with closing(writer):
            head = f"POST {path} HTTP/1.1\r\nHost: inside\r\nConnection: close\r\n"
            head += f"x-api-key: {key or kept.substitute}\r\n{more}"
            writer.write(f"{head}\r\nAccept-Encoding: gzip\r\n\r\n{{}}".encode())
            yield reader

    async def answer_to(**request):
        async with post(**request) as reader:
            return (await reader.read()).decode()

    async def next_call():
        reader, writer = await calls.get()
        return (await reader.readuntil(b"{}")).decode(), writer

    async with await asyncio.start_server(lambda *ends: calls.put(ends), "127.0.0.1") as service:
        url = f"http://127.0.0.1:{service.sockets[0].getsockname()[1]}"
        meter = Meter(SimpleNamespace(budget=budget, charge=charge))
        kept = Key.for_paths(KEY, url, ["/v1/messages"], meter.request)
        sandbox = await (await choose(["local"])).provider.create()
        try:
            port = urlsplit(await sandbox.reach(url, kept)).port
            yield SimpleNamespace(
                budget=budget, calls=calls, post=post, answer_to=answer_to, next_call=next_call
            )
        finally:
            await sandbox.destroy()


def answer_whole(writer):
    body = json.dumps(MESSAGE, indent=1)
    writer.write(f"HTTP/1.1 200 OK\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    writer.close()


def chunks(**event):
    """An event, torn in two."""
    text = f"event: {event['type']}\r\ndata: {json.dumps(event)}\r\n\r\n"
    return "".join(f"{len(part):x}\r\n{part}\r\n" for part in (text[:40], text[40:])).encode()


async def test_only_the_requests_that_the_key_is_for_pass(gateway):
    for request, cause in [
        ({"path": "/v1/files"}, "only POST to /v1/messages"),
        ({"key": "another"}, "lacks this sandbox's substitute"),
    ]:
        answer = await gateway.answer_to(**request)
        assert answer.startswith("HTTP/1.1 403") and cause in answer
    answer = await gateway.answer_to(more="Content-Length: 2\r\nContent-Length: 0")
    assert answer.startswith("HTTP/1.1 400") and "conflicting Content-Length" in answer
    assert gateway.calls.empty()


async def test_a_crowd_overdraws_the_budget_by_a_bounded_number_of_requests(gateway):
    crowd = asyncio.gather(*(gateway.answer_to() for _ in range(3 * AT_ONCE)))
    admitted = [await gateway.next_call() for _ in range(AT_ONCE)]
    gateway.budget.limits = Limits(max_tokens=1)
    for head, writer in admitted:
        assert KEY in head and "gzip" not in head
        answer_whole(writer)
    refused = [answer for answer in await crowd if "the budget is spent" in answer]
    assert (len(refused), gateway.budget.spent.tokens) == (2 * AT_ONCE, 101 * AT_ONCE)


async def test_a_caller_that_hangs_up_is_charged(gateway):
    async with gateway.post():
        _, writer = await gateway.next_call()
    answer_whole(writer)
    await eventually(lambda: gateway.budget.spent.tokens == 101)
    assert gateway.budget.spent.cost > 0  # though no list has this model

    async with gateway.post() as reader:
        _, writer = await gateway.next_call()
        writer.write(
            b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n"
            b"Transfer-Encoding: chunked\r\n\r\n"
            + chunks(type="message_start", message=MESSAGE)
            + chunks(type="content_block_delta", delta={"text": "x" * 396 + "last"})
        )
        await reader.readuntil(b"last")

    def is_charged():
        writer.write(chunks(type="ping", padding="x" * 40))
        return gateway.budget.spent.tokens > 101

    with closing(writer):
        await eventually(is_charged)
    assert gateway.budget.spent.tokens == 101 + 101 + 400 // 4

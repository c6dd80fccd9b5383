"""The orchestrator's messages, context and listeners."""

import asyncio
import json

import pytest

from sandbank_agent import RecipientGone, UnknownRecipient
from sandbank_supervisor import Session, SupervisorError
from sandbank_supervisor.session import listeners
from support.agents import AWAIT_MAIL, python
from support.waiting import eventually


async def test_steer_comes_first_and_refusals_raise(session):
    agent = await session.spawn("w", f"until [ -e go ]; do sleep 0.05; done; {AWAIT_MAIL}")
    await session.send("w", "work")
    await session.broadcast("halt", priority="steer")
    (agent.files / "go").touch()
    assert [m["type"] for m in json.loads((await agent.wait()).summary)] == ["halt", "work"]
    with pytest.raises(RecipientGone):
        await session.send("w", "more")
    with pytest.raises(UnknownRecipient):
        await session.send("typo", "work")


async def test_a_full_inbox_fails_a_broadcast_but_still_gets_a_failure_notice(monkeypatch):
    monkeypatch.setenv("SANDBANK_MAX_INBOX_MESSAGES", "1")
    async with Session(["local"]) as session:
        agent = await session.spawn("w", f"until [ -e go ]; do sleep 0.05; done; {AWAIT_MAIL}")
        await session.broadcast("one")
        with pytest.raises(SupervisorError, match="all agents but w"):
            await session.broadcast("two")
        await (await session.spawn("other", "exit 1")).wait()
        (agent.files / "go").touch()
        mail = json.loads((await agent.wait()).summary)
        assert [message["type"] for message in mail] == ["agent.failed", "one"]


async def test_an_agents_messages_are_heard_in_order_before_its_end(session):
    heard = []
    session.on_message(lambda message: heard.append(message.payload))
    session.on_sandbox_state(lambda agent: agent.completion and heard.append("end"))
    source = "agent.recv(wait=60)\nfor n in range(150): agent.send('orchestrator', 'n', n)"
    agent = await session.spawn("w", python(source))
    await session.send("w", "go")
    await agent.wait()
    assert heard == [*range(150), "end"]
    await session.close()
    assert (agent.sent, agent.received) == (150, 1)
    assert [letter for letter in session.unread if letter.inbox == "orchestrator"] == []


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_listener_that_raises_gets_the_message_again(session, caplog, is_async):
    tried, heard = [], []

    def fragile(message):
        tried.append(message.type)
        if message.type == "poison" or message.attempt < 3:
            raise OSError("the database is down")

    async def async_fragile(message):
        fragile(message)

    session.on_message(async_fragile if is_async else fragile)
    session.on_message(lambda message: heard.append(message.type))
    command = "sandbank-agent send orchestrator order; sandbank-agent ask orchestrator poison"
    asker = await session.spawn("asker", command)
    assert (await asker.wait(30)).status == "failure"  # The asker does not wait for ever.
    await session.close()

    assert (tried.count("order"), tried.count("poison")) == (3, 10)
    assert heard == ["order", "poison"]
    assert [(letter.type, letter.reason) for letter in session.unread] == [("poison", "attempts")]
    assert "the database is down" in caplog.text


async def test_mail_waits_for_the_next_listener(session):
    first, second = [], []
    cancel = session.on_message(lambda message: (first.append(message.payload), cancel()))
    source = "for n in range(3): agent.send('orchestrator', 'n', n)"
    await (await session.spawn("w", python(source))).wait()
    session.on_message(lambda message: second.append(message.payload))
    await eventually(lambda: len(second) == 2)
    assert (first, second) == ([0], [1, 2])


async def test_an_async_listener_may_answer_and_wait_for_the_sender(session):
    results = []

    async def answer(message):
        await session.send(message.sender, "answer", message.payload + 1)
        results.append((await session.wait_for(message.sender)).summary)

    session.on_message(answer)
    source = "agent.send('orchestrator', 'ask', 1); print(agent.recv(wait=60)[0].payload)"
    await session.spawn("w", python(source))
    assert await eventually(lambda: results) == ["2"]


async def test_a_listener_may_close_the_session(session, monkeypatch):
    monkeypatch.setattr(listeners, "CLOSING_GRACE", 0.05)
    session.on_message(lambda _: session.close())
    agent = await session.spawn("w", "sandbank-agent send orchestrator enough; sleep 300")
    await eventually(lambda: agent.completion)
    await asyncio.wait_for(session.close(), 30)
    assert agent.completion.status == "cancelled"


async def test_context_is_shared_and_watched(session):
    one, every = [], []
    await session.context.set("n", 1)
    cancel = session.context.watch("n", lambda change: one.append(change.value))
    session.context.watch_all(lambda change: every.append(change.key))
    await eventually(lambda: one and every)
    source = "agent.context.set('n2', 0); agent.context.update('n', lambda n: n + 1)"
    await session.spawn("w", python(source))
    await eventually(lambda: len(one) == 2 and len(every) == 3)
    cancel()
    assert await session.context.update("n", lambda n: n * 10) == 20
    await eventually(lambda: len(every) == 4)
    assert (one, every) == ([1, 2], ["n", "n2", "n", "n"])
    await session.context.delete("n2")
    assert (await session.context.keys(), await session.context.get("n2", "gone")) == (
        ["n"],
        "gone",
    )

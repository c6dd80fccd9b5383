"""The tools for messages and questions. Each docstring is what the model reads."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from typing import Annotated, Any

from mcp.server.mcpserver import Context
from pydantic import Field

from ..client import AsyncClient, connect
from ..errors import DeadLetter, RecipientGone, SandbankError
from ..handover import LEASE, shown, take
from ..quoting import quoted
from ..waiting import milliseconds
from .arguments import LONGEST_WAIT, RETRY_FOR, Id, Json, OrNull, Timeout
from .receipts import Receipts

MAX_QUESTIONS = 100

Recipient = Annotated[str, Field(description="An agent's name, or orchestrator.")]


class MailTools:
    def __init__(self, agent: AsyncClient, receipts: Receipts) -> None:
        self._agent, self._receipts = agent, receipts
        self._readers: set[asyncio.Task[None]] = set()
        #: The sending of each question whose reply the model has not seen.
        self._questions: dict[str, asyncio.Task[Any]] = {}

    async def send(
        self,
        to: Recipient,
        message: Json,
        type: OrNull[str] = "message",
        steer: Annotated[
            OrNull[bool], Field(description="Put it ahead of their other mail.")
        ] = False,
    ) -> object:
        """Send a message to another agent, without waiting for an answer."""
        id = await self._agent.send(to, type, message, priority="steer" if steer else "normal")
        return {"id": id}

    async def ask(
        self,
        call: Context[Any, Any],
        to: Recipient,
        message: Json,
        type: OrNull[str] = "question",
        timeout: Timeout = LONGEST_WAIT,
    ) -> object:
        """Ask another agent a question, and wait for its reply. If none has come yet, call this
        again with the same arguments: that goes on waiting, and does not ask twice."""
        key = quoted([to, type, message])
        if key not in self._questions:
            if len(self._questions) >= MAX_QUESTIONS:
                del self._questions[next(iter(self._questions))]
            send = self._agent.call("message.send", to=to, type=type, payload=message, ask=True)
            self._questions[key] = asyncio.create_task(send)
        try:
            id = (await asyncio.shield(self._questions[key]))["id"]
        except SandbankError:
            self._questions.pop(key, None)
            raise
        try:
            answer = await self._agent.call("message.await", id=id, wait=milliseconds(timeout))
        except (RecipientGone, DeadLetter):
            self._questions.pop(key, None)
            raise
        if not (reply := answer["reply"]):
            return "No reply yet. Make the same call to wait on, or use Wait to read your own mail."
        sending = self._questions.pop(key, None)

        def keep_if_unseen(receipt: asyncio.Future[bool]) -> None:
            if sending and not receipt.result():
                self._questions[key] = sending

        self._receipts.expect(call.request_id).add_done_callback(keep_if_unseen)
        return shown("reply", {"from": reply["from"]}, reply["payload"])

    async def reply(self, question_id: Id, message: Json) -> object:
        """Answer a message that has a question_id. Its sender waits until you do."""
        await self._agent.call("message.reply", id=question_id, payload=message)
        return {"replied": True}

    async def wait(self, call: Context[Any, Any], timeout: Timeout = LONGEST_WAIT) -> object:
        """Read your next messages, steers first, waiting if there are none. Each is shown once."""
        result: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        reader = asyncio.create_task(self._read(timeout, call.request_id, result))
        self._readers.add(reader)
        reader.add_done_callback(self._readers.discard)
        try:
            return await asyncio.shield(result)
        except asyncio.CancelledError:
            reader.cancel()
            raise

    async def _read(self, wait: float, request_id: str, result: asyncio.Future[str]) -> None:
        """Outlives the call, to acknowledge the mail or else give it back."""
        with suppress(SandbankError):  # unsettled mail comes again
            async with connect(transport="http", retry_for=RETRY_FOR, lease=LEASE) as reader:
                try:
                    text, messages = await take(reader, wait)
                except SandbankError as error:
                    result.set_exception(error)
                    return
                result.set_result(text if messages else "No mail yet.")
                if messages and await self._receipts.expect(request_id):
                    reader._inbox.owe(messages)

    async def close(self, timeout: float) -> None:
        self._receipts.close()
        if self._readers:
            await asyncio.wait(self._readers, timeout=timeout)

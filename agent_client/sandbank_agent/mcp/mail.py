"""Ask and Wait over MCP, where calls must be short and a client may drop a result."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from mcp.server.context import CallNext, HandlerResult, ServerRequestContext

from ..client import AsyncClient, connect
from ..errors import DeadLetter, NotFound, RecipientGone, SandbankError
from ..handover import LEASE, shown, take
from ..quoting import quoted
from ..tools import NotYet, RelayTools
from ..waiting import Deadline

#: Seconds to wait, and to retry the relay. MCP clients commonly give up on a call after 60 s.
LONGEST_WAIT, RETRY_FOR = 25, 10
#: Seconds for a result to reach the client, and for a cancellation that crossed it to get here.
CROSSING = 0.5
MAX_QUESTIONS = 100

_request_id: ContextVar[str] = ContextVar("request_id")


class Receipts:
    """Middleware that tells whether a result was received.

    MCP has no receipts, and a client that cancels a call drops a result that is on its way. So a
    result counts as received once no cancellation has followed it.
    """

    def __init__(self) -> None:
        self._open: dict[str, asyncio.Future[bool]] = {}

    async def __call__(
        self, ctx: ServerRequestContext[Any, Any], call_next: CallNext
    ) -> HandlerResult:
        if ctx.method == "notifications/cancelled":
            self._settle(str((ctx.params or {}).get("requestId")), False)
        _request_id.set(str(ctx.request_id))
        return await call_next(ctx)

    def expect(self) -> asyncio.Future[bool]:
        """Returns a future that says whether the current call's result reached the client."""
        loop, request_id = asyncio.get_running_loop(), _request_id.get()
        loop.call_later(CROSSING, self._settle, request_id, True)
        return self._open.setdefault(request_id, loop.create_future())

    def close(self) -> None:
        for request_id in list(self._open):
            self._settle(request_id, True)

    def _settle(self, request_id: str, received: bool) -> None:
        receipt = self._open.pop(request_id, None)
        if receipt and not receipt.done():
            receipt.set_result(received)


class McpTools(RelayTools):
    def __init__(self, client: AsyncClient, receipts: Receipts) -> None:
        super().__init__(client, LONGEST_WAIT, LONGEST_WAIT)
        self._receipts = receipts
        self._readers: set[asyncio.Task[None]] = set()
        #: For each question whose reply the model has not seen, the task that sends it.
        self._questions: dict[str, asyncio.Task[Any]] = {}

    async def ask(self, to: str, message: Any, type: str, timeout: float) -> str:
        key = quoted([to, type, message])
        if key not in self._questions:
            if len(self._questions) >= MAX_QUESTIONS:
                del self._questions[next(iter(self._questions))]
            send = self.client.call("message.send", to=to, type=type, payload=message, ask=True)
            self._questions[key] = asyncio.create_task(send)
        try:
            id = (await asyncio.shield(self._questions[key]))["id"]
        except SandbankError:
            self._questions.pop(key, None)
            raise
        try:
            reply = await self.client._poll("message.await", "reply", Deadline(timeout), id=id)
        except (RecipientGone, DeadLetter, NotFound):  # No reply can come, so a repeat asks anew.
            self._questions.pop(key, None)
            raise
        if not reply:
            raise NotYet(
                "No reply yet. Repeat this call to keep waiting, or use Wait to read your mail."
            )
        sending = self._questions.pop(key, None)

        def keep_if_unseen(receipt: asyncio.Future[bool]) -> None:
            if sending and not receipt.result():
                self._questions[key] = sending

        self._receipts.expect().add_done_callback(keep_if_unseen)
        return shown("reply", {"from": reply["from"]}, reply["payload"])

    async def wait(self, timeout: float) -> str:
        result: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        reader = asyncio.create_task(self._read(timeout, result))
        self._readers.add(reader)
        reader.add_done_callback(self._readers.discard)
        try:
            return await asyncio.shield(result)
        except asyncio.CancelledError:
            reader.cancel()
            raise

    async def _read(self, wait: float, result: asyncio.Future[str]) -> None:
        """Runs on after the call, to acknowledge the messages or return them to the inbox."""
        with suppress(SandbankError):  # A message that is not acknowledged is delivered again.
            async with connect(transport="http", retry_for=RETRY_FOR, lease=LEASE) as reader:
                try:
                    text, messages = await take(reader, wait)
                except SandbankError as error:
                    result.set_exception(error)
                    return
                result.set_result(text if messages else "No mail yet.")
                if messages and await self._receipts.expect():
                    reader._inbox.mark_handled(messages)

    async def close(self, timeout: float) -> None:
        self._receipts.close()
        if self._readers:
            await asyncio.wait(self._readers, timeout=timeout)

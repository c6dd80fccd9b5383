"""MCP has no receipt for a result, and a client that cancels drops one that is on its way."""

from __future__ import annotations

import asyncio
from typing import Any

from mcp.server.context import CallNext, HandlerResult, ServerRequestContext

#: Seconds for the result to reach the client, and for a cancellation that crossed it to get here.
CROSSING = 0.5


class Receipts:
    """Middleware. A result counts as received once no cancellation has followed it."""

    def __init__(self) -> None:
        self._open: dict[str, asyncio.Future[bool]] = {}

    async def __call__(
        self, ctx: ServerRequestContext[Any, Any], call_next: CallNext
    ) -> HandlerResult:
        if ctx.method == "notifications/cancelled":
            self._settle(str((ctx.params or {}).get("requestId")), False)
        return await call_next(ctx)

    def expect(self, request_id: str) -> asyncio.Future[bool]:
        """Whether the result that is being returned now was received."""
        loop = asyncio.get_running_loop()
        loop.call_later(CROSSING, self._settle, request_id, True)
        return self._open.setdefault(request_id, loop.create_future())

    def close(self) -> None:
        for request_id in list(self._open):
            self._settle(request_id, True)

    def _settle(self, request_id: str, received: bool) -> None:
        receipt = self._open.pop(request_id, None)
        if receipt and not receipt.done():
            receipt.set_result(received)

"""Tool calls that give way: to urgent mail, and while they wait, to other sub-agents."""

import asyncio
from collections.abc import Coroutine
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.toolsets import ToolsetTool, WrapperToolset

from sandbank_agent.tools import RELAY_TOOLS

from ...lifecycle.place import Place
from ...waiting import cancel_and_wait
from ..tools import Tools
from .inbox import Inbox

LONG = 1.0
"""Seconds that a call may run undisturbed."""
UNBROKEN = ("Write", "Edit")
"""Half of one of these would leave half a file."""
GO_ON = ("Task", "Ask")
"""These wait for another agent, which may be waiting for an answer from this one."""
WAITS = ("Task", *(name for name, tool in RELAY_TOOLS.items() if tool.waits))
WANTED = {"Wait": "mail", "ClaimJob": "job"}


@dataclass
class Interruptible(WrapperToolset[Any]):
    inbox: Inbox
    tools: Tools
    place: Place

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        waits = name in WAITS and not tool_args.get("background")
        # The default timeout only gives the model another turn. One that it sets is a time limit.
        is_unlimited = waits and tool_args.get("timeout") is None

        async def run() -> Any:
            with nullcontext() if is_unlimited else self.place.finite_call():
                return await self.wrapped.call_tool(name, tool_args, ctx, tool)

        if name in UNBROKEN:
            return await run()
        async with self.place.waiting(WANTED.get(name)) if waits else nullcontext():
            return await self._unless_urgent(run(), name, ctx.tool_call_id or "")

    async def _unless_urgent(
        self, running: Coroutine[Any, Any, Any], name: str, call_id: str
    ) -> Any:
        call = asyncio.create_task(running)
        urgent = asyncio.create_task(self._urgent_mail(questions_too=name in GO_ON))
        try:
            await asyncio.wait([call, urgent], return_when=asyncio.FIRST_COMPLETED)
            if not call.done():
                urgent.result()
        except BaseException:
            await cancel_and_wait(call, urgent)
            raise
        if name in GO_ON and not call.done():
            self.inbox.expect(call, name, call_id)
            note = "A message needs you. This call goes on, and its result will come by itself."
            return {"background": True, "call": call_id, "note": note}
        await cancel_and_wait(call, urgent)
        if not call.cancelled():
            return call.result()
        so_far = self.tools.output_so_far(call_id) or {}
        return {**so_far, "interrupted": True, "error": "A steer message interrupted this call."}

    async def _urgent_mail(self, questions_too: bool) -> None:
        await asyncio.sleep(LONG)
        await self.inbox.until(
            lambda: any(m.steers or (questions_too and m.asks) for m in self.inbox.unread)
        )

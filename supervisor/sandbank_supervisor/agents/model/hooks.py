"""What happens around each request to the model, and around each tool call."""

import asyncio
from collections.abc import Coroutine
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelResponse,
    UserPromptPart,
)
from pydantic_ai.models import ModelRequestContext
from pydantic_ai.toolsets import ToolsetTool, WrapperToolset

from ...errors import BudgetExhausted
from ...events import Text, ToolCall
from ...waiting import cancel_and_wait
from ..inbox import WAITS, WANTED, Inbox
from ..runner import Host, Waits
from ..tools import Tools
from .transcript import Transcript


@dataclass
class Steps(AbstractCapability[Any]):
    """Brings mail into the conversation, stores each step, and only then acknowledges the mail."""

    host: Host
    inbox: Inbox
    transcript: Transcript
    texts: list[str]
    """Gets all that the model says."""
    tools: Tools

    async def process_history(
        self, ctx: RunContext[Any], messages: list[ModelMessage]
    ) -> list[ModelMessage]:
        try:
            self.host.begin_step()
        except BudgetExhausted:  # The mail stays in the inbox, since no model will read it.
            await self.transcript.store(messages)
            await self.host.conversation_saved()
            raise
        letters = await self.inbox.next_letters()
        known = self.transcript.mail
        new = [letter for letter in letters if not (letter.message and letter.message.id in known)]
        if new:
            self.tools.files_changed()  # It may tell of a Task whose edits have been merged.
            *earlier, last = messages
            assert isinstance(last, ModelRequest)
            parts = [UserPromptPart(await self.inbox.text_of(letter)) for letter in new]
            messages = [*earlier, replace(last, parts=[*last.parts, *parts])]
        await self.transcript.store(messages, (each.message.id for each in new if each.message))
        await self.host.conversation_saved()
        await self.inbox.settle(letters)
        return messages

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        if response.text:
            self.texts.append(response.text)
            await self.host.emit(Text(response.text))
        await self.transcript.store([*ctx.messages, response])
        for call in response.tool_calls:
            await self.host.emit(ToolCall(call.tool_call_id, call.tool_name, call.args_as_dict()))
        return response


LONG = 1.0
"""Seconds that a call may run undisturbed."""
UNBROKEN = ("Write", "Edit")
"""Half of one of these would leave half a file."""
GO_ON = ("Task", "Ask")
"""These wait for another agent, which may be waiting for an answer from this one."""


@dataclass
class Interruptible(WrapperToolset[Any]):
    """Tool calls that give way to urgent mail, and while they wait, to other sub-agents."""

    inbox: Inbox
    tools: Tools
    waits: Waits

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        waits = name in WAITS and not tool_args.get("background")
        # The default timeout only gives the model another turn. One that it sets is a time limit.
        is_unlimited = waits and tool_args.get("timeout") is None

        async def run() -> Any:
            with nullcontext() if is_unlimited else self.waits.finite_call():
                return await self.wrapped.call_tool(name, tool_args, ctx, tool)

        if name in UNBROKEN:
            return await run()
        async with self.waits.waiting(WANTED.get(name)) if waits else nullcontext():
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
            note = "A message needs you. This call continues, and you will get its result later."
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

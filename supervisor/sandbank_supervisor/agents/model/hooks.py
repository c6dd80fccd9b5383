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
    """Collects everything that the model says."""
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
            self.tools.files_changed()  # The mail may report a Task whose edits have been merged.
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


INTERRUPT_AFTER = 1.0
"""Seconds for which a call runs before urgent mail can interrupt it."""
NEVER_INTERRUPTED = ("Write", "Edit")
"""An interruption would leave half a file."""
MOVED_TO_BACKGROUND = ("Task", "Ask")
"""These tools wait for another agent, which may itself be waiting for an answer from this agent."""


@dataclass
class Interruptible(WrapperToolset[Any]):
    """Lets urgent mail interrupt a tool call, and lets other sub-agents work while a call waits."""

    inbox: Inbox
    tools: Tools
    waits: Waits

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        waits = name in WAITS and not tool_args.get("background")
        # A wait counts as limited only if the model has set its `timeout`. The default timeout
        # merely gives the model another turn.
        is_unlimited = waits and tool_args.get("timeout") is None

        async def run() -> Any:
            with nullcontext() if is_unlimited else self.waits.finite_call():
                return await self.wrapped.call_tool(name, tool_args, ctx, tool)

        if name in NEVER_INTERRUPTED:
            return await run()
        async with self.waits.waiting(WANTED.get(name)) if waits else nullcontext():
            return await self._unless_urgent(run(), name, ctx.tool_call_id or "")

    async def _unless_urgent(
        self, running: Coroutine[Any, Any, Any], name: str, call_id: str
    ) -> Any:
        call = asyncio.create_task(running)
        urgent = asyncio.create_task(self._urgent_mail(questions_too=name in MOVED_TO_BACKGROUND))
        try:
            await asyncio.wait([call, urgent], return_when=asyncio.FIRST_COMPLETED)
            if not call.done():
                urgent.result()
        except BaseException:
            await cancel_and_wait(call, urgent)
            raise
        if name in MOVED_TO_BACKGROUND and not call.done():
            self.inbox.expect(call, name, call_id)
            note = (
                "A message needs your attention first. This call continues in the background, and "
                "its result will arrive as <late_result>."
            )
            return {"background": True, "call": call_id, "note": note}
        await cancel_and_wait(call, urgent)
        if not call.cancelled():
            return call.result()
        so_far = self.tools.output_so_far(call_id) or {}
        return {**so_far, "interrupted": True, "error": "A steer message interrupted this call."}

    async def _urgent_mail(self, questions_too: bool) -> None:
        await asyncio.sleep(INTERRUPT_AFTER)
        await self.inbox.until(
            lambda: any(m.steers or (questions_too and m.asks) for m in self.inbox.unread)
        )

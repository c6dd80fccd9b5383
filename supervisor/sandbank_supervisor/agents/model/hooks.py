"""What happens around each request to the model."""

from dataclasses import dataclass, replace
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability, RetryOnModelErrors
from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelResponse,
    TextPart,
    ToolCallPart,
    UserPromptPart,
)
from pydantic_ai.models import ModelRequestContext

from ...errors import BudgetExhausted
from ...lifecycle.assignment import Assignment
from ...specs.budget import Usage
from ..reporter import Reporter
from ..tools import Tools
from ..tools.output import encodable
from .inbox import Inbox
from .transcript import Transcript

ATTEMPTS = 8
LONGEST_PAUSE = 120.0


@dataclass
class Meter(AbstractCapability[Any]):
    """The budget before each attempt, and the bill after it."""

    assignment: Assignment
    reporter: Reporter

    def with_retries(self) -> list[AbstractCapability[Any]]:
        return [self, RetryOnModelErrors(max_attempts=ATTEMPTS, max_delay=LONGEST_PAUSE)]

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        self.assignment.budget.check()
        if request_context.attempt > 1:
            await self.reporter.emit("retry", attempt=request_context.attempt)
        return request_context

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        await self.charge(response)
        return response

    async def charge(self, response: ModelResponse) -> None:
        used = response.usage
        cost = None if used.cost is None else float(used.cost)
        await self.assignment.charge(Usage(used.input_tokens, used.output_tokens, cost))


@dataclass
class Steps(AbstractCapability[Any]):
    """Brings mail into the conversation, stores each step, and only then acknowledges the mail."""

    assignment: Assignment
    reporter: Reporter
    inbox: Inbox
    transcript: Transcript
    texts: list[str]
    """Gets all that the model says."""
    tools: Tools

    async def process_history(
        self, ctx: RunContext[Any], messages: list[ModelMessage]
    ) -> list[ModelMessage]:
        try:
            self._count()
        except BudgetExhausted:  # The mail stays in the inbox, since no model will read it.
            await self.transcript.store(messages)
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
        await self.inbox.settle(letters)
        return messages

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        for part in response.parts:  # They go back to the model with the next request.
            if isinstance(part, TextPart):
                part.content = encodable(part.content)
            elif isinstance(part, ToolCallPart):
                part.args = encodable(part.args)
        if response.text:
            self.texts.append(response.text)
            await self.reporter.emit("text", text=response.text)
        await self.transcript.store([*ctx.messages, response])
        for call in response.tool_calls:
            about = {"call": call.tool_call_id, "name": call.tool_name}
            await self.reporter.emit("tool-call", **about, args=call.args_as_dict())
        return response

    def _count(self) -> None:
        self.assignment.budget.check()
        if self.assignment.journal.steps >= (most := self.assignment.spec.max_steps):
            raise BudgetExhausted(f"it was not done after {most} steps, which is its max_steps")
        self.assignment.journal.steps += 1

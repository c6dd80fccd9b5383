"""Charging the model's answers to the budget: at the gateway, or else as Claude Code shows them."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ...errors import BudgetExhausted
from ...lifecycle.assignment import Assignment
from ...sandboxes.gateway.key import ReadResponse
from ...specs.budget import Usage
from .access import has_key
from .answer import Answer
from .transport import Message

INPUTS_IN_TOTALS = ("inputTokens", "cacheReadInputTokens", "cacheCreationInputTokens")
SMALLEST_COST = 1e-6
AT_ONCE = 8
"""Requests of one sandbox. More wait their turn, so only so many can overdraw the budget."""


class Meter:
    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._has_gateway = has_key()
        self._places = asyncio.Semaphore(AT_ONCE)
        self._passing: set[Answer] = set()
        self._shown = Answer()

    @asynccontextmanager
    async def request(self) -> AsyncIterator[ReadResponse]:
        """One request at the gateway, from whichever program in the sandbox."""
        answer = Answer()

        async def read(data: bytes) -> None:
            answer.read(data)
            if answer.has_ended:
                await self._charge(answer)

        async with self._places:
            try:
                self._assignment.budget.check()
            except BudgetExhausted as error:
                raise PermissionError(str(error)) from None
            self._passing.add(answer)
            try:
                yield read
            finally:
                self._passing.remove(answer)
                await self._charge(answer)

    async def take_in(self, event: Message) -> None:
        """An event of the model's stream, as Claude Code shows it."""
        if self._has_gateway:
            return
        if is_new := event["type"] == "message_start":
            await self._charge(self._shown)
            self._shown = Answer()
        self._shown.take_in(event)
        if is_new:
            self._assignment.budget.check()
        elif self._shown.has_ended:
            await self._charge(self._shown)

    async def flush(self) -> None:
        """Charge the answers that are under way, as far as they have come."""
        for answer in [self._shown, *self._passing]:
            await self._charge(answer)

    async def settle(self, result: Message) -> None:
        """Charge what Claude Code counted beyond us, such as the price of a model we lack."""
        await self.flush()
        totals, seen = (result.get("modelUsage") or {}).values(), self._assignment.agent.usage
        inputs = sum(total.get(key, 0) for total in totals for key in INPUTS_IN_TOTALS)
        outputs = sum(total.get("outputTokens", 0) for total in totals)
        cost = (result.get("total_cost_usd") or 0) - (seen.cost or 0)
        rest = Usage(
            max(0, inputs - seen.input_tokens),
            max(0, outputs - seen.output_tokens),
            cost if cost >= SMALLEST_COST else None,
        )
        if rest != Usage():
            await self._assignment.charge(rest)

    async def _charge(self, answer: Answer) -> None:
        if usage := answer.take_usage():
            await self._assignment.charge(usage)

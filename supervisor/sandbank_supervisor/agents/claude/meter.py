"""Charges what Claude Code reports, as far as the gateway has not charged it already."""

from ...specs.budget import Usage
from ..metering import AnthropicMessages
from ..runner import Host
from .access import key_variable
from .transport import Message

INPUTS_IN_TOTALS = ("inputTokens", "cacheReadInputTokens", "cacheCreationInputTokens")
SMALLEST_COST = 1e-6


class Meter:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._uses_gateway = key_variable() is not None
        self._answer: AnthropicMessages | None = None

    async def take_in(self, event: Message) -> None:
        """Read an event of the model's stream. With the user's login, no gateway sees those."""
        if self._uses_gateway:
            return
        if is_new := event["type"] == "message_start":
            await self._charge_answer()
            self._answer = AnthropicMessages()
        if self._answer:
            self._answer.add(event)
            if is_new:
                self._host.budget.check()
            elif self._answer.has_ended:
                await self._charge_answer()

    async def flush(self) -> None:
        """Charge the answers that are under way, as far as they have come."""
        await self._charge_answer()
        await self._host.access.meter.flush()

    async def settle(self, result: Message) -> None:
        """Charge what Claude Code counted beyond us, such as the price of a model we lack."""
        await self.flush()
        totals, seen = (result.get("modelUsage") or {}).values(), self._host.usage
        inputs = sum(total.get(key, 0) for total in totals for key in INPUTS_IN_TOTALS)
        outputs = sum(total.get("outputTokens", 0) for total in totals)
        cost = (result.get("total_cost_usd") or 0) - (seen.cost or 0)
        rest = Usage(
            max(0, inputs - seen.input_tokens),
            max(0, outputs - seen.output_tokens),
            cost if cost >= SMALLEST_COST else None,
        )
        if rest != Usage():
            await self._host.charge(rest)

    async def _charge_answer(self) -> None:
        answer, self._answer = self._answer, None
        if answer:
            await self._host.charge(answer.usage())

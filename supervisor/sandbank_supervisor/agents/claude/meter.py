"""Charges what Claude Code reports, as far as the gateway has not charged it already."""

from ..coding import charge_up_to
from ..metering import AnthropicMessages
from ..runner import Host
from .transport import Message

INPUTS_IN_TOTALS = ("inputTokens", "cacheReadInputTokens", "cacheCreationInputTokens")


class Meter:
    def __init__(self, host: Host, *, uses_gateway: bool) -> None:
        self._host = host
        self._uses_gateway = uses_gateway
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
        totals = (result.get("modelUsage") or {}).values()
        inputs = sum(total.get(key, 0) for total in totals for key in INPUTS_IN_TOTALS)
        outputs = sum(total.get("outputTokens", 0) for total in totals)
        await charge_up_to(self._host, inputs, outputs, result.get("total_cost_usd") or 0)

    async def _charge_answer(self) -> None:
        answer, self._answer = self._answer, None
        if answer:
            await self._host.charge(answer.usage())

"""Charging Claude Code's requests to the budget, as each is answered."""

from typing import Any

import genai_prices

from ...lifecycle.assignment import Assignment
from ...specs.budget import Usage
from .transport import Message

INPUTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
INPUTS_IN_TOTALS = ("inputTokens", "cacheReadInputTokens", "cacheCreationInputTokens")
SMALLEST_COST = 1e-6


class Meter:
    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._model = ""
        self._counts: dict[str, Any] = {}

    async def take_in(self, event: Message) -> None:
        """An event of the model's stream."""
        match event["type"]:
            case "message_start":
                await self.flush()
                self._model = event["message"]["model"]
                self._counts = dict(event["message"]["usage"])
                self._assignment.budget.check()
            case "message_delta":
                self._counts |= {key: count for key, count in event["usage"].items() if count}
            case "message_stop":
                await self.flush()

    async def flush(self) -> None:
        """Charge the response that is under way, as far as it has come."""
        counts, self._counts = self._counts, {}
        if not counts:
            return
        plain, read, written = (counts.get(key) or 0 for key in INPUTS)
        inputs, outputs = plain + read + written, counts.get("output_tokens") or 0
        used = genai_prices.Usage(
            input_tokens=inputs,
            cache_read_tokens=read,
            cache_write_tokens=written,
            output_tokens=outputs,
        )
        try:
            price = genai_prices.calc_price(used, self._model, provider_id="anthropic")
            cost = float(price.total_price)
        except LookupError:
            cost = None
        await self._assignment.charge(Usage(inputs, outputs, cost))

    async def settle(self, result: Message) -> None:
        """Charge what Claude Code counted beyond the streams that we saw, such as compaction."""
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

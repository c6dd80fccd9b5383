"""Charging the model's answers to the budget: at the gateway, or else as Claude Code shows them."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from genai_prices.data_snapshot import get_snapshot

from ...errors import BudgetExhausted
from ...sandboxes.gateway.key import ReadResponse
from ...specs.budget import Usage
from ..runner import Host
from .access import has_key
from .transport import MAX_LINE, Message

INPUTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
CHARACTERS_IN_TOKEN = 4
PROVIDER = "anthropic"


class Answer:
    """It is given either as the body of a response, or event by event."""

    def __init__(self) -> None:
        self.has_ended = self._is_taken = False
        self._model = ""
        self._counts: dict[str, Any] = {}
        self._uncounted = 0  # characters, since a stream counts its output only at the end
        self._unread = bytearray()

    def read(self, data: bytes) -> None:
        """The next part of a stream of events, or of one JSON object."""
        self._unread += data
        if len(self._unread) > MAX_LINE:
            raise ConnectionError(f"the model's answer has over {MAX_LINE >> 20} MiB in one piece")
        if not self._unread[:1024].lstrip().startswith(b"{"):
            *lines, self._unread = self._unread.split(b"\n")
            for line in lines:
                if line.startswith(b"data:"):
                    self._take_in_json(line.removeprefix(b"data:"))

    def take_in(self, event: Message) -> None:
        match event:
            case {"type": "message_start", "message": dict(message)}:
                self.take_in(message)
            case {"type": "content_block_delta", "delta": dict(delta)}:
                parts = (delta.get(key) or "" for key in ("text", "thinking", "partial_json"))
                self._uncounted += sum(map(len, parts))
            case {"type": "message_stop"}:
                self.has_ended = True
            case {"usage": dict(usage)}:  # a message, or a `message_delta`
                self._model = event.get("model") or self._model
                self._counts |= {key: count for key, count in usage.items() if count}
                self._uncounted = 0

    def take_usage(self) -> Usage | None:
        """Once. The output of a stream that was broken off is an estimate."""
        self._take_in_json(self._unread)
        if self._is_taken or not (counts := self._counts):
            return None
        self._is_taken = True
        inputs = sum(counts.get(key, 0) for key in INPUTS)
        outputs = counts.get("output_tokens", 0) + self._uncounted // CHARACTERS_IN_TOKEN
        usage = {"input_tokens": 0, **counts, "output_tokens": outputs}
        return Usage(inputs, outputs, _cost(self._model, usage))

    def _take_in_json(self, text: bytearray) -> None:
        with suppress(ValueError):
            self.take_in(json.loads(text))


def _cost(model: str, usage: dict[str, Any]) -> float | None:
    """Claude Code's models can be newer than the price list. Their family's latest stands in."""
    prices = get_snapshot()
    family = "-".join(model.split("-")[:2]) + "-"
    listed = prices.find_provider(None, PROVIDER, None).models
    for name in (model, max((m.id for m in listed if m.id.startswith(family)), default="")):
        with suppress(LookupError, ValueError):
            used = prices.extract_usage({"model": name, "usage": usage}, PROVIDER)
            return float(used.calc_price().total_price)
    return None


INPUTS_IN_TOTALS = ("inputTokens", "cacheReadInputTokens", "cacheCreationInputTokens")
SMALLEST_COST = 1e-6
AT_ONCE = 8
"""Requests of one sandbox. More wait their turn, so only so many can overdraw the budget."""


class Meter:
    def __init__(self, host: Host) -> None:
        self._host = host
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
                self._host.budget.check()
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
            self._host.budget.check()
        elif self._shown.has_ended:
            await self._charge(self._shown)

    async def flush(self) -> None:
        """Charge the answers that are under way, as far as they have come."""
        for answer in [self._shown, *self._passing]:
            await self._charge(answer)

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

    async def _charge(self, answer: Answer) -> None:
        if usage := answer.take_usage():
            await self._host.charge(usage)

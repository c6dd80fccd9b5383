"""What one answer of the model has cost so far."""

import json
from contextlib import suppress
from typing import Any

from genai_prices.data_snapshot import get_snapshot

from ...specs.budget import Usage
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

"""What one answer of the model has cost so far."""

import json
from contextlib import suppress
from typing import Any

import genai_prices

from ...specs.budget import Usage
from .transport import MAX_LINE, Message

INPUTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
CHARACTERS_IN_TOKEN = 4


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
        plain, read, written = (counts.get(key, 0) for key in INPUTS)
        inputs = plain + read + written
        outputs = counts.get("output_tokens", 0) + self._uncounted // CHARACTERS_IN_TOKEN
        used = genai_prices.Usage(
            input_tokens=inputs,
            cache_read_tokens=read,
            cache_write_tokens=written,
            output_tokens=outputs,
        )
        try:
            price = genai_prices.calc_price(used, self._model, provider_id="anthropic")
        except LookupError:
            return Usage(inputs, outputs)
        return Usage(inputs, outputs, float(price.total_price))

    def _take_in_json(self, text: bytearray) -> None:
        with suppress(ValueError):
            self.take_in(json.loads(text))

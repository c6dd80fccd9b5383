"""What a model or Claude Code does, as `activity` events and as lines of its log."""

import json
from collections.abc import Mapping
from typing import Any

from sandbank_agent.quoting import cut

from ..lifecycle.assignment import Assignment

MAX_TEXT = 2000
MAX_EVENT = 16_000
AUDITED = {"decision": "tool-decision", "approval": "tool-approval", "call": "tool-result"}


class Reporter:
    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment

    async def emit(self, type: str, /, **fields: Any) -> None:
        data = {name: self._field(value) for name, value in fields.items()}
        self._assignment.log.output(f"{type} {json.dumps(data, ensure_ascii=False)}\n".encode())
        await self._assignment.emit(type, data)

    async def audit(self, record: dict[str, Any]) -> None:
        details = {key: record[key] for key in ("reason", "duration_ms") if key in record}
        about = {"call": record["call"], "name": record["tool"], "outcome": record["outcome"]}
        await self.emit(AUDITED[record["event"]], **about, **details)

    def _field(self, value: Any) -> Any:
        shown = self._shown(value, depth=8)
        text = json.dumps(shown, ensure_ascii=False)
        return shown if len(text) <= MAX_EVENT else cut(text, MAX_TEXT)

    def _shown(self, value: Any, depth: int) -> Any:
        if depth and isinstance(value, Mapping):
            return {self._shown(k, 0): self._shown(v, depth - 1) for k, v in value.items()}
        if depth and isinstance(value, list | tuple):
            return [self._shown(item, depth - 1) for item in value]
        if value is None or (isinstance(value, int | float) and abs(value) < 2**53):
            return value
        return cut(self._assignment.redactor.redact(str(value)), MAX_TEXT)

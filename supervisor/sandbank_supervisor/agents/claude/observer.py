"""Turns what Claude Code writes into the activities of a model agent, and keeps its result."""

import contextlib
import json
import time

from ...errors import SupervisorError
from ...lifecycle.assignment import Assignment
from ...specs.claude_code import RELAY_SERVER, our_name
from ..reporter import Reporter
from .meter import Meter
from .recall import Recall
from .transport import Message

REFUSALS = 3
"""Enough to renew a login. Claude Code itself would try a wrong key for minutes."""


class Observer:
    def __init__(
        self, assignment: Assignment, reporter: Reporter, meter: Meter, recall: Recall
    ) -> None:
        self._recall = recall
        self.texts: list[str] = []
        self.result: Message | None = None
        self._assignment, self._reporter, self._meter = assignment, reporter, meter
        self._transcript = assignment.transcript = assignment.folder / "claude-code.jsonl"
        self._running: dict[str, tuple[str, float]] = {}
        self._began = time.monotonic()
        self._session_id: str | None = None
        self._calls = self._denials = 0

    async def take_in(self, message: Message) -> None:
        match message["type"], message.get("subtype"):
            case "stream_event", _:
                await self._meter.take_in(message["event"])
            case "transcript_mirror", _:
                self._recall.keep(message["entries"])
            case "system", "init":
                self._session_id = message["session_id"]
                states = {server["name"]: server["status"] for server in message["mcp_servers"]}
                if states.get(RELAY_SERVER) == "failed":  # It would work on, unable to answer.
                    raise SupervisorError("`sandbank-agent mcp` did not start in the sandbox")
            case "system", "api_retry":
                status = message.get("error_status")
                if status == 401 and message["attempt"] >= REFUSALS:
                    raise SupervisorError("the model's service refuses the key or the login (401)")
                reason = f"HTTP {status}" if status else "no answer"
                await self._reporter.emit("retry", attempt=message["attempt"] + 1, reason=reason)
            case "assistant" | "user", _:
                self._store(message)
                content = message["message"]["content"]
                for block in content if isinstance(content, list) else ():
                    await self._block(message, block)
            case "result", _:
                self.result = message
                await self._meter.settle(message)

    async def decided(self, call: str, name: str, objection: str | None) -> None:
        if objection is None:
            self._running[call] = name, time.monotonic()
            await self._reporter.emit("tool-decision", call=call, name=name, outcome="allowed")
        else:
            self._denials += 1
            await self._reporter.emit(
                "tool-decision", call=call, name=name, outcome="refused", reason=objection
            )

    def is_running(self, call: str | None) -> bool:
        return call in self._running

    async def close(self, reason: str) -> None:
        """Emit the metrics, with the `reason` why it ended."""
        await self._meter.flush()
        for call in list(self._running):
            await self._ended(call, "cancelled")
        usage = self._assignment.agent.usage
        await self._reporter.emit(
            "metrics",
            session_id=self._session_id,
            total_tokens=usage.tokens,
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            cost_usd=usage.cost,
            duration_ms=_ms_since(self._began),
            tool_calls=self._calls,
            permission_denials=self._denials,
            terminal_reason=reason,
        )

    async def _block(self, message: Message, block: Message) -> None:
        match message["type"], block["type"]:
            case "assistant", "text" if not message.get("error"):
                self.texts.append(block["text"])
                await self._reporter.emit("text", text=block["text"])
            case "assistant", "tool_use":
                self._calls += 1
                name, args = our_name(block["name"]), block["input"]
                await self._reporter.emit("tool-call", call=block["id"], name=name, args=args)
            case "user", "tool_result" if self.is_running(call := block["tool_use_id"]):
                await self._ended(call, "failed" if block.get("is_error") else "ok")

    async def _ended(self, call: str, outcome: str) -> None:
        name, began = self._running.pop(call)
        await self._reporter.emit(
            "tool-result", call=call, name=name, outcome=outcome, duration_ms=_ms_since(began)
        )

    def _store(self, message: Message) -> None:
        """Nothing is resumed from the file, so a full disk is no reason to stop."""
        with contextlib.suppress(OSError), self._transcript.open("a") as file:
            print(json.dumps(message), file=file)


def _ms_since(moment: float) -> int:
    return round(1000 * (time.monotonic() - moment))

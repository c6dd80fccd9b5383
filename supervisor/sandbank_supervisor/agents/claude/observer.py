"""Turns the messages that Claude Code writes into activities and charges."""

import re

from ...events import Retry
from ..coding import AgentFailed, Recorder, charge_up_to
from ..metering import KEY_REFUSALS, AnthropicMessages
from ..runner import Host
from .saved_session import SavedSession
from .tools import RELAY_SERVER, our_name
from .transport import Message

INPUTS_IN_TOTALS = ("inputTokens", "cacheReadInputTokens", "cacheCreationInputTokens")


class ReportedUsage:
    """Charges the usage that Claude Code reports, unless the gateway has already charged it."""

    def __init__(self, host: Host, *, uses_gateway: bool) -> None:
        self._host = host
        self._uses_gateway = uses_gateway
        self._answer: AnthropicMessages | None = None

    async def take_in(self, event: Message) -> None:
        """Read an event of the model's stream. With the user's login, the gateway sees none."""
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
        """Charge what the unfinished answers have used so far."""
        await self._charge_answer()
        await self._host.access.meter.flush()

    async def settle(self, result: Message) -> None:
        """Charge the rest of Claude Code's own totals, such as the cost of an unlisted model."""
        await self.flush()
        totals = (result.get("modelUsage") or {}).values()
        inputs = sum(total.get(key, 0) for total in totals for key in INPUTS_IN_TOTALS)
        outputs = sum(total.get("outputTokens", 0) for total in totals)
        await charge_up_to(self._host, inputs, outputs, result.get("total_cost_usd") or 0)

    async def _charge_answer(self) -> None:
        answer, self._answer = self._answer, None
        if answer:
            await self._host.charge(answer.usage())


class Observer:
    """Tells the recorder what Claude Code writes, and keeps its result."""

    def __init__(
        self, host: Host, usage: ReportedUsage, saved: SavedSession, recorder: Recorder
    ) -> None:
        self.result: Message | None = None
        self._host, self._usage, self._saved, self._recorder = host, usage, saved, recorder

    async def take_in(self, message: Message) -> None:
        match message["type"], message.get("subtype"):
            case "stream_event", _:
                await self._usage.take_in(message["event"])
            case "transcript_mirror", _:
                self._saved.append(message["entries"])
            case "system", "init":
                self._recorder.session_id = message["session_id"]
                states = {server["name"]: server["status"] for server in message["mcp_servers"]}
                if states.get(RELAY_SERVER) == "failed":  # Claude Code would work on without them.
                    raise AgentFailed("has no relay tools: `sandbank-agent mcp` did not start")
            case "system", "api_retry":
                status = message.get("error_status")
                if status == 401 and message["attempt"] >= KEY_REFUSALS:
                    raise AgentFailed(
                        "failed, because its service refuses the key or the login (401)"
                    )
                reason = f"HTTP {status}" if status else "no answer"
                await self._host.emit(Retry(message["attempt"] + 1, reason))
            case "assistant" | "user", _:
                self._recorder.store(message)
                content = message["message"]["content"]
                for block in content if isinstance(content, list) else ():
                    await self._block(message, block)
            case "result", _:
                self.result = message
                await self._usage.settle(message)

    async def _block(self, message: Message, block: Message) -> None:
        match message["type"], block["type"]:
            case "assistant", "text" if not message.get("error"):
                await self._recorder.said(block["text"])
            case "assistant", "tool_use":
                await self._recorder.called(block["id"], our_name(block["name"]), block["input"])
            case "user", "tool_result" if block.get("is_error"):
                details = _failed_command(block.get("content"))
                await self._recorder.ended(block["tool_use_id"], "failed", *details)
            case "user", "tool_result":
                await self._recorder.ended(block["tool_use_id"], "ok")


def _failed_command(content: object) -> tuple[int | None, str | None]:
    """The exit status and the output, if this is how Claude Code's Bash reports a failure."""
    found = re.match(r"Exit code (\d{1,3})\b\n?", content) if isinstance(content, str) else None
    return (int(found[1]), found.string[found.end() :]) if found else (None, None)

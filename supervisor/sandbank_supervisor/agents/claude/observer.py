"""Following a running Claude Code: what it writes, what it may do, and what resuming needs."""

import contextlib
import json
import re
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, Literal

from claude_agent_sdk import (
    HookMatcher,
    PermissionResultAllow,
    PermissionResultDeny,
    ToolPermissionContext,
)

from ...errors import BudgetExhausted, SupervisorError
from ...events import Metrics, Retry, Text, Todos, ToolApproval, ToolCall, ToolDecision, ToolResult
from ...policy import Approval, Policy
from ...sandboxes import Sandbox, SandboxError
from ...specs.claude_code import CLI_NAMES, RELAY_SERVER, our_name
from ..runner import Host, RunnerConfig
from .meter import Meter
from .transport import Message

MAX_BYTES = 64 << 20
FOLDER = ".sandbank-session"


class Recall:
    """A copy of Claude Code's own record of its session, from which a resumed run goes on.

    The record comes from the sandbox and cannot be trusted, so it goes back to the same agent only.
    """

    def __init__(self, folder: Path) -> None:
        self._file = folder / "claude-session.jsonl"

    def keep(self, entries: list[Message]) -> None:
        """A full disk is no reason to stop."""
        with contextlib.suppress(OSError), self._file.open("a") as file:
            if file.tell() <= MAX_BYTES:
                file.writelines(json.dumps(entry) + "\n" for entry in entries)

    @contextlib.asynccontextmanager
    async def restored(self, sandbox: Sandbox) -> AsyncIterator[list[str]]:
        """The options that make Claude Code go on. There are none if it must start anew."""
        if not (record := self._read()):
            yield []
            return
        try:
            await sandbox.write_file(f"{FOLDER}/.gitignore", "*\n")
            await sandbox.write_file(path := f"{FOLDER}/session.jsonl", record)
            yield [f"--resume={sandbox.workdir}/{path}"]
        finally:
            with contextlib.suppress(SandboxError):
                await sandbox.exec(f"rm -rf {FOLDER}")

    def _read(self) -> bytes:
        """Its whole lines, unless it is over the limit or has no answer yet. The rest is cut."""
        if not self._file.exists():
            return b""
        with self._file.open("r+b") as file:
            record = file.read(MAX_BYTES + 1)
            is_usable = len(record) <= MAX_BYTES
            record = record[: record.rfind(b"\n") + 1]
            record = record if is_usable and b'"type": "assistant"' in record else b""
            file.truncate(len(record))
        return record


REFUSALS = 3
"""Enough to renew a login. Claude Code itself would try a wrong key for minutes."""


class Observer:
    """Turns what Claude Code writes into the activities of a model agent, and keeps its result."""

    def __init__(self, host: Host, meter: Meter, recall: Recall, transcript: Path) -> None:
        self._recall = recall
        self.texts: list[str] = []
        self.result: Message | None = None
        self._host, self._meter, self._transcript = host, meter, transcript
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
                await self._host.emit(Retry(message["attempt"] + 1, reason))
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
            await self._host.emit(ToolDecision(call, name, "allowed"))
        else:
            self._denials += 1
            await self._host.emit(ToolDecision(call, name, "refused", objection))

    def is_running(self, call: str | None) -> bool:
        return call in self._running

    async def close(self, reason: str) -> None:
        """Emit the metrics, with the `reason` why it ended."""
        await self._meter.flush()
        for call in list(self._running):
            await self._ended(call, "cancelled")
        usage = self._host.usage
        await self._host.emit(
            Metrics(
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
        )

    async def _block(self, message: Message, block: Message) -> None:
        match message["type"], block["type"]:
            case "assistant", "text" if not message.get("error"):
                self.texts.append(block["text"])
                await self._host.emit(Text(block["text"]))
            case "assistant", "tool_use":
                self._calls += 1
                name, args = our_name(block["name"]), block["input"]
                await self._host.emit(ToolCall(block["id"], name, args))
            case "user", "tool_result" if self.is_running(call := block["tool_use_id"]):
                if block.get("is_error"):
                    await self._ended(call, "failed", *_failed_command(block.get("content")))
                else:
                    await self._ended(call, "ok")

    async def _ended(
        self,
        call: str,
        outcome: Literal["ok", "failed", "cancelled"],
        exit_code: int | None = None,
        output: str | None = None,
    ) -> None:
        name, began = self._running.pop(call)
        await self._host.emit(
            ToolResult(call, name, outcome, None, _ms_since(began), exit_code, output)
        )

    def _store(self, message: Message) -> None:
        """Nothing is resumed from the file, so a full disk is no reason to stop."""
        with contextlib.suppress(OSError), self._transcript.open("a") as file:
            print(json.dumps(message), file=file)


def _failed_command(content: object) -> tuple[int | None, str | None]:
    """The exit status and the output, if this is how Claude Code's Bash reports a failure."""
    found = re.match(r"Exit code (\d{1,3})\b\n?", content) if isinstance(content, str) else None
    return (int(found[1]), found.string[found.end() :]) if found else (None, None)


def _ms_since(moment: float) -> int:
    return round(1000 * (time.monotonic() - moment))


PATIENCE = 7 * 24 * 3600
"""Seconds that Claude Code waits for a person or a Task. The agent's `timeout` is the limit."""


class Guard:
    """The supervisor's say: before each tool call, and before each further request."""

    def __init__(self, config: RunnerConfig, host: Host, observer: Observer) -> None:
        self._config, self._host, self._observer = config, host, observer
        self.exhausted: BudgetExhausted | None = None

    def hooks(self) -> dict[Any, list[HookMatcher]]:
        return {
            "PreToolUse": [HookMatcher(None, [self._before_call], PATIENCE, on_failure="block")],
            "PostToolBatch": [HookMatcher(None, [self._before_request])],
        }

    async def confirm(
        self, name: str, args: dict[str, Any], context: ToolPermissionContext
    ) -> PermissionResultAllow | PermissionResultDeny:
        """Claude Code asks once more for some calls, such as a write to its own settings."""
        if self._observer.is_running(context.tool_use_id):
            return PermissionResultAllow()
        return PermissionResultDeny(message="The supervisor has not allowed this call.")

    async def _before_call(self, event: Any, *_: object) -> Any:
        call, name, args = event["tool_use_id"], our_name(event["tool_name"]), event["tool_input"]
        objection = await self._objection(call, event["tool_name"], args)
        await self._observer.decided(call, name, objection)
        decision = {"hookEventName": "PreToolUse", "permissionDecision": "allow"}
        if objection:
            reason = f"The policy refused this call of {name}: {objection}."
            decision |= {"permissionDecision": "deny", "permissionDecisionReason": reason}
        elif name == "TodoWrite":
            await self._host.emit(Todos(args.get("todos")))
        return {"hookSpecificOutput": decision}

    async def _objection(self, call: str, cli_name: str, args: dict[str, Any]) -> str | None:
        config, name = self._config, our_name(cli_name)
        if name not in config.tools or CLI_NAMES[name] != cli_name:
            return "it is not among its tools"
        if not (config.spec.policy or Policy()).asks(name, ()):
            return None
        reason = await self._host.person.objection(Approval(config.name, name, args))
        await self._host.emit(ToolApproval(call, name, "refused" if reason else "approved", reason))
        return reason

    async def _before_request(self, *_: object) -> Any:
        try:
            self._host.budget.check()
        except BudgetExhausted as error:
            self.exhausted = error
            return {"continue_": False, "stopReason": str(error)}
        return {}

"""Following a running Claude Code: what it writes, what it may do, and what resuming needs."""

import contextlib
import json
import re
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from claude_agent_sdk import (
    HookMatcher,
    PermissionResultAllow,
    PermissionResultDeny,
    ToolPermissionContext,
)

from ...errors import BudgetExhausted, SupervisorError
from ...events import Retry, Todos
from ...sandboxes import Sandbox, SandboxError
from ..coding import MAX_SESSION, NOT_AMONG_TOOLS, Recorder, refusal
from ..metering import KEY_REFUSALS
from ..runner import Host
from .meter import Meter
from .names import CLI_NAMES, RELAY_SERVER, our_name
from .transport import Message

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
            if file.tell() <= MAX_SESSION:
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
            record = file.read(MAX_SESSION + 1)
            is_usable = len(record) <= MAX_SESSION
            record = record[: record.rfind(b"\n") + 1]
            record = record if is_usable and b'"type": "assistant"' in record else b""
            file.truncate(len(record))
        return record


class Observer:
    """Tells the recorder what Claude Code writes, and keeps its result."""

    def __init__(self, host: Host, meter: Meter, recall: Recall, recorder: Recorder) -> None:
        self.result: Message | None = None
        self._host, self._meter, self._recall, self._recorder = host, meter, recall, recorder

    async def take_in(self, message: Message) -> None:
        match message["type"], message.get("subtype"):
            case "stream_event", _:
                await self._meter.take_in(message["event"])
            case "transcript_mirror", _:
                self._recall.keep(message["entries"])
            case "system", "init":
                self._recorder.session_id = message["session_id"]
                states = {server["name"]: server["status"] for server in message["mcp_servers"]}
                if states.get(RELAY_SERVER) == "failed":  # It would work on, unable to answer.
                    raise SupervisorError("`sandbank-agent mcp` did not start in the sandbox")
            case "system", "api_retry":
                status = message.get("error_status")
                if status == 401 and message["attempt"] >= KEY_REFUSALS:
                    raise SupervisorError("the model's service refuses the key or the login (401)")
                reason = f"HTTP {status}" if status else "no answer"
                await self._host.emit(Retry(message["attempt"] + 1, reason))
            case "assistant" | "user", _:
                self._recorder.store(message)
                content = message["message"]["content"]
                for block in content if isinstance(content, list) else ():
                    await self._block(message, block)
            case "result", _:
                self.result = message
                await self._meter.settle(message)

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


PATIENCE = 7 * 24 * 3600
"""Seconds that Claude Code waits for a person or a Task. The agent's `timeout` is the limit."""


class Guard:
    """The supervisor's say: before each tool call, and before each further request."""

    def __init__(self, host: Host, recorder: Recorder) -> None:
        self._host, self._recorder = host, recorder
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
        if self._recorder.is_running(context.tool_use_id):
            return PermissionResultAllow()
        return PermissionResultDeny(message="The supervisor has not allowed this call.")

    async def _before_call(self, event: Any, *_: object) -> Any:
        call, name, args = event["tool_use_id"], our_name(event["tool_name"]), event["tool_input"]
        is_ours = CLI_NAMES.get(name) == event["tool_name"]
        objection = await self._recorder.objection(call, name, args) if is_ours else NOT_AMONG_TOOLS
        await self._recorder.decided(call, name, objection)
        decision = {"hookEventName": "PreToolUse", "permissionDecision": "allow"}
        if objection:
            reason = refusal(name, objection)
            decision |= {"permissionDecision": "deny", "permissionDecisionReason": reason}
        elif name == "TodoWrite":
            await self._host.emit(Todos(args.get("todos")))
        return {"hookSpecificOutput": decision}

    async def _before_request(self, *_: object) -> Any:
        try:
            self._host.budget.check()
        except BudgetExhausted as error:
            self.exhausted = error
            return {"continue_": False, "stopReason": str(error)}
        return {}

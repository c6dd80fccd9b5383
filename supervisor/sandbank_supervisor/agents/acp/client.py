"""The supervisor's side of the protocol: it follows an agent's updates and answers its requests."""

import asyncio
import contextlib
import difflib
import json
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from acp import CLIENT_METHODS, schema
from pydantic import ValidationError

from ...events import Todos
from ...policy import Approval
from ...sandboxes import Process
from ...specs.tools import RELAY_TOOLS
from ...waiting import cancel_and_wait, first_of
from ..coding import NOT_AMONG_TOOLS, AgentFailed, Recorder, read_lines
from ..runner import Host, RunnerConfig
from .tools import SERVER

MAX_ANSWER = 16 << 20
"""Characters in one message from the agent."""
MAX_OUTPUT = 100_000
"""Characters from the end of a command's output that are kept."""
TOOLS_OF_KIND = {
    "execute": ("Bash",),
    "read": ("Read",),
    "search": ("Grep", "Glob"),
    "edit": ("Edit", "Write"),
    "delete": ("Write", "Edit"),
    "move": ("Write", "Edit"),
}
"""For each kind of call in the protocol, the tools that it may stand for, likeliest first."""

_SERVED = "|".join([*RELAY_TOOLS, "Task"])
_SERVED_TITLE = re.compile(
    rf"(mcp[_.]+)?{SERVER}[_./]+({_SERVED})|({_SERVED}) \({SERVER} MCP Server\)"
)
_COULD_NOT_RUN = re.compile(r"\s*((bwrap|sandbox-exec): |(Error: )?spawn \S+ E[A-Z]+\b)")
"""What an agent reports when its own sandbox, or its shell, does not start."""

Update = schema.ToolCallStart | schema.ToolCallProgress | schema.ToolCallUpdate


@dataclass
class Call:
    """A call of one of the agent's own tools, put together from its updates."""

    id: str
    title: str = ""
    kind: str | None = None
    content: list[Any] | None = None
    locations: list[schema.ToolCallLocation] | None = None
    raw_input: Any = None
    raw_output: Any = None
    terminal_output: str = ""
    terminal_exit_code: int | None = None
    name: str | None = None
    """Set once the call has been announced in the events."""
    was_asked_about: bool = False
    began: float = field(default_factory=time.monotonic)

    def update(self, update: Update) -> None:
        for name in ("title", "kind", "content", "locations", "raw_input", "raw_output"):
            if value := getattr(update, name):
                setattr(self, name, value)
        # Codex reports on a command only through this extension of the protocol.
        match update.field_meta:
            case {"terminal_output_delta": {"data": str(data)}}:
                self.terminal_output = (self.terminal_output + data)[-MAX_OUTPUT:]
        match update.field_meta:
            case {"terminal_exit": {"exit_code": int(code)}}:
                self.terminal_exit_code = code

    @property
    def is_served(self) -> bool:
        """Whether this is a call to our MCP server, which checks and reports its calls itself."""
        if self.kind == "execute":  # Any command could have such a title.
            return isinstance(self.raw_input, dict) and self.raw_input.get("server") == SERVER
        return self.kind not in TOOLS_OF_KIND and bool(_SERVED_TITLE.fullmatch(self.title))

    @property
    def is_reported(self) -> bool:
        """Whether the client emits this call. It skips one that was cancelled before a decision."""
        return not (self.is_served or (self.was_asked_about and self.name is None))

    @property
    def diffs(self) -> list[schema.FileEditToolCallContent]:
        return [each for each in self.content or () if each.type == "diff"]

    @property
    def tools(self) -> tuple[str, ...]:
        if any(not diff.old_text for diff in self.diffs):
            return "Write", "Edit"
        return TOOLS_OF_KIND.get(self.kind or "", ())

    @property
    def args(self) -> dict[str, Any]:
        """Some agents give no arguments, and show a command only in the call's title."""
        if isinstance(self.raw_input, dict) and self.raw_input:
            return self.raw_input
        if paths := [each.path for each in self.diffs or self.locations or ()]:
            return {"file_path": ", ".join(paths)}
        return {"command" if self.kind == "execute" else "title": self.title}

    @property
    def output(self) -> str:
        blocks = [each.content for each in self.content or () if each.type == "content"]
        texts = [block.text for block in blocks if block.type == "text"]
        match self.raw_output:
            case {"formatted_output": str(text)} | {"output": str(text)} | str(text) if not texts:
                return text
        return "\n".join(texts) or self.terminal_output

    @property
    def exit_code(self) -> int | None:
        match self.raw_output:
            case {"exit_code": int(code)} | {"metadata": {"exit": int(code)}}:
                return code
        return self.terminal_exit_code

    def unified_diff(self) -> str | None:
        lines = (
            line
            for each in self.diffs
            for line in difflib.unified_diff(
                (each.old_text or "").splitlines(),
                each.new_text.splitlines(),
                each.path,
                each.path,
                lineterm="",
            )
        )
        return "\n".join(lines) or None


class Client:
    """Implements the SDK's `Client`, without the optional methods for files and terminals."""

    def __init__(
        self,
        config: RunnerConfig,
        host: Host,
        recorder: Recorder,
        *,
        withholds_tools: bool,
        on_model_output: Callable[[], None],
        on_call_ended: Callable[[], None],
    ) -> None:
        """`withholds_tools` says that the program's settings already remove forbidden tools."""
        self.answer = ""
        """What the agent has said in this turn since its last tool call."""
        self.reported_usage: schema.UsageUpdate | None = None
        """The agent's own latest count, for its whole session."""
        self.why_commands_fail: str | None = None
        """Set while the agent has tried to run commands, and none of them could start."""
        self._config, self._host, self._recorder = config, host, recorder
        self._withholds_tools = withholds_tools
        self._on_model_output, self._on_call_ended = on_model_output, on_call_ended
        self._calls: dict[str, Call] = {}
        self._chunks: list[str] = []
        self._length = 0
        self._role = "model"
        self._has_run_a_command = False
        self._turn: asyncio.Future[None] | None = None
        self._holds_requests = False
        self._open_requests = 0

    def begin_turn(self) -> None:
        """Updates outside a turn are ignored: they replay the history of a loaded session."""
        self.answer, self._holds_requests = "", False
        self._turn = asyncio.get_running_loop().create_future()

    def hold_requests(self) -> None:
        """Leave this turn's further requests for permission open until they are cancelled."""
        self._holds_requests = True

    @property
    def is_asking(self) -> bool:
        return self._open_requests > 0

    @property
    def longest_call(self) -> float:
        """The seconds for which the oldest call in progress has run."""
        return max((time.monotonic() - call.began for call in self._calls.values()), default=0)

    def cancel_requests(self) -> None:
        """Answer this turn's requests for permission as cancelled, as the protocol demands."""
        if self._turn and not self._turn.done():
            self._turn.set_result(None)

    async def end_turn(self) -> None:
        self.cancel_requests()
        self._turn = None
        await self._end_message()
        calls, self._calls = self._calls, {}
        for call in calls.values():
            if call.is_reported:
                await self._announce_unasked(call)
                await self._recorder.ended(call.id, "cancelled")

    async def note_tool_call(self) -> None:
        """Discard the answer so far, because text before a tool call is not the final answer."""
        await self._end_message()
        self.answer = ""

    async def take_in(self, notification: object) -> None:
        """Read a `session/update`. Raises AgentFailed if the agent has broken its policy."""
        try:
            update = schema.SessionNotification.model_validate(notification).update
        except ValidationError:
            return  # A later version of the protocol has more kinds of update.
        match update:
            case schema.SessionUpdateNotice():
                self._config.log.note(f"the agent's {update.severity}: {update.title}")
            case schema.UsageUpdate() if update.cost or update.cumulative_usage:
                self.reported_usage = update
            case _ if not self._turn:
                pass
            case schema.AgentMessageChunk(content=schema.TextContentBlock(text=text)):
                self._on_model_output()
                await self._add_chunk("model", text)
            case schema.AgentThoughtChunk(content=schema.TextContentBlock(text=text)):
                await self._add_chunk("thinking", text)
            case schema.AgentPlanUpdate():
                todos = [{"content": e.content, "status": e.status} for e in update.entries]
                await self._host.emit(Todos(todos))
            case schema.ToolCallStart():
                self._on_model_output()
                await self.note_tool_call()
                await self._follow_call(update)
            case schema.ToolCallProgress() if update.tool_call_id in self._calls:
                await self._follow_call(update)

    async def request_permission(
        self,
        session_id: str,
        tool_call: schema.ToolCallUpdate,
        options: list[schema.PermissionOption],
        **_: object,
    ) -> schema.RequestPermissionResponse:
        """Answer with one of `options`. It is chosen by its kind, since ids differ by agent."""
        if self._turn and tool_call.tool_call_id not in self._calls:  # It was not announced.
            self._on_model_output()
            await self.note_tool_call()
        call, chosen = self._call(tool_call), None
        call.was_asked_about = True
        if turn := self._turn:
            deciding = asyncio.create_task(self._is_allowed(call))
            self._open_requests += 1
            try:
                await first_of(deciding, turn)
                if self._holds_requests:
                    await first_of(turn)
            finally:
                self._open_requests -= 1
                await cancel_and_wait(deciding)
            if not turn.done():
                kinds = ["allow_once"] if deciding.result() else ["reject_once", "reject_always"]
                if deciding.result() and not self._needs_approval(call):
                    kinds.append("allow_always")
                ids = (each.option_id for kind in kinds for each in options if each.kind == kind)
                chosen = next(ids, None)
        return schema.RequestPermissionResponse(
            outcome=schema.DeniedOutcome(outcome="cancelled")
            if chosen is None
            else schema.AllowedOutcome(outcome="selected", option_id=chosen)
        )

    async def _is_allowed(self, call: Call) -> bool:
        if call.is_served or self._holds_requests:
            return call.is_served
        is_first = call.name is None
        name, objection = await self._announce(call), None
        if not self._has_tool_for(call):
            objection = NOT_AMONG_TOOLS
        elif self._needs_approval(call):
            approval = Approval(self._config.name, name, call.args, diff=call.unified_diff())
            objection = await self._recorder.ask_person(call.id, approval)
        if objection or is_first:
            await self._recorder.decided(call.id, name, objection)
        return objection is None

    def _has_tool_for(self, call: Call) -> bool:
        """A call of an unknown kind could do anything, so the rules for Bash apply to it."""
        tools = call.tools if self._withholds_tools else call.tools[:1]
        return any(name in self._config.tools for name in tools or ["Bash"])

    def _needs_approval(self, call: Call) -> bool:
        return any(map(self._recorder.needs_approval, call.tools or ["Bash"]))

    def _is_restricted(self, call: Call) -> bool:
        return bool(call.tools) and (self._needs_approval(call) or not self._has_tool_for(call))

    def _call(self, update: Update) -> Call:
        call = self._calls.setdefault(update.tool_call_id, Call(update.tool_call_id))
        call.update(update)
        return call

    async def _follow_call(self, update: Update) -> None:
        call, has_ended = self._call(update), update.status in ("completed", "failed")
        if has_ended:
            del self._calls[call.id]
            self._on_call_ended()
        if not call.is_reported:
            return
        # Some agents report a call as running before they ask about it.
        if has_ended or (update.status == "in_progress" and not self._is_restricted(call)):
            await self._announce_unasked(call)
        if has_ended:
            await self._end_call(call, is_completed=update.status == "completed")

    async def _announce(self, call: Call) -> str:
        if call.name is None:
            held = [name for name in call.tools if name in self._config.tools]
            call.name = next(iter([*held, *call.tools]), call.title or "tool")
            self._recorder.store({"role": "call", "name": call.name, "content": call.args})
            await self._recorder.called(call.id, call.name, call.args)
        return call.name

    async def _announce_unasked(self, call: Call) -> None:
        if call.name is None:
            await self._recorder.decided(call.id, await self._announce(call), None)

    async def _end_call(self, call: Call, *, is_completed: bool) -> None:
        self._recorder.store({"role": "output", "name": call.name, "content": call.output})
        has_run = is_completed or call.exit_code is not None
        was_refused = not self._recorder.is_running(call.id)
        if is_completed and call.kind == "execute" and call.exit_code is None:
            # Gemini CLI calls a command completed even if it failed, and gives no exit status.
            await self._recorder.ended(call.id, "unknown")
        elif is_completed and not call.exit_code:
            await self._recorder.ended(call.id, "ok")
        else:
            output = call.output if call.kind == "execute" else None
            await self._recorder.ended(call.id, "failed", call.exit_code, output)
        if has_run and self._is_restricted(call) and not call.was_asked_about:
            raise AgentFailed(
                f"used {call.name} without asking, so its `tools` and `policy` cannot be enforced. "
                "Configure the agent to ask for permission, or allow the tool"
            )
        if call.kind == "execute" and not was_refused:
            could_not_start = _COULD_NOT_RUN.match(call.output) and call.exit_code != 0
            self._has_run_a_command |= has_run and not could_not_start
            problem = call.output.strip() if could_not_start else self.why_commands_fail
            self.why_commands_fail = None if self._has_run_a_command else problem

    async def _add_chunk(self, role: str, text: str) -> None:
        if role != self._role:
            await self._end_message()
        self._role, self._length = role, self._length + len(text)
        if self._length + len(self.answer) > MAX_ANSWER:
            raise AgentFailed(f"wrote a message of over {MAX_ANSWER:,} characters")
        self._chunks.append(text)

    async def _end_message(self) -> None:
        text, self._chunks, self._length = "".join(self._chunks), [], 0
        if text.strip():
            self._recorder.store({"role": self._role, "content": text})
            if self._role == "model":
                self.answer += text
                await self._recorder.said(text)


class ProcessTransport:
    """Connects the SDK to an agent's process in a sandbox.

    Updates bypass the SDK, and the client handles each before the next line is read. The SDK would
    start a task for each update, with no limit on their number, and would only log their errors.
    """

    def __init__(self, process: Process, client: Client, log: Callable[[bytes], None]) -> None:
        self.error: Exception | None = None
        """What ended the reading. The SDK reports only that the connection is closed."""
        self._process, self._client, self._log = process, client, log
        self._lines = read_lines(process.stdout)
        self._writing = asyncio.Lock()

    async def send(self, message: dict[str, Any]) -> None:
        async with self._writing:
            await self._process.write(json.dumps(message).encode() + b"\n")

    async def receive(self) -> dict[str, Any] | None:
        try:
            async for line in self._lines:
                message = None
                with contextlib.suppress(ValueError, RecursionError):
                    message = json.loads(line)
                if not (isinstance(message, dict) and "jsonrpc" in message):
                    self._log(line + b"\n")
                elif message.get("method") == CLIENT_METHODS["session_update"]:
                    await self._client.take_in(message.get("params"))
                else:
                    return message
        except Exception as error:
            self.error = error
        return None

    async def close(self) -> None:
        self._process.close_stdin()

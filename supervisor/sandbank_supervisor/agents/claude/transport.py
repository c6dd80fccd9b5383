"""Connects the SDK to a Claude Code process in a sandbox."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from claude_agent_sdk import Transport

from ...sandboxes import Process
from ..coding import read_lines

Message = dict[str, Any]


class ProcessTransport(Transport):
    """`observe` sees each message before the SDK does, and so before any hook that follows it."""

    def __init__(
        self, process: Process, observe: Callable[[Message], Awaitable[None]], instructions: str
    ) -> None:
        """`instructions` are added to Claude Code's own system prompt."""
        self._instructions = instructions
        self._process = process
        self._observe = observe
        self.error: Exception | None = None
        """The error that ended the reading. The SDK would keep only its text."""

    async def connect(self) -> None:
        """The process is already running."""

    def is_ready(self) -> bool:
        return True

    async def write(self, data: str) -> None:
        match message := json.loads(data):
            case {"type": "control_request", "request": {"subtype": "initialize"}}:
                # The protocol has this field, but the Python SDK uses the command line instead.
                message["request"]["appendSystemPrompt"] = self._instructions
        await self._process.write(json.dumps(message).encode() + b"\n")

    async def read_messages(self) -> AsyncIterator[Message]:
        try:
            async for line in read_lines(self._process.stdout):
                if line.startswith(b"{"):
                    await self._observe(message := json.loads(line))
                    yield message
        except Exception as error:
            self.error = error

    async def end_input(self) -> None:
        self._process.close_stdin()

    async def close(self) -> None:
        self._process.close_stdin()

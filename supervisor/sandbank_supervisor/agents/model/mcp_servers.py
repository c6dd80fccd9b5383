"""Connections to the user's MCP servers: a program in the sandbox, or a server over HTTP."""

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncIterator, Mapping
from hashlib import sha256
from typing import Any, Unpack

import anyio
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from fastmcp.client.transports.base import ClientSessionKwargs, ClientTransport, TransportOptions
from mcp import ClientSession
from mcp.shared.message import SessionMessage
from mcp_types import jsonrpc_message_adapter
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.toolsets import AbstractToolset

from sandbank_agent.quoting import cut

from ...errors import SupervisorError
from ...log import Log
from ...sandboxes import Process, Sandbox, SandboxError
from ...specs.own_tools import McpServer
from ...waiting import cancel_and_wait
from ..coding import MAX_LINE, read_lines

MAX_STDERR = 2000
"""How many bytes from the end of a server's standard error are shown when it fails."""
MAX_NAME = 64
EXIT_GRACE = 1.0
"""Seconds for a server to end by itself once its input has ended."""


@contextlib.asynccontextmanager
async def connected(
    name: str, server: McpServer, sandbox: Sandbox, env: Mapping[str, str], log: Log
) -> AsyncIterator[AbstractToolset[Any]]:
    """The server's tools, named `mcp__SERVER__TOOL`. Raises SupervisorError if it fails."""
    _hide_secrets(server, log)
    program = _InSandbox(name, server, sandbox, env, log)
    toolset = MCPToolset[Any](
        server.url or program,
        id=name,
        headers=dict(server.headers) or None,
        init_timeout=server.timeout,
        read_timeout=server.timeout,
        tool_error_behavior="error",
        include_instructions=True,
    )
    deadline = time.monotonic() + server.timeout
    async with contextlib.AsyncExitStack() as stack:
        try:
            await stack.enter_async_context(toolset)
            listed = await toolset.list_tools()
        except Exception as error:  # The client library has many kinds, also in groups.
            cause = program.stderr.decode(errors="replace").strip() or str(error) or repr(error)
            if time.monotonic() >= deadline:
                cause = f"it did not answer within its `timeout` of {server.timeout:g} s. {cause}"
            raise SupervisorError(f"the MCP server {name!r} cannot be used: {cause}") from error
        names = {_tool_name(name, tool.name): tool.name for tool in listed}
        yield toolset.filtered(lambda _, tool: tool.name in names.values()).renamed(names)


def _tool_name(server: str, tool: str) -> str:
    """MCP allows names that providers refuse. A hash keeps the corrected names distinct."""
    name = f"mcp__{server}__{tool}"
    valid = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    if valid == name and len(name) <= MAX_NAME:
        return name
    return f"{valid[: MAX_NAME - 7]}_{sha256(name.encode()).hexdigest()[:6]}"


def _hide_secrets(server: McpServer, log: Log) -> None:
    """Redacts each header and URL parameter that would count as a secret if it were a variable."""
    given = [*server.headers.items(), *re.findall(r"[?&]([^=&]+)=([^&#]+)", server.url or "")]
    variables = {
        re.sub("(?i)authorization|cookie", "TOKEN", name).replace("-", "_"): value.split()[-1]
        for name, value in given
        if value.strip()
    }
    log.redactor.add_environment({**server.env, **variables, "URL": server.url or ""})


class _InSandbox(ClientTransport):
    """MCP's stdio transport, to a process that the sandbox starts."""

    def __init__(
        self, name: str, server: McpServer, sandbox: Sandbox, env: Mapping[str, str], log: Log
    ) -> None:
        self._name, self._sandbox, self._log = name, sandbox, log
        self._argv, self._env = [str(server.command), *server.args], {**env, **server.env}
        self.stderr = b""

    @contextlib.asynccontextmanager
    async def connect_session(
        self,
        *,
        transport_options: TransportOptions | None = None,
        **session_kwargs: Unpack[ClientSessionKwargs],
    ) -> AsyncIterator[ClientSession]:
        process = await self._sandbox.start(self._argv, env=self._env, stdin=True)
        to_client, from_server = anyio.create_memory_object_stream[SessionMessage | Exception]()
        to_server, from_client = anyio.create_memory_object_stream[SessionMessage]()
        pumps = [
            asyncio.create_task(self._read_errors(process)),
            asyncio.create_task(self._read(process, to_client)),
            asyncio.create_task(self._write(process, from_client)),
        ]
        session_class = (transport_options or TransportOptions()).session_class
        try:
            async with session_class(from_server, to_server, **session_kwargs) as session:
                yield session
        finally:
            with anyio.CancelScope(shield=True), contextlib.suppress(SandboxError):
                process.close_stdin()
                await asyncio.wait(pumps[:1], timeout=EXIT_GRACE)
                await cancel_and_wait(*pumps)
                await process.kill()

    async def _read(
        self, process: Process, messages: MemoryObjectSendStream[SessionMessage | Exception]
    ) -> None:
        """When this returns, the calls in progress fail, and so do all later calls."""
        with messages, contextlib.suppress(anyio.BrokenResourceError):
            try:
                async for line in read_lines(process.stdout):
                    try:
                        message = jsonrpc_message_adapter.validate_json(line, by_name=False)
                    except ValueError:  # Many servers print a banner.
                        if line.strip():
                            self._note(line.decode(errors="replace"))
                    else:
                        await messages.send(SessionMessage(message))
            except SupervisorError:
                self._note(f"it was stopped, because it sent a message over {MAX_LINE >> 20} MiB")
                await process.kill()

    async def _write(
        self, process: Process, messages: MemoryObjectReceiveStream[SessionMessage]
    ) -> None:
        with messages:
            async for each in messages:
                text = each.message.model_dump_json(by_alias=True, exclude_unset=True)
                with contextlib.suppress(BrokenPipeError, SandboxError):  # `_read` handles that.
                    await process.write(f"{text}\n".encode())

    async def _read_errors(self, process: Process) -> None:
        while chunk := await process.stderr.read(1 << 16):
            self.stderr = (self.stderr + chunk)[-MAX_STDERR:]
        if not (status := await process.wait()).ok:
            self._note(f"it ended with {status}: {self.stderr.decode(errors='replace')}")

    def _note(self, text: str) -> None:
        self._log.note(
            f"MCP server {self._name!r}: {cut(self._log.redactor.redact(text), MAX_STDERR)}"
        )

"""The relay tools and Task for an ACP agent, served over MCP by the supervisor.

The agent starts a small program that only joins its standard streams to a tunnel out of the
sandbox. So the sandbox needs no MCP library, and the policy holds whether the agent asks or not.
"""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, cast

from acp.schema import EnvVariable, McpServerStdio
from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

from sandbank_agent import AsyncClient, SandbankError
from sandbank_agent.mcp.server import arguments_for, describe, error_text
from sandbank_agent.quoting import quoted
from sandbank_agent.tools import Definition, RelayTool, RelayTools, ToolError, task_definition

from ...errors import SupervisorError, TaskRefused
from ...sandboxes import Sandbox, tunnel
from ...specs.task import TaskRequest
from ...waiting import cancel_and_wait, first_of
from ..coding import NOT_AMONG_TOOLS, Recorder, read_lines
from ..inbox import DEFAULT_TIMEOUT, LONGEST_TIMEOUT, MAX_SHOWN, WAITS, WANTED, Letter
from ..runner import Host, RunnerConfig, refusal
from .mail import Mail

SERVER = "sandbank"
LONGEST_CALL = 45.0
"""Seconds after which a call moves to the background. MCP clients commonly give up after 60."""
UNDISTURBED = 1.0
"""Seconds that a call may still run once a steer or a question has come."""
CONTINUES = (
    "This call continues in the background, and its result will arrive as a message. Do not repeat "
    "it. If you have nothing else to do, end your turn, and you will be prompted with the result."
)

_JOIN_STREAMS = """
import os, socket, sys, threading
server = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
def send():
    server.sendall(os.environ["SANDBANK_TOOLS_PASS"].encode())
    while data := os.read(0, 65536):
        server.sendall(data)
    os._exit(0)
threading.Thread(target=send).start()
while data := server.recv(65536):
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()
os._exit(0)
"""


class _RelayTools(RelayTools):
    def __init__(self, client: AsyncClient, mail: Mail) -> None:
        super().__init__(client, DEFAULT_TIMEOUT, LONGEST_TIMEOUT)
        self._mail = mail

    async def wait(self, timeout: float) -> dict[str, Any]:
        """Return only the number of messages. `ToolServer` appends them to every tool's result."""
        await self._mail.inbox.until(self._mail.has_ordinary_mail, min(timeout, LONGEST_CALL - 5))
        return {"messages": len(self._mail.waiting)}


class ToolServer:
    def __init__(
        self, config: RunnerConfig, host: Host, recorder: Recorder, client: AsyncClient, mail: Mail
    ) -> None:
        self._host, self._recorder, self._mail = host, recorder, mail
        self._relay = _RelayTools(client, mail)
        every = [*self._relay.table(), task_definition(config.subagent_types)]
        self.tools = {tool.name: tool for tool in every if tool.name in config.tools}
        self.is_connected, self.is_listed = asyncio.Event(), asyncio.Event()
        self.before_call: Callable[[], Awaitable[None]] | None = None
        """Awaited before each call is reported, so that what the agent said comes first."""
        # Under the provider `local`, every user of the machine can connect to the tunnel.
        self._password = secrets.token_hex(16)

    @contextlib.asynccontextmanager
    async def serving(self, sandbox: Sandbox, python: str) -> AsyncIterator[list[McpServerStdio]]:
        """The MCP servers to name to the agent. `python` is the path of the sandbox's Python."""
        if not self.tools:
            yield []
            return
        process = await sandbox.start(tunnel.COMMAND, stdin=True)
        if not (port := (await process.stdout.readline()).strip()).isdigit():
            output = (await process.stderr.read(2000)).decode(errors="replace").strip()
            raise SupervisorError(f"the relay tools cannot be served in the sandbox: {output}")
        serving = asyncio.create_task(tunnel.serve(process, self._serve))
        try:
            password = EnvVariable(name="SANDBANK_TOOLS_PASS", value=self._password)
            arguments = ["-I", "-S", "-c", _JOIN_STREAMS, port.decode()]
            yield [McpServerStdio(name=SERVER, command=python, args=arguments, env=[password])]
        finally:
            await cancel_and_wait(serving)

    def stop_waiting(self) -> None:
        """Release those who wait for the agent to connect or list the tools, since it has ended."""
        self.is_connected.set()
        self.is_listed.set()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        server = Server(SERVER, on_list_tools=self._list_tools, on_call_tool=self._call_tool)
        ways_to_end = OSError, asyncio.IncompleteReadError, SupervisorError
        try:
            given = await reader.readexactly(len(self._password))
            if secrets.compare_digest(given, self._password.encode()):
                self.is_connected.set()
                lines = (line.decode(errors="replace") async for line in read_lines(reader))
                async with stdio_server(cast(Any, lines), cast(Any, _TextFile(writer))) as streams:
                    await server.run(streams[0], streams[1], server.create_initialization_options())
        except* ways_to_end:
            pass
        finally:
            writer.close()

    async def _list_tools(self, *_: object) -> types.ListToolsResult:
        self.is_listed.set()
        return types.ListToolsResult(tools=[describe(tool) for tool in self.tools.values()])

    async def _call_tool(
        self, _: object, request: types.CallToolRequestParams
    ) -> types.CallToolResult:
        name, given = request.name, request.arguments or {}
        call, inbox = f"{SERVER}-{secrets.token_hex(4)}", self._mail.inbox
        if self.before_call:
            await self.before_call()
        running = asyncio.create_task(self._run(call, name, given))
        urgent = asyncio.create_task(self._urgent_mail())
        result = None
        try:
            async with self._waiting(name, given):
                await first_of(running, urgent, timeout=LONGEST_CALL)
            result = running.result() if running.done() else None
        finally:  # Also if the agent has cancelled the call, so that a Task's work is not lost.
            urgent.cancel()
            if result is None and name == "Wait":
                running.cancel()
            elif result is None:
                inbox.expect(running, name, call)
        if result is None and name == "Wait":
            result = {"messages": len(self._mail.waiting)}
        elif result is None:
            result = {"background": True, "call": call, "note": CONTINUES}
        texts = [await self._text_of(result), *await self._mail.hand_over(with_steers=False)]
        self._recorder.store({"role": "output", "name": name, "content": "\n".join(texts)})
        return types.CallToolResult(
            content=[types.TextContent(text=text) for text in texts], is_error="error" in result
        )

    async def _text_of(self, result: dict[str, Any]) -> str:
        """A long result is cut as a long message is, and names a file that has all of it."""
        if len(text := quoted(result)) <= MAX_SHOWN:
            return text
        return await self._mail.inbox.text_of(Letter("result", {}, result))

    async def _urgent_mail(self) -> None:
        """Return soon after a steer or a question arrives. A call may be waiting for the asker."""
        with contextlib.suppress(SandbankError):  # The runner sees that error too.
            await self._mail.inbox.until(
                lambda: any(letter.steers or letter.asks for letter in self._mail.waiting)
            )
        await asyncio.sleep(UNDISTURBED)

    async def _run(self, call: str, name: str, given: dict[str, Any]) -> dict[str, Any]:
        recorder = self._recorder
        recorder.store({"role": "call", "name": name, "content": given})
        await recorder.called(call, name, given)
        tool = self.tools.get(name)
        objection = await recorder.objection(call, name, given) if tool else NOT_AMONG_TOOLS
        await recorder.decided(call, name, objection)
        if objection or not tool:
            return {"error": refusal(name, str(objection))}
        try:
            result = await self._result_of(tool, arguments_for(tool, given))
        except (ToolError, TaskRefused, SandbankError, TimeoutError) as error:
            result = {"error": error_text(error)}
        except asyncio.CancelledError:
            await recorder.ended(call, "cancelled")
            raise
        await recorder.ended(call, "failed" if "error" in result else "ok")
        return result

    async def _result_of(self, tool: Definition, arguments: dict[str, Any]) -> dict[str, Any]:
        if isinstance(tool, RelayTool):
            return dict(await self._relay.run(tool, arguments))
        return (await self._host.task(TaskRequest(**arguments))).as_dict()

    @contextlib.asynccontextmanager
    async def _waiting(self, name: str, given: dict[str, Any]) -> AsyncIterator[None]:
        """Tells the session of a call that waits for other agents, and whether it has a limit."""
        waits = self._host.waits
        async with contextlib.AsyncExitStack() as stack:
            if name in WAITS:
                await stack.enter_async_context(waits.waiting(WANTED.get(name)))
            if name not in WAITS or given.get("timeout") is not None:
                stack.enter_context(waits.finite_call())
            yield


class _TextFile:
    """The two methods through which the MCP library writes."""

    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self._writer = writer

    async def write(self, text: str) -> None:
        self._writer.write(text.encode())

    async def flush(self) -> None:
        await self._writer.drain()

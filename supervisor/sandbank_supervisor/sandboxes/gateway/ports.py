"""Accepting connections on a port, and copying bytes between two connections."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable, Coroutine

from .. import control

MAX_CONNECTIONS = 256
"""How many connections one port serves at a time. Further connections are closed at once."""
CHUNK = 1 << 18

Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]
Handler = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Coroutine[None, None, None]]
"""Serves one connection, and closes it."""
Connect = Callable[[], Awaitable[Stream]]
"""Opens a connection to a server, or raises OSError."""


async def serve(listener: socket.socket, handle: Handler, keeper: socket.socket) -> None:
    """Handle connections until the sandbox ends, which closes the connection to its `keeper`."""
    tasks: set[asyncio.Task[None]] = set()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(tasks) >= MAX_CONNECTIONS:
            writer.close()
            return
        task = asyncio.create_task(handle(reader, writer))
        tasks.add(task)
        task.add_done_callback(tasks.discard)

    server = await asyncio.start_server(accept, sock=listener, backlog=MAX_CONNECTIONS)
    with keeper, contextlib.closing(server):
        await control.receive(keeper)
    for task in tasks:
        task.cancel()


def pipe_to(connect: Connect) -> Handler:
    """A handler that joins each connection to a new one from `connect`, for any protocol."""

    async def handle(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError):
            await pipe((reader, writer), await connect())

    return handle


async def pipe(client: Stream, server: Stream) -> None:
    """Copy bytes both ways until the server has no more to send, then close its connection."""
    with contextlib.closing(server[1]):
        sending = asyncio.create_task(_copy(client[0], server[1]))
        try:
            await _copy(server[0], client[1])
        finally:
            sending.cancel()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError):
        while data := await reader.read(CHUNK):
            writer.write(data)
            await writer.drain()
    end_output(writer)


def end_output(writer: asyncio.StreamWriter) -> None:
    """Tell the other side that nothing more will come. TLS can only do that by closing."""
    with contextlib.suppress(OSError):
        if writer.can_write_eof() and not writer.is_closing():
            writer.write_eof()
            return
    writer.close()

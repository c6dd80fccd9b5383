"""Carries connections from any sandbox's loopback to a handler in the supervisor.

They travel over the standard streams of a small program there, as frames: the connection's
number, a length, and that many bytes. A length of 0 ends the connection.
"""

import asyncio
import contextlib
import logging
import socket
import struct

from ..waiting import cancel_and_wait
from .errors import SandboxError
from .gateway.ports import MAX_CONNECTIONS, Handler
from .process import Process

HEAD = struct.Struct(">II")
MAX_FRAME = 1 << 16
MAX_WAITING = 128 << 20
"""Bytes of requests that may wait for the gateway to read them."""
_PROGRAM = f"""
import contextlib, itertools, os, socket, struct, sys, threading
head, source, sink = struct.Struct({HEAD.format!r}), sys.stdin.buffer, sys.stdout.buffer
lock, connections = threading.Lock(), {{}}

def send(number, data):
    with lock:
        sink.write(head.pack(number, len(data)) + data)
        sink.flush()

def carry(number):
    with connections[number] as connection, contextlib.suppress(OSError):
        while data := connection.recv({MAX_FRAME}):
            send(number, data)
    send(number, b"")
    del connections[number]

def accept(server):
    for number in itertools.count():
        connection = server.accept()[0]
        if len(connections) >= {MAX_CONNECTIONS}:
            connection.close()
            continue
        connections[number] = connection
        threading.Thread(target=carry, args=[number]).start()

server = socket.create_server(("127.0.0.1", 0), backlog={MAX_CONNECTIONS})
print(server.getsockname()[1], flush=True)
threading.Thread(target=accept, args=[server]).start()
while start := source.read(head.size):
    number, size = head.unpack(start)
    data = source.read(size)
    with contextlib.suppress(KeyError, OSError):
        connections[number].sendall(data) if size else connections[number].shutdown(socket.SHUT_WR)
os._exit(0)
"""
COMMAND = ("python3", "-I", "-S", "-c", _PROGRAM)
"""The program in the sandbox. Its first line of output is the port at which it listens."""

logger = logging.getLogger("sandbank.supervisor")


async def serve(remote: Process, handle: Handler) -> None:
    """Serve the connections that `remote` carries, until it ends. Nothing from it is trusted."""
    writers: dict[int, asyncio.StreamWriter] = {}
    tasks: set[asyncio.Task[None]] = set()

    async def answer(number: int, reader: asyncio.StreamReader) -> None:
        try:
            with contextlib.suppress(OSError):
                while data := await reader.read(MAX_FRAME):
                    await remote.write(HEAD.pack(number, len(data)) + data)
            await remote.write(HEAD.pack(number, 0))
        except BrokenPipeError:
            pass
        except SandboxError as error:  # Half a frame may have been sent, which spoils the rest.
            logger.warning("A sandbox has lost its connection to the gateway: %s", error)
            remote.close_stdin()

    async def accept(number: int) -> None:
        ours, gateways = socket.socketpair()
        reader, writers[number] = await asyncio.open_connection(sock=ours)
        for job in (answer(number, reader), handle(*await asyncio.open_connection(sock=gateways))):
            tasks.add(task := asyncio.create_task(job))
            task.add_done_callback(tasks.discard)

    try:
        with contextlib.suppress(asyncio.IncompleteReadError):
            while _within_limits(writers):
                number, size = HEAD.unpack(await remote.stdout.readexactly(HEAD.size))
                if size > MAX_FRAME:
                    break
                if size and number not in writers:
                    await accept(number)
                if size:
                    writers[number].write(await remote.stdout.readexactly(size))
                elif writer := writers.pop(number, None):
                    writer.transport.abort()
    finally:
        remote.close_stdin()
        for writer in writers.values():
            writer.transport.abort()
        await cancel_and_wait(*tasks)


def _within_limits(writers: dict[int, asyncio.StreamWriter]) -> bool:
    """Waiting for one connection to drain would hold up the others, so there is a limit instead."""
    waiting = sum(writer.transport.get_write_buffer_size() for writer in writers.values())
    return waiting <= MAX_WAITING and len(writers) <= MAX_CONNECTIONS

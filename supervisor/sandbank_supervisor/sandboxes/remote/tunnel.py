"""Carries connections from a remote sandbox's loopback to the gateway that adds a key.

They travel over the standard streams of a small program there, as frames: the connection's
number, a length, and that many bytes. A length of 0 ends the connection.
"""

import asyncio
import contextlib
import logging
import socket
import struct

from sandbank_agent.transport.route import Route

from ...waiting import cancel_and_wait
from .. import key_gateway
from ..errors import SandboxError
from ..gateway import MAX_CONNECTIONS
from ..key import Key
from ..process import Process

HEAD = struct.Struct(">II")
MAX_FRAME = 1 << 16
MAX_WAITING = 128 << 20
"""Bytes of requests that the gateway has yet to take."""
FAR_END = f"""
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
    del connections[number]
    send(number, b"")

def accept(server):
    for number in itertools.count():
        connections[number] = server.accept()[0]
        threading.Thread(target=carry, args=[number]).start()

server = socket.create_server(("127.0.0.1", 0))
print(server.getsockname()[1], flush=True)
threading.Thread(target=accept, args=[server]).start()
while start := source.read(head.size):
    number, size = head.unpack(start)
    data = source.read(size)
    with contextlib.suppress(KeyError, OSError):
        connections[number].sendall(data) if size else connections[number].shutdown(socket.SHUT_WR)
os._exit(0)
"""

logger = logging.getLogger("sandbank.supervisor")


async def serve(far_end: Process, route: Route, key: Key) -> None:
    """Until the far end has ended. Nothing that it sends is trusted."""
    writers: dict[int, asyncio.StreamWriter] = {}
    answering: set[asyncio.Task[None]] = set()

    async def answer(number: int, reader: asyncio.StreamReader) -> None:
        try:
            with contextlib.suppress(OSError):
                while data := await reader.read(MAX_FRAME):
                    await far_end.write(HEAD.pack(number, len(data)) + data)
            await far_end.write(HEAD.pack(number, 0))
        except BrokenPipeError:
            pass
        except SandboxError as error:  # A frame may be cut, so no later one can be read.
            logger.warning("A sandbox has lost its way to the model: %s", error)
            far_end.close_stdin()

    listener = socket.create_server(("127.0.0.1", 0))
    address, (ours, theirs) = listener.getsockname(), socket.socketpair()
    theirs.setblocking(False)
    key_gateway.start(listener, route, theirs, key)
    try:
        with contextlib.suppress(asyncio.IncompleteReadError):
            while _within_limits(writers):
                number, size = HEAD.unpack(await far_end.stdout.readexactly(HEAD.size))
                if size > MAX_FRAME:
                    break
                if size and number not in writers:
                    reader, writers[number] = await asyncio.open_connection(*address)
                    answering.add(task := asyncio.create_task(answer(number, reader)))
                    task.add_done_callback(answering.discard)
                if size:
                    writers[number].write(await far_end.stdout.readexactly(size))
                elif writer := writers.pop(number, None):
                    writer.transport.abort()
    finally:
        far_end.close_stdin()
        ours.close()
        for writer in writers.values():
            writer.transport.abort()
        await cancel_and_wait(*answering)


def _within_limits(writers: dict[int, asyncio.StreamWriter]) -> bool:
    """Waiting for one connection to drain would hold up the others, so there is a limit instead."""
    waiting = sum(writer.transport.get_write_buffer_size() for writer in writers.values())
    return waiting <= MAX_WAITING and len(writers) <= MAX_CONNECTIONS

"""The gateway that adds a key. It takes one request a connection, and reads each answer."""

import asyncio
import contextlib
import re
import socket
from functools import partial

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

from sandbank_agent.transport.route import Route

from .gateway import CHUNK, accept_while, authority_of, connect, turn_away
from .key import Key, Reading

SILENCE = 900
"""Seconds for which the service may send nothing. A whole answer can take it ten minutes."""
FORBIDDEN = (
    b"HTTP/1.1 403 Forbidden\r\nConnection: close\r\n\r\nThe sandbox's gateway refused this: %s\n"
)
_CLOSE = b"Connection: close"
_PLAIN = b"Accept-Encoding: identity"
_OURS = (b"host:", b"connection:", b"accept-encoding:", b"te:", b"expect:", b"upgrade:")
_FRAMING = (b"content-length:", b"transfer-encoding:")
_LENGTH = re.compile(rb"content-length:[ \t]*(\d{1,18})[ \t]*", re.IGNORECASE)
_BROKEN = (OSError, EOFError, asyncio.LimitOverrunError, HttpParserError, HttpParserUpgrade)

_serving: set[asyncio.Task[None]] = set()


def start(listener: socket.socket, route: Route, keeper: socket.socket, key: Key) -> None:
    """Serve on the caller's loop, where the key's toll lives, until the sandbox ends."""
    forward = partial(_forward, route=route, key=key)
    _serving.add(task := asyncio.create_task(accept_while(keeper, listener, forward)))
    task.add_done_callback(_serving.discard)


async def _forward(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, route: Route, key: Key
) -> None:
    with contextlib.closing(writer), contextlib.suppress(*_BROKEN):
        try:
            head, length = _outgoing(await reader.readuntil(b"\r\n\r\n"), route, key)
            async with key.toll() as reading, connect(route, reader, writer) as (answer, service):
                service.write(head)
                while length:
                    service.write(data := await reader.readexactly(min(length, CHUNK)))
                    length -= len(data)
                    await service.drain()
                await _pass_on(answer, writer, reading)
        except PermissionError as error:
            await turn_away(reader, writer, FORBIDDEN % str(error).encode())


def _outgoing(head: bytes, route: Route, key: Key) -> tuple[bytes, int]:
    """The head for the service, and the length of the body."""
    first, *headers = head.removesuffix(b"\r\n\r\n").split(b"\r\n")
    headers = key.added_to(first, [each for each in headers if not each.lower().startswith(_OURS)])
    framing = b"\n".join(each for each in headers if each.lower().startswith(_FRAMING))
    if not (length := _LENGTH.fullmatch(framing)):
        raise PermissionError("a request needs one Content-Length, and no Transfer-Encoding")
    lines = [first, b"Host: " + authority_of(route), _CLOSE, _PLAIN, *headers, b"", b""]
    return b"\r\n".join(lines), int(length[1])


async def _pass_on(
    answer: asyncio.StreamReader, writer: asyncio.StreamWriter, reading: Reading
) -> None:
    """A caller that hangs up is noticed only as we write, so its request is still charged."""
    body = _Body()
    parser = HttpResponseParser(body)
    data = await asyncio.wait_for(answer.readuntil(b"\r\n"), SILENCE) + _CLOSE + b"\r\n"
    while data:
        parser.feed_data(data)
        await reading(body.take())
        if not writer.is_closing():
            writer.write(data)
        if body.is_whole:
            return
        if body.is_stream:  # Hanging up stops a stream, while a whole answer is paid for by now.
            await writer.drain()
        data = await asyncio.wait_for(answer.read(CHUNK), SILENCE)


class _Body:
    """What the parser finds."""

    def __init__(self) -> None:
        self.is_whole = self.is_stream = False
        self._parts: list[bytes] = []

    def on_header(self, name: bytes, value: bytes) -> None:
        self.is_stream |= name.lower() == b"content-type" and b"event-stream" in value.lower()

    def on_body(self, data: bytes) -> None:
        self._parts.append(data)

    def on_message_complete(self) -> None:
        self.is_whole = bool(self._parts)

    def take(self) -> bytes:
        parts, self._parts = self._parts, []
        return b"".join(parts)

"""Lets a sandbox reach one server, with no network, certificate or proxy settings of its own.

The keeper opens a port on the sandbox's loopback and hands us the listening socket. We pass each
connection's requests to one fixed address, so nothing that a sandbox sends can pick another.
"""

import asyncio
import contextlib
import re
import socket
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from urllib.parse import urlsplit

from sandbank_agent import SandbankError
from sandbank_agent.transport.route import Route

from . import control

MAX_CONNECTIONS = 256
CONNECT_TIMEOUT = 10
CHUNK = 1 << 16
PLAIN_SCHEMES = {"http": "http", "https": "http", "ws": "ws", "wss": "ws"}
BAD_GATEWAY = (
    b"HTTP/1.1 502 Bad Gateway\r\nConnection: close\r\n\r\n"
    b"The sandbox's gateway could not reach the server: %s\n"
)
_HOST = re.compile(rb"(?<=\r\nhost:)[^\r]*", re.IGNORECASE)
_LENGTH = re.compile(rb"\r\ncontent-length:[ \t]*(\d{1,18})", re.IGNORECASE)

Handler = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Coroutine[None, None, None]]


@dataclass(frozen=True)
class Upstream:
    authority: str
    tls: bool

    @classmethod
    def of(cls, url: str) -> "Upstream":
        parts = urlsplit(url)
        if parts.scheme not in PLAIN_SCHEMES or not parts.hostname:
            raise ValueError("expected a URL with a host, starting with http, https, ws or wss")
        tls = PLAIN_SCHEMES[parts.scheme] != parts.scheme
        return cls(parts.netloc.rpartition("@")[2], tls)

    @property
    def is_direct(self) -> bool:
        """Whether a network is all that it takes, with no certificate to trust and no proxy."""
        return not (self.tls or self.route().proxy)

    def route(self) -> Route:
        return Route(f"{'https' if self.tls else 'http'}://{self.authority}")


def url_inside(url: str, port: int) -> str:
    """`url` by way of the gateway at `port`. TLS starts at the gateway, which knows the name."""
    parts = urlsplit(url)
    user, at, _ = parts.netloc.rpartition("@")
    netloc = f"{user}{at}127.0.0.1:{port}"
    return parts._replace(scheme=PLAIN_SCHEMES[parts.scheme], netloc=netloc).geturl()


async def serve(listener: socket.socket, route: Route, keeper: socket.socket) -> None:
    await accept_while(keeper, listener, partial(_forward, route=route))


async def accept_while(keeper: socket.socket, listener: socket.socket, handle: Handler) -> None:
    """Handle connections until the one to the `keeper` closes, as it does with the sandbox."""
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


@contextlib.asynccontextmanager
async def connect(
    route: Route, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> AsyncIterator[tuple[asyncio.StreamReader, asyncio.StreamWriter]]:
    """A connection to the server. Without one, it tells the caller and raises ConnectionError."""
    try:
        async with asyncio.timeout(CONNECT_TIMEOUT):
            far_reader, far_writer = await asyncio.open_connection(
                sock=await asyncio.to_thread(route.dial, CONNECT_TIMEOUT),
                ssl=route.tls,
                server_hostname=route.host if route.tls else None,
            )
    except (OSError, SandbankError) as error:
        await turn_away(reader, writer, BAD_GATEWAY % repr(error).encode())
        raise ConnectionError from error
    with contextlib.closing(far_writer):
        yield far_reader, far_writer


async def turn_away(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, answer: bytes
) -> None:
    writer.write(answer)
    writer.write_eof()
    async with asyncio.timeout(CONNECT_TIMEOUT):
        async for _ in rest(reader):
            pass  # Closing on an unread request would lose the answer.


def authority_of(route: Route) -> bytes:
    return urlsplit(route.url).netloc.encode()


async def _forward(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, route: Route
) -> None:
    with contextlib.closing(writer), contextlib.suppress(OSError):
        async with connect(route, reader, writer) as (far_reader, far_writer):
            requests = asyncio.create_task(copy(_requests(reader, authority_of(route)), far_writer))
            try:
                await copy(rest(far_reader), writer)
            finally:
                requests.cancel()


async def _requests(reader: asyncio.StreamReader, host: bytes) -> AsyncIterator[bytes]:
    """What the sandbox sends, with the server's own name as `Host`, since proxies route by it."""
    with contextlib.suppress(asyncio.IncompleteReadError, asyncio.LimitOverrunError):
        while True:
            head = _HOST.sub(lambda _: b" " + host, await reader.readuntil(b"\r\n\r\n"))
            if b"\r\ntransfer-encoding:" in head.lower():
                # We do not look for the end of such a body, so no request may follow it.
                yield head[:-2] + b"Connection: close\r\n\r\n"
                break
            yield head
            if b"\r\nupgrade: websocket" in head.lower():
                break
            left = int(length[1]) if (length := _LENGTH.search(head)) else 0
            while left and (data := await reader.read(min(left, CHUNK))):
                left -= len(data)
                yield data
        async for data in rest(reader):
            yield data


async def rest(reader: asyncio.StreamReader) -> AsyncIterator[bytes]:
    while data := await reader.read(CHUNK):
        yield data


async def copy(source: AsyncIterator[bytes], writer: asyncio.StreamWriter) -> None:
    """Copy one direction, then pass on its end: that is how a relay sees an abandoned wait."""
    with contextlib.suppress(OSError):
        async for data in source:
            writer.write(data)
            await writer.drain()
        if writer.can_write_eof():
            writer.write_eof()
            return
    writer.close()

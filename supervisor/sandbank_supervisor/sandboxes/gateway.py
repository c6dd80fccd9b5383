"""Lets a sandbox without a network reach one server.

The keeper opens a port on the sandbox's own loopback and hands us the listening socket. We pass
each connection's bytes to one fixed address, so nothing that a sandbox sends can pick another.
"""

import asyncio
import contextlib
import socket
from dataclasses import dataclass
from urllib.parse import urlsplit

from . import control

MAX_CONNECTIONS = 256
CONNECT_TIMEOUT = 30
CHUNK = 1 << 16
PLAIN_SCHEMES = {"http": "http", "https": "http", "ws": "ws", "wss": "ws"}
BAD_GATEWAY = (
    b"HTTP/1.1 502 Bad Gateway\r\nConnection: close\r\n\r\n"
    b"The sandbox's gateway could not reach the server: %s\n"
)


@dataclass(frozen=True)
class Upstream:
    host: str
    port: int
    tls: bool

    @classmethod
    def of(cls, url: str) -> "Upstream":
        parts = urlsplit(url)
        if parts.scheme not in PLAIN_SCHEMES or not parts.hostname:
            raise ValueError("expected a URL with a host, starting with http, https, ws or wss")
        tls = PLAIN_SCHEMES[parts.scheme] != parts.scheme
        return cls(parts.hostname, parts.port or (443 if tls else 80), tls)


def url_inside(url: str, port: int) -> str:
    """`url` by way of the gateway at `port`. TLS starts at the gateway, which knows the name."""
    parts = urlsplit(url)
    user, at, _ = parts.netloc.rpartition("@")
    netloc = f"{user}{at}127.0.0.1:{port}"
    return parts._replace(scheme=PLAIN_SCHEMES[parts.scheme], netloc=netloc).geturl()


async def serve(listener: socket.socket, upstream: Upstream, keeper: socket.socket) -> None:
    """Forward connections until the one to the `keeper` closes, as it does with the sandbox."""
    tasks: set[asyncio.Task[None]] = set()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(tasks) >= MAX_CONNECTIONS:
            writer.close()
            return
        task = asyncio.create_task(_forward(reader, writer, upstream))
        tasks.add(task)
        task.add_done_callback(tasks.discard)

    server = await asyncio.start_server(accept, sock=listener, backlog=MAX_CONNECTIONS)
    with keeper, contextlib.closing(server):
        await control.receive(keeper)
    for task in tasks:
        task.cancel()


async def _forward(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, upstream: Upstream
) -> None:
    with contextlib.closing(writer), contextlib.suppress(OSError):
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT):
                far_reader, far_writer = await asyncio.open_connection(
                    upstream.host, upstream.port, ssl=upstream.tls or None
                )
        except OSError as error:
            await reader.read(CHUNK)  # Closing on an unread request would lose the answer.
            writer.write(BAD_GATEWAY % repr(error).encode())
            return
        with contextlib.closing(far_writer):
            requests = asyncio.create_task(_copy(reader, far_writer))
            try:
                await _copy(far_reader, writer)
            finally:
                requests.cancel()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Copy one direction, then pass on its end: that is how a relay sees an abandoned wait."""
    with contextlib.suppress(OSError):
        while data := await reader.read(CHUNK):
            writer.write(data)
            await writer.drain()
        if writer.can_write_eof():
            writer.write_eof()
            return
    writer.close()

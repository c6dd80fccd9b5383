"""Reading a sandbox's HTTP requests, and forwarding them to a server.

h11 parses every message and writes it out again, so the server always receives exactly the request
that the gateway has checked.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterable
from http import HTTPStatus
from typing import NamedTuple

import h11

from sandbank_agent import SandbankError

from ...waiting import cancel_and_wait
from .ports import CHUNK, Connect, Handler, Stream, end_output, pipe

CONNECT_TIMEOUT = 10
DISCARD_TIMEOUT = 10

Headers = list[tuple[bytes, bytes]]
Respond = Callable[[h11.Response, AsyncIterator[bytes]], Awaitable[None]]


class HttpError(Exception):
    """Raised by a request handler to answer with `status` and the message, and then hang up."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Refused(HttpError):
    """The request is not allowed."""

    def __init__(self, reason: str) -> None:
        super().__init__(HTTPStatus.FORBIDDEN, f"The sandbox's gateway refused this: {reason}")
        self.reason = reason


class Refusal(NamedTuple):
    """A request that the gateway has refused, as the supervisor learns of it."""

    host: str
    port: int
    reason: str


ReportRefusal = Callable[[Refusal], Awaitable[None]]


class Connection:
    """One HTTP/1.1 connection. `role` is the part that the gateway plays on it."""

    def __init__(self, role: type[h11.CLIENT] | type[h11.SERVER], stream: Stream) -> None:
        self.reader, self.writer = stream
        self.state = h11.Connection(role)
        self.timeout: float | None = None
        """Seconds for which the other side may send nothing."""

    async def receive(self) -> object:
        """The next h11 event."""
        while (event := self.state.next_event()) is h11.NEED_DATA:
            async with asyncio.timeout(self.timeout):
                self.state.receive_data(await self.reader.read(CHUNK))
        return event

    async def body(self) -> AsyncIterator[bytes]:
        """The body of the message whose head was just received."""
        if self.state.they_are_waiting_for_100_continue:
            await self.send(h11.InformationalResponse(status_code=100, headers=[]))
        while isinstance(event := await self.receive(), h11.Data):
            yield bytes(event.data)

    async def whole_body(self, limit: int) -> bytes | None:
        """The body in one piece, or None if it has more than `limit` bytes."""
        body = bytearray()
        async for data in self.body():
            body += data
            if len(body) > limit:
                return None
        return bytes(body)

    async def send(self, *events: h11.Event) -> None:
        self.writer.write(b"".join(self.state.send(event) or b"" for event in events))
        await self.writer.drain()

    async def send_body(self, body: AsyncIterator[bytes]) -> None:
        async for data in body:
            if data:  # An empty chunk would end the body.
                await self.send(h11.Data(data))
        await self.send(h11.EndOfMessage())

    def start_next_request(self) -> bool:
        """Get ready for another request, and return whether this connection can carry one."""
        if self.state.states != {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
            return False
        self.state.start_next_cycle()
        return True


class Client(Connection):
    """A connection from the sandbox, with the connection to a server that its requests share."""

    def __init__(self, stream: Stream) -> None:
        super().__init__(h11.SERVER, stream)
        self._server: Connection | None = None
        self._destination: Hashable = None

    async def connect(self, destination: Hashable, connect: Connect) -> Connection:
        """A connection to `destination`. The last request's is used again if it is still open."""
        if server := self._server:
            is_open = not (server.reader.at_eof() or server.writer.is_closing())
            if destination == self._destination and is_open and server.start_next_request():
                return server
            server.writer.close()
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT):
                self._server = Connection(h11.CLIENT, await connect())
        except (OSError, SandbankError) as error:
            cause = str(error) or f"no answer in {CONNECT_TIMEOUT} s"
            message = f"The sandbox's gateway could not reach the server: {cause}"
            raise HttpError(HTTPStatus.BAD_GATEWAY, message) from error
        self._destination = destination
        return self._server

    async def forward(
        self, request: h11.Request, server: Connection, respond: Respond | None = None
    ) -> None:
        """Send `request` and its body to the server, and stream the response back."""
        await server.send(request)
        sending = asyncio.create_task(self._send_body_and_watch(server))
        try:
            response = await receive_response(server)
            if isinstance(response, h11.Response):
                await (respond or self.respond)(response, server.body())
                return
        finally:
            await cancel_and_wait(sending)
        await self.send(response)  # The server has switched to WebSocket.
        await self.pipe(server)

    async def respond(self, response: h11.Response, body: AsyncIterator[bytes]) -> None:
        await self.send(response)
        await self.send_body(body)

    async def pipe(self, server: Connection) -> None:
        """Leave HTTP, and copy bytes both ways from now on."""
        server.writer.write(self.state.trailing_data[0])
        self.writer.write(server.state.trailing_data[0])
        await pipe((self.reader, self.writer), (server.reader, server.writer))

    async def _send_body_and_watch(self, server: Connection) -> None:
        """The server is told when the client hangs up: a relay then ends the client's wait."""
        with contextlib.suppress(OSError, h11.ProtocolError):
            await server.send_body(self.body())
            self.state.receive_data(early := await self.reader.read(CHUNK))
            if early:
                return  # The start of the next request, which h11 keeps until its turn.
        end_output(server.writer)

    async def send_error(self, error: HttpError) -> None:
        # The message is in the status line too, since programs show no body of a failed CONNECT.
        text = " ".join(str(error).split()).encode("ascii", "backslashreplace")
        headers = [
            (b"Content-Type", b"text/plain"),
            (b"Content-Length", b"%d" % (len(text) + 1)),
            (b"Connection", b"close"),
        ]
        await self.send(h11.Response(status_code=error.status, reason=text, headers=headers))
        self.writer.write(text + b"\n")
        end_output(self.writer)
        # Closing a socket that has unread input resets it, and the client would lose the answer.
        async with asyncio.timeout(DISCARD_TIMEOUT):
            while await self.reader.read(CHUNK):
                pass

    def close(self) -> None:
        self.writer.close()
        if self._server:
            self._server.writer.close()


def http_handler(answer: Callable[[Client, h11.Request], Awaitable[None]]) -> Handler:
    """A handler that calls `answer` for each request on a connection."""

    async def handle(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        client = Client((reader, writer))
        with contextlib.closing(client), contextlib.suppress(OSError, h11.ProtocolError):
            try:
                while request := await _next_request(client):
                    await answer(client, request)
                    if not client.start_next_request():
                        break
            except HttpError as error:
                await client.send_error(error)

    return handle


async def _next_request(client: Client) -> h11.Request | None:
    try:
        event = await client.receive()
    except h11.RemoteProtocolError as error:
        message = f"The sandbox's gateway could not read the request: {error}"
        raise HttpError(error.error_status_hint, message) from error
    return event if isinstance(event, h11.Request) else None


async def receive_response(server: Connection) -> h11.Response | h11.InformationalResponse:
    """The head of the final response, or of `101 Switching Protocols`."""
    while isinstance(event := await server.receive(), h11.Response | h11.InformationalResponse):
        if event.status_code == HTTPStatus.SWITCHING_PROTOCOLS or event.status_code >= 200:
            # A new object, because h11 reads HTTP/1.0 too but sends only HTTP/1.1.
            return type(event)(
                status_code=event.status_code, reason=event.reason, headers=event.headers
            )
    raise ConnectionResetError("the server hung up without an answer")


def outgoing_headers(request: h11.Request, host: bytes, drop: Iterable[bytes] = ()) -> Headers:
    """The request's headers for the server `host`, without those whose names are in `drop`."""
    dropped = {b"host", b"expect", *drop}
    if any(name == b"transfer-encoding" for name, _ in request.headers):
        dropped.add(b"content-length")  # With both, servers disagree on where the body ends.
    kept = [pair for pair in request.headers.raw_items() if pair[0].lower() not in dropped]
    return [(b"Host", host), *kept]

"""JSON-RPC over a WebSocket, as an asyncio protocol around the sans-I/O core of `websockets`.

ASGI would need two tasks for each socket, and tells neither how much is unsent nor how to drop a
peer that has stopped reading.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from uvicorn.server import ServerState
from websockets.frames import Frame, Opcode
from websockets.http11 import Request, Response
from websockets.protocol import State
from websockets.server import ServerProtocol

from .. import limits, logs
from ..methods.sessions import authenticate
from ..node.base_push import Feed
from ..node.connection import NOBODY, Connection, Credentials, Exchange
from ..node.node import Node
from ..rpc import errors, frames
from ..rpc.errors import RpcError
from ..rpc.frames import restore_lone_surrogates
from .framing import Splitter, text_frame
from .headers import check_origin, credentials_in

_core_logger = logs.logger_for(__name__)
_core_logger.setLevel(logging.WARNING)  # below that, `websockets` logs headers and frames

_DATA = (Opcode.TEXT, Opcode.BINARY, Opcode.CONT)
_ARRAY = ord("[")
_CLOSING_SECONDS = 5
_SHARED_FRAME_BYTES = 64 * 1024
_LONG_READ_BYTES = 128 * 1024


def socket_factory(node: Node) -> Callable[..., "Socket"]:
    """What uvicorn calls for each upgrade request. All its sockets share the feeds and turns."""
    return partial(Socket, node, {}, Turns())


class Socket(asyncio.Protocol):
    """uvicorn hands over the transport, and replays the upgrade request to `data_received`."""

    _transport: asyncio.Transport
    _timer: asyncio.TimerHandle

    def __init__(
        self,
        node: Node,
        feeds: dict[str, Feed],
        long_reads: "Turns",
        server_state: ServerState,
        **_: object,
    ) -> None:
        self._node, self._feeds, self._long_reads = node, feeds, long_reads
        self._registry: set[Any] = server_state.connections
        self._loop = asyncio.get_running_loop()
        largest = node.settings.max_request_bytes
        self._core = ServerProtocol(max_size=largest, logger=_core_logger)
        self._splitter = Splitter(self._receive, self._parse, largest)
        self._feed: Callable[[bytes], None] = self._parse  # until the upgrade request has been read
        self._connection = Connection(node, Credentials(), self)
        self._fragments = bytearray()
        self._open_bytes = 0  # of the frames whose calls have not all ended
        self._heard = self._pinged = self._loop.time()
        self._outbox: list[bytes] = []
        self._outbox_bytes = 0
        self._sharing = self._awaits_turn = False
        self._on_drained: list[Callable[[], object]] = []

    # Called by the transport

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(limits.PUSH_BYTES // 2)
        self._registry.add(self)
        self._timer = self._loop.call_later(limits.AUTHENTICATION_SECONDS, self._check_on_peer)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._registry.discard(self)
        self._connection.close()

    def data_received(self, data: bytes) -> None:
        self._heard = self._loop.time()
        self._feed(data)
        if len(data) >= _LONG_READ_BYTES:  # or uvloop would read 8 MB of a socket in one turn
            self._awaits_turn = True
            self._long_reads.wait(self._take_turn)
        if self._must_pause():
            self._transport.pause_reading()

    def resume_writing(self) -> None:
        self._notify_drained()

    def shutdown(self) -> None:
        """uvicorn calls this at its end, after the node has tried to close the socket cleanly."""
        self._transport.abort()

    # Called by the connection

    @property
    def unsent(self) -> int:
        return self._outbox_bytes + self._transport.get_write_buffer_size()

    def send(self, *items: bytes) -> None:
        if self._connection.gone:
            return
        if self._outbox_bytes > limits.PUSH_BYTES:
            self._flush()
        if not self._outbox:
            self._loop.call_soon(self._flush)
        self._outbox += items
        self._outbox_bytes += sum(map(len, items))

    def send_now(self, *items: bytes) -> None:
        self._outbox += items
        self._flush()

    def when_drained(self, callback: Callable[[], object]) -> None:
        self._on_drained.append(callback)

    def start_base_push(self, since: int) -> None:
        Feed.follow(self._feeds, self._connection, self, since)

    def close(self, code: int, reason: str) -> None:
        self._flush()
        self._hang_up(code, reason)

    # Reading

    def _parse(self, data: bytes) -> None:
        core = self._core
        core.receive_data(data)
        for event in core.events_received():
            if isinstance(event, Request):
                self._feed = self._splitter.feed
                self._node.spawn(self._upgrade(event))
            elif isinstance(event, Frame) and event.opcode in _DATA:
                self._fragments += event.data
                if event.fin:
                    whole, self._fragments = bytes(self._fragments), bytearray()
                    self._receive(whole)
        if core.writes:  # such as the answers to pings
            self._write()
            self._hang_up_if_behind()

    async def _upgrade(self, request: Request) -> None:
        core = self._core
        response = core.accept(request)
        if request.path.partition("?")[0] not in ("/", "/rpc"):
            response = core.reject(404, "The WebSocket is at /rpc\n")
        elif response.status_code == 101:
            response = await self._check_upgrade(request) or response
        if not self._connection.gone:
            core.send_response(response)
            self._write()
            if self._node.draining:
                self._hang_up(1012, "The relay is stopping")

    async def _check_upgrade(self, request: Request) -> Response | None:
        """Admits the caller that the headers name, if any. Returns a response only to refuse."""
        headers = {
            name.lower().encode(): _bytes(value) for name, value in request.headers.raw_items()
        }
        try:
            check_origin(headers, self._node.settings)
            credentials = credentials_in(headers)
            if any(credentials):
                if credentials.session is None:
                    raise errors.unauthorized()
                self._connection.admit((await authenticate(self._node, credentials)).caller)
        except RpcError as error:
            self._node.metrics.note_rejection(error)
            return self._core.reject(error.status, f"{error}\n")
        return None

    def _receive(self, data: bytes) -> None:
        if self._connection.ending:
            return
        try:
            frame = frames.parse(data)
        except RpcError as error:
            self._node.metrics.note_rejection(error)
            self.send(frames.failure(frames.NULL, error))
        else:
            self._open_bytes += frame.size
            self._connection.receive(frame, self._answer)

    def _take_turn(self) -> None:
        self._awaits_turn = False
        self._read_on()

    def _read_on(self) -> None:
        transport = self._transport
        if not (transport.is_reading() or transport.is_closing() or self._must_pause()):
            transport.resume_reading()

    def _must_pause(self) -> bool:
        return (
            self._awaits_turn
            or self._connection.open_calls > limits.OPEN_CALLS_OF_SOCKET
            or self._open_bytes > limits.OPEN_BYTES_OF_SOCKET
        )

    # Writing

    def _answer(self, exchange: Exchange) -> None:
        self._open_bytes -= exchange.frame.size
        if exchange.responses:
            is_batch = exchange.frame.is_batch
            self.send(frames.array(exchange.responses) if is_batch else exchange.responses[0])
        self._read_on()

    def _flush(self) -> None:
        items, self._outbox, self._outbox_bytes = self._outbox, [], 0
        self._hang_up_if_behind()
        if not items or self._core.state is not State.OPEN or self._connection.gone:
            return
        if self._sharing and len(items) > 1:
            items = _shared_frames(items)
        self._sharing = self._connection.batching  # only after the answer to session.auth was sent
        if not self._transport.is_closing():
            self._transport.write(b"".join(map(text_frame, map(restore_lone_surrogates, items))))
        if self._on_drained:
            self._notify_drained()

    def _write(self) -> None:
        chunks = self._core.data_to_send()
        if self._transport.is_closing():
            return
        self._transport.write(b"".join(chunks))
        if b"" in chunks:  # the core's sign for the end of the stream
            self._linger()
            if self._core.parser_exc is None or not self._transport.can_write_eof():
                self._transport.close()
            else:  # closing on a peer that is still writing would reset it, and lose the reason
                self._transport.write_eof()

    def _notify_drained(self) -> None:
        if self.unsent < limits.PUSH_BYTES:
            callbacks, self._on_drained = self._on_drained, []
            for callback in callbacks:
                callback()

    # Closing

    def _check_on_peer(self) -> None:
        """Pings a silent peer, and drops it if it has not answered by the next check.

        The time to answer counts from the ping, which is late if this process was suspended.
        """
        now, half = self._loop.time(), limits.SILENT_SOCKET_SECONDS / 2
        if self._connection.caller is NOBODY:
            self._hang_up(1008, "The socket did not authenticate in time")
        elif self._pinged > self._heard:
            self._transport.abort()
        else:
            delay = self._heard + half - now
            if delay <= 0:
                self._pinged, delay = now, half
                if self._core.state is State.OPEN:
                    self._core.send_ping(b"")
                    self._write()
            self._timer = self._loop.call_later(delay + 0.01, self._check_on_peer)

    def _hang_up_if_behind(self) -> None:
        if self._transport.get_write_buffer_size() > limits.UNSENT_BYTES:
            self._hang_up(
                1013, "This socket has too much unread data: read faster, and connect again"
            )

    def _hang_up(self, code: int, reason: str) -> None:
        if self._connection.gone:
            return
        if self._core.state is State.OPEN:
            self._core.send_close(code, reason)
            self._write()
        self._linger()

    def _linger(self) -> None:
        """Stops serving, and gives the peer a moment to read the last of the output."""
        self._connection.close()
        self._timer.cancel()
        self._timer = self._loop.call_later(_CLOSING_SECONDS, self._transport.abort)


def _shared_frames(items: list[bytes]) -> list[bytes]:
    """Packs responses and notifications into as few JSON arrays as their size allows."""
    if sum(map(len, items)) <= _SHARED_FRAME_BYTES:
        return [frames.array([item[1:-1] if item[0] == _ARRAY else item for item in items])]
    shared: list[bytes] = []
    members: list[bytes] = []
    size = 0
    for item in items:
        if members and size + len(item) > _SHARED_FRAME_BYTES:
            shared.append(frames.array(members))
            members, size = [], 0
        members.append(item[1:-1] if item[0] == _ARRAY else item)
        size += len(item)
    return [*shared, frames.array(members)]


def _bytes(header: str) -> bytes:
    """websockets decodes headers as Latin-1 since version 17, and with surrogates before."""
    return header.encode("latin-1", "surrogateescape")


class Turns:
    """A queue for heavy work. It runs one callback in each turn of the event loop, oldest first."""

    def __init__(self) -> None:
        self._waiting: deque[Callable[[], None]] = deque()

    def wait(self, callback: Callable[[], None]) -> None:
        if not self._waiting:
            asyncio.get_running_loop().call_soon(self._next)
        self._waiting.append(callback)

    def _next(self) -> None:
        callback = self._waiting.popleft()
        if self._waiting:
            asyncio.get_running_loop().call_soon(self._next)
        callback()

"""One authenticated WebSocket, on the I/O-free protocol of `websockets`."""

from __future__ import annotations

import logging
import ssl
import time
from contextlib import suppress
from typing import Any

from websockets.client import ClientProtocol
from websockets.frames import CloseCode, Frame, Opcode
from websockets.protocol import State
from websockets.uri import parse_uri

from ._config import Config
from ._core import Call, Exchange, replies_in
from .errors import TooLarge, Unavailable, _from_wire

#: A wait cannot be withdrawn from a socket, and the relay allows a caller only 100.
MAX_ABANDONED = 20
#: A peer that answers pings but not calls is given up after this many times `Config.silence`.
PATIENCE = 6

# At debug level `websockets` logs frames, and the first one holds the token.
_NO_LOG = logging.Logger(__name__, logging.CRITICAL)
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_TOO_LARGE = {
    "code": -32600,
    "message": "the request is larger than this relay takes",
    "data": {"reason": TooLarge.reason},
}

Answer = tuple[Exchange, dict[Any, dict[str, Any]]]


class WebSocket:
    """Opening blocks; nothing else does. A socket that has ended raises `OSError`."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._protocol = ClientProtocol(parse_uri(config.ws.url), max_size=None, logger=_NO_LOG)
        self._parts: list[bytes] = []
        self._heard = self._pinged = 0.0
        self.unsent = bytearray()
        self.exchanges: dict[int, Exchange] = {}
        try:
            self.sock = config.ws.connect(config.silence)
            try:
                self._open()
            except BaseException:
                self.sock.close()
                raise
        except OSError as error:
            raise Unavailable(f"WebSocket {config.ws}: {error}") from None

    def _open(self) -> None:
        config = self._config
        self._protocol.send_request(self._protocol.connect())
        self.flush()
        while self._protocol.state is State.CONNECTING:
            self.read()
        who = {"sessionId": config.session_id, "sandboxName": config.name, "token": config.token}
        now = time.monotonic()
        self.send(Exchange([Call("session.auth", {**who, "push": False}, now)], now))
        self.flush()
        while self.exchanges:
            for _, replies in self.read():
                for reply in replies.values():
                    if "result" not in reply:
                        raise _from_wire(reply["error"])
        self.sock.setblocking(False)

    def send(self, exchange: Exchange) -> None:
        if not self.exchanges:
            self._heard = exchange.sent  # silence counts only while an answer is due
        self.exchanges[exchange.first.id] = exchange
        if self._protocol.state is State.OPEN:
            self._protocol.send_text(exchange.body)

    def flush(self) -> None:
        backlog = bool(self.unsent)
        self.unsent += b"".join(self._protocol.data_to_send())
        if self.unsent:
            with suppress(*_WOULD_BLOCK):
                del self.unsent[: self.sock.send(self.unsent)]
                if backlog:  # the peer made room, so it lives
                    self._heard = time.monotonic()
        if self._protocol.state in (State.CLOSING, State.CLOSED):
            raise ConnectionError(f"closed with {self._protocol.close_rcvd}")

    def read(self) -> list[Answer]:
        try:
            data = self.sock.recv(256 * 1024)
        except _WOULD_BLOCK:
            return []
        if not data:
            raise ConnectionError("the connection was closed")
        self._heard = time.monotonic()
        self._protocol.receive_data(data)
        if self._protocol.handshake_exc:
            raise ConnectionError(str(self._protocol.handshake_exc))
        answers = []
        for frame in self._protocol.events_received():
            if not isinstance(frame, Frame):
                continue
            if frame.opcode in (Opcode.TEXT, Opcode.BINARY, Opcode.CONT):
                self._parts.append(bytes(frame.data))
                if frame.fin:
                    answers += self._match(self._replies())
            elif frame.opcode is Opcode.CLOSE and self._closed_for_size():
                answers += self._match({None: {"error": _TOO_LARGE}})
        return answers

    def check(self, now: float) -> None:
        """Pings a quiet peer, and gives up on a silent one."""
        if not self.exchanges:
            return
        silence, quiet = self._config.silence, now - self._heard
        late = max(now - exchange.sent - exchange.wait for exchange in self.exchanges.values())
        if late > PATIENCE * silence or (quiet > silence and self._pinged > self._heard):
            raise TimeoutError(f"no answer for {max(quiet, late):.1f} s")
        if quiet > silence / 3 and self._pinged <= self._heard:
            self._pinged = now
            self._protocol.send_ping(b"")

    def cluttered(self) -> bool:
        """Whether to hang up in order to end abandoned waits. One that reads mail would take it."""
        methods = [e.first.method for e in self.exchanges.values() if e.first.abandoned]
        return "message.recv" in methods or len(methods) >= MAX_ABANDONED

    def close(self) -> None:
        with suppress(OSError), self.sock:
            if self._protocol.state is State.OPEN:
                self._protocol.send_close(CloseCode.NORMAL_CLOSURE)
            self.flush()

    def _closed_for_size(self) -> bool:
        close = self._protocol.close_rcvd
        return close is not None and close.code == CloseCode.MESSAGE_TOO_BIG

    def _replies(self) -> dict[Any, dict[str, Any]]:
        data, self._parts = b"".join(self._parts), []
        try:
            return replies_in(self._config.loads(data.decode()))
        except (ValueError, RecursionError):
            raise ConnectionError("a frame was not JSON") from None

    def _match(self, replies: dict[Any, dict[str, Any]]) -> list[Answer]:
        if None in replies:  # a request that was refused unread: only batches carry payloads
            key = next((key for key, e in self.exchanges.items() if not e.first.waits), None)
        else:
            key = next((key for key in replies if key in self.exchanges), None)
        return [] if key is None else [(self.exchanges.pop(key), replies)]

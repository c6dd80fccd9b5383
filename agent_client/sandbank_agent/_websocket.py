"""One authenticated WebSocket, and the calls that are under way on it."""

from __future__ import annotations

import time
from contextlib import suppress

from ._core import Call, Exchange, replies_in, require_results
from ._frames import CLOSE, NORMAL_CLOSURE, PING, PONG, TEXT, TOO_BIG, Parser, frame
from .errors import TooLarge, Unavailable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ._config import Config

    Answer = tuple[Exchange, dict[Any, dict[str, Any]]]

#: A wait cannot be withdrawn from a socket, and the relay allows a caller only 100.
MAX_ABANDONED = 20
#: The first would take mail. The others would tell the relay that this agent still waits.
NOT_TO_BE_LEFT = {"message.recv", "message.await", "lock.acquire", "sandbox.wait"}
#: A peer that answers pings but not calls is given up after this many times `Config.silence`.
PATIENCE = 6
#: Any more, and each read would map fresh memory.
READ_BYTES = 64 * 1024

_WOULD_BLOCK: tuple[type[OSError], ...] = (BlockingIOError,)
with suppress(ImportError):  # Python can be built without it
    import ssl

    _WOULD_BLOCK += (ssl.SSLWantReadError, ssl.SSLWantWriteError)
_TOO_LARGE = {
    "code": -32600,
    "message": "the request is larger than this relay takes",
    "data": {"reason": TooLarge.reason},
}


class WebSocket:
    """Opening blocks; nothing else does. A socket that has ended raises `OSError`."""

    def __init__(self, config: Config) -> None:
        self._config, self._parser = config, Parser()
        self._heard = self._pinged = 0.0
        self._moved = 0.0  # when a part of a long frame last came or went
        self._closed_with: int | None = None
        self._unsent = bytearray()
        #: Whether the last `flush` left some unsent.
        self.behind = False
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
        self.sock.sendall(self._parser.request(config.ws.path, config.ws.headers))
        while not self._parser.upgraded:
            self.read()
        # A call, not headers: its answer shows that frames get through, as an upgrade does not.
        who = {"sessionId": config.session_id, "sandboxName": config.name, "token": config.token}
        now = time.monotonic()
        self.send(Exchange([Call("session.auth", {**who, "push": False}, now)], now))
        while self.exchanges:
            self.flush()
            for _, replies in self.read():
                require_results(replies)
            self.check(time.monotonic())
        self.sock.setblocking(False)

    def send(self, exchange: Exchange) -> None:
        if not self.exchanges:
            self._heard = exchange.sent  # silence counts only while an answer is due
        self.exchanges[exchange.first.id] = exchange
        self._queue(TEXT, exchange.body)

    def flush(self) -> None:
        if self._unsent:
            with suppress(*_WOULD_BLOCK):
                del self._unsent[: self.sock.send(self._unsent)]
                if self.behind:  # the peer made room, so it lives
                    self._heard = self._moved = time.monotonic()
        self.behind = bool(self._unsent)
        if self._closed_with is not None:
            raise ConnectionError(f"closed with code {self._closed_with}")

    def read(self) -> list[Answer]:
        try:
            data = self.sock.recv(READ_BYTES)
        except _WOULD_BLOCK:
            return []
        if not data:
            raise ConnectionError("the connection was closed")
        self._heard = time.monotonic()
        arrived = self._parser.feed(data)
        if not arrived:
            self._moved = self._heard
        # All before the first match: an error would lose the exchanges that were matched.
        texts = iter([self._replies(payload) for opcode, payload in arrived if opcode == TEXT])
        answers = []
        for opcode, payload in arrived:
            if opcode == TEXT:
                answers += self._match(next(texts))
            elif opcode == PING:
                self._queue(PONG, payload)
            elif opcode == CLOSE:
                self._queue(CLOSE, payload[:2])
                self._closed_with = int.from_bytes(payload[:2], "big")
                if self._closed_with == TOO_BIG:
                    answers += self._match({None: {"error": _TOO_LARGE}})
        return answers

    def check(self, now: float) -> None:
        """Pings a quiet peer, and gives up on a silent one."""
        if not self.exchanges:
            return
        silence, quiet = self._config.silence, now - self._heard
        due = min(exchange.sent + exchange.wait for exchange in self.exchanges.values())
        late = now - max(due, self._moved)
        # Counted from the ping, which leaves late if this process was held up.
        deaf = self._pinged > self._heard and now - self._pinged > silence * 2 / 3
        if deaf or late > PATIENCE * silence:
            raise TimeoutError(f"no answer for {max(quiet, late):.1f} s")
        if quiet > silence / 3 and self._pinged <= self._heard:
            self._pinged = now
            self._queue(PING, b"")

    def cluttered(self) -> bool:
        """Whether to hang up in order to end abandoned waits."""
        methods = [e.first.method for e in self.exchanges.values() if e.first.abandoned]
        return not NOT_TO_BE_LEFT.isdisjoint(methods) or len(methods) >= MAX_ABANDONED

    def close(self) -> None:
        with suppress(OSError), self.sock:
            self._queue(CLOSE, NORMAL_CLOSURE.to_bytes(2, "big"))
            self.flush()

    def _queue(self, opcode: int, data: bytes) -> None:
        if self._closed_with is None:
            self._unsent += frame(opcode, data)

    def _replies(self, data: bytes) -> dict[Any, dict[str, Any]]:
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

"""One authenticated WebSocket, and the calls that are under way on it.

The client's half of RFC 6455 is written out here, because importing `websockets` takes as long as
starting Python, and every sandbox would pay for that.
"""

from __future__ import annotations

import hashlib
import os
import time
from binascii import b2a_base64
from contextlib import suppress

from ..errors import TooLarge, Unavailable
from .core import Call, Exchange, replies_in, result_of
from .route import request_head

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .config import Config

    Answer = tuple[Exchange, dict[Any, dict[str, Any]]]

CONTINUATION, TEXT, BINARY, CLOSE, PING, PONG = 0, 1, 2, 8, 9, 10
NORMAL_CLOSURE, TOO_BIG = 1000, 1009
MAX_HEAD = 64 * 1024

_FINAL = _MASKED = 0x80
_OPCODES = {CONTINUATION, TEXT, BINARY, CLOSE, PING, PONG}
_LENGTH_BYTES = {126: 2, 127: 8}
_ACCEPT = b"sec-websocket-accept"
_GUID = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


def frame(opcode: int, data: bytes) -> bytes:
    size, key = len(data), os.urandom(4)
    code = size if size < 126 else 126 if size < 2**16 else 127
    length = size.to_bytes(_LENGTH_BYTES[code], "big") if size >= 126 else b""
    mask = (key * (size // 4 + 1))[:size]
    masked = int.from_bytes(data, "little") ^ int.from_bytes(mask, "little")
    head = bytes((_FINAL | opcode, _MASKED | code))
    return b"".join((head, length, key, masked.to_bytes(size, "little")))


class Parser:
    """Reads what a server sends. Raises `ConnectionError` for a refusal or a broken rule."""

    def __init__(self) -> None:
        self.upgraded = False
        self._key = b2a_base64(os.urandom(16), newline=False)
        self._unread = bytearray()
        self._fragments: list[bytes] = []

    def request(self, path: str, headers: dict[str, bytes]) -> bytes:
        """The upgrade, whose answer this parser expects first."""
        upgrade = {"Connection": b"Upgrade", "Upgrade": b"websocket"}
        upgrade |= {"Sec-WebSocket-Version": b"13", "Sec-WebSocket-Key": self._key}
        return request_head(f"GET {path}", {**headers, **upgrade})

    def feed(self, data: bytes) -> list[tuple[int, bytes]]:
        """The whole messages and control frames that have arrived. Any message counts as TEXT."""
        self._unread += data
        if not self.upgraded:
            self._read_upgrade()
        arrived = []
        while self.upgraded and (found := self._read_frame()):
            final, opcode, payload = found
            if opcode >= CLOSE:
                arrived.append((opcode, payload))
                continue
            if (opcode == CONTINUATION) != bool(self._fragments):
                raise ConnectionError("a fragment was out of place")
            self._fragments.append(payload)
            if final:
                arrived.append((TEXT, b"".join(self._fragments)))
                self._fragments = []
        return arrived

    def _read_upgrade(self) -> None:
        head, ended, rest = self._unread.partition(b"\r\n\r\n")
        if not ended and len(head) < MAX_HEAD:
            return
        first, _, lines = head.partition(b"\r\n")
        status = first[9:12].decode() if first[9:12].isdigit() else "unknown"
        if status != "101":
            raise ConnectionError(f"the upgrade was refused, with HTTP status {status}")
        proof = hashlib.sha1(self._key + _GUID, usedforsecurity=False).digest()
        fields = [line.partition(b":") for line in lines.split(b"\r\n")]
        accept = [value.strip() for name, _, value in fields if name.lower() == _ACCEPT]
        if accept != [b2a_base64(proof, newline=False)]:
            raise ConnectionError("the upgrade was answered, but not by a WebSocket server")
        self.upgraded, self._unread = True, rest

    def _read_frame(self) -> tuple[bool, int, bytes] | None:
        unread = self._unread
        if len(unread) < 2:
            return None
        final, opcode, code = bool(unread[0] & _FINAL), unread[0] & ~_FINAL, unread[1]
        if opcode not in _OPCODES or code & _MASKED:
            raise ConnectionError("what arrived was not a server's frame")
        start = 2 + _LENGTH_BYTES.get(code, 0)
        end = start + (code if start == 2 else int.from_bytes(unread[2:start], "big"))
        if len(unread) < end:
            return None
        payload = bytes(unread[start:end])
        del unread[:end]
        return final, opcode, payload


#: A wait cannot be withdrawn from a socket, and the relay allows a caller only 100.
MAX_ABANDONED = 20
#: An abandoned `message.recv` would take mail. The others would show this agent as waiting.
MUST_NOT_LINGER = {"message.recv", "message.await", "lock.acquire", "sandbox.wait"}
#: A peer that answers pings but not calls is given up after this many times `Config.silence`.
MAX_SILENCES = 6
#: With a larger size, each read would map fresh memory.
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
    """Only opening blocks. Once the socket has ended, the methods raise `OSError`."""

    def __init__(self, config: Config) -> None:
        self._config, self._parser = config, Parser()
        self._last_heard = self._last_ping = 0.0
        self._last_progress = 0.0  # when a part of a long frame last came or went
        self._closed_with: int | None = None
        self._unsent = bytearray()
        #: Whether the last `flush` left some unsent.
        self.is_behind = False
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
        # Unlike an upgrade with headers, the answer to a call proves that frames get through.
        who = {"sessionId": config.session_id, "sandboxName": config.name, "token": config.token}
        now = time.monotonic()
        self.send(Exchange([Call("session.auth", {**who, "push": False, "batch": True}, now)], now))
        while self.exchanges:
            self.flush()
            for _, replies in self.read():
                result_of(replies)
            self.check(time.monotonic())
        self.sock.setblocking(False)

    def send(self, exchange: Exchange) -> None:
        if not self.exchanges:
            self._last_heard = exchange.sent  # silence counts only while an answer is due
        self.exchanges[exchange.first.id] = exchange
        self._queue(TEXT, exchange.body)

    @property
    def needs_flush(self) -> bool:
        return bool(self._unsent) or self._closed_with is not None

    def flush(self) -> None:
        if self._unsent:
            with suppress(*_WOULD_BLOCK):
                del self._unsent[: self.sock.send(self._unsent)]
                if self.is_behind:  # The peer has made room, so it is alive.
                    self._last_heard = self._last_progress = time.monotonic()
        self.is_behind = bool(self._unsent)
        if self._closed_with is not None:
            raise ConnectionError(f"closed with code {self._closed_with}")

    def read(self, on_push: Callable[[list[Any]], None] | None = None) -> list[Answer]:
        try:
            data = self.sock.recv(READ_BYTES)
        except _WOULD_BLOCK:
            return []
        if not data:
            raise ConnectionError("the connection was closed")
        self._last_heard = time.monotonic()
        arrived = self._parser.feed(data)
        if not arrived:
            self._last_progress = self._last_heard
        # Parse every frame first, since an error would lose the exchanges matched before it.
        texts = iter([self._items(payload) for opcode, payload in arrived if opcode == TEXT])
        answers = []
        for opcode, payload in arrived:
            if opcode == TEXT:
                items = next(texts)
                if on_push and (
                    pushed := [i["params"] for i in items if i.get("method") == "message"]
                ):
                    on_push(pushed)
                answers += self._match(replies_in(items))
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
        silence, quiet = self._config.silence, now - self._last_heard
        due = min(exchange.sent + exchange.wait for exchange in self.exchanges.values())
        late = now - max(due, self._last_progress)
        # Counted from the ping, which leaves late if this process was held up.
        ping_is_unanswered = (
            self._last_ping > self._last_heard and now - self._last_ping > silence * 2 / 3
        )
        if ping_is_unanswered or late > MAX_SILENCES * silence:
            raise TimeoutError(f"no answer for {max(quiet, late):.1f} s")
        if quiet > silence / 3 and self._last_ping <= self._last_heard:
            self._last_ping = now
            self._queue(PING, b"")

    def must_drop_abandoned_waits(self) -> bool:
        """Whether the socket must be closed, which is the only way to end abandoned waits."""
        methods = [e.first.method for e in self.exchanges.values() if e.first.abandoned]
        return not MUST_NOT_LINGER.isdisjoint(methods) or len(methods) >= MAX_ABANDONED

    def close(self) -> None:
        with suppress(OSError), self.sock:
            self._queue(CLOSE, NORMAL_CLOSURE.to_bytes(2, "big"))
            self.flush()

    def _queue(self, opcode: int, data: bytes) -> None:
        if self._closed_with is None:
            self._unsent += frame(opcode, data)

    def _items(self, data: bytes) -> list[dict[str, Any]]:
        """The responses and notifications that share one frame."""
        try:
            parsed = self._config.loads(data.decode())
        except (ValueError, RecursionError):
            raise ConnectionError("a frame was not JSON") from None
        items = parsed if isinstance(parsed, list) else [parsed]
        return [item for item in items if isinstance(item, dict)]

    def _match(self, replies: dict[Any, dict[str, Any]]) -> list[Answer]:
        refusal = replies.pop(None, None)
        answers = [(self.exchanges.pop(id), replies) for id in replies if id in self.exchanges]
        if refusal:  # A request was refused unread. Only a batch carries payloads.
            batches = [id for id, exchange in self.exchanges.items() if not exchange.first.waits]
            answers += [(self.exchanges.pop(id), {None: refusal}) for id in batches[:1]]
        return answers

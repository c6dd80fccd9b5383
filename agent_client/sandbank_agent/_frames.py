"""A client's half of RFC 6455, without extensions and without I/O.

It is here because importing `websockets` takes as long as starting Python, in every sandbox.
"""

from __future__ import annotations

import hashlib
import os
from binascii import b2a_base64

from ._proxy import request_head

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

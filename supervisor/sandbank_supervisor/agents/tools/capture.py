"""A program's output, held within a bound."""

MAX_CAPTURE = 16 << 20
"""Bytes kept of one stream: half from its start, and half from its end."""


class Capture:
    def __init__(self) -> None:
        self._head = bytearray()
        self._tail = bytearray()
        self.dropped = 0

    def add(self, chunk: bytes) -> None:
        half = MAX_CAPTURE // 2
        room = half - len(self._head)
        self._head += chunk[:room]
        self._tail += chunk[room:]
        self.dropped += max(0, len(self._tail) - half)
        del self._tail[:-half]

    def text(self) -> str:
        gap = f"\n[{self.dropped} bytes dropped]\n".encode() if self.dropped else b""
        return (self._head + gap + self._tail).decode(errors="replace")

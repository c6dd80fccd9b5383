"""An agent's output: on disk within a limit, and its end in memory for the summary."""

import asyncio
import contextlib
from io import FileIO
from pathlib import Path

from ..redaction import Redactor

MAX_FILE = 16 << 20
"""Bytes after which the log becomes `NAME.1`, in place of the one before, and starts anew."""
MAX_TAIL = 2000


class Log:
    """A disk that takes no more costs lines of the log, and never the agent its life."""

    def __init__(self, path: Path, redactor: Redactor) -> None:
        self._path = path
        self._redactor = redactor
        self._held: dict[object, bytes] = {}
        """For each stream, the last bytes that came if they may be the beginning of a secret."""
        self._file: FileIO | None = None
        self._tail = b""
        self._at_line_start = True

    def output(self, data: bytes, stream: object = None, *, last: bool = False) -> None:
        """Add a chunk of `stream`, without the secrets in it."""
        data = self._held.get(stream, b"") + data
        data, self._held[stream] = self._redactor.redact_chunk(data, last=last)
        if data:
            self._tail = (self._tail + data)[-MAX_TAIL - 1 :]
            self._write(data)

    def _flush(self) -> None:
        for stream in self._held:
            self.output(b"", stream, last=True)
        self._held.clear()

    async def follow(self, stream: asyncio.StreamReader) -> None:
        while data := await stream.read(1 << 16):
            self.output(data, stream)

    def note(self, text: str) -> None:
        """Add a line of the supervisor's, which is no part of the tail."""
        line = f"[sandbank] {self._redactor.redact(text)}\n".encode()
        self._write(line if self._at_line_start else b"\n" + line)

    def forget_tail(self) -> None:
        self._flush()
        self._tail = b""

    def tail(self) -> str:
        """The end of the output since `forget_tail`."""
        self._flush()
        if len(self._tail) <= MAX_TAIL:
            return self._tail.decode(errors="replace").strip()
        whole_characters = self._tail[1:].lstrip(bytes(range(0x80, 0xC0)))
        return "…" + whole_characters.decode(errors="replace").rstrip()

    def close(self) -> None:
        self._flush()
        self._close_file()

    def _close_file(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()

    def _write(self, data: bytes) -> None:
        self._at_line_start = data.endswith(b"\n")
        with contextlib.suppress(OSError):
            if self._file and self._file.tell() + len(data) > MAX_FILE:
                self._close_file()
                self._path.replace(f"{self._path}.1")
            self._file = self._file or FileIO(self._path, "a")
            self._file.write(data)

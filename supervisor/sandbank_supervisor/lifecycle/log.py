"""An agent's output: on disk within a limit, and its end in memory for the summary."""

import asyncio
import contextlib
from io import FileIO
from pathlib import Path

MAX_FILE = 16 << 20
"""Bytes after which the log becomes `NAME.1`, in place of the one before, and starts anew."""
MAX_TAIL = 2000


class Log:
    """A disk that takes no more costs lines of the log, and never the agent its life."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: FileIO | None = None
        self._tail = b""
        self._at_line_start = True

    def output(self, data: bytes) -> None:
        self._tail = (self._tail + data)[-MAX_TAIL - 1 :]
        self._write(data)

    async def follow(self, stream: asyncio.StreamReader) -> None:
        while data := await stream.read(1 << 16):
            self.output(data)

    def note(self, text: str) -> None:
        """Add a line of the supervisor's, which is no part of the tail."""
        line = f"[sandbank] {text}\n".encode(errors="replace")
        self._write(line if self._at_line_start else b"\n" + line)

    def forget_tail(self) -> None:
        self._tail = b""

    def tail(self) -> str:
        """The end of the output since `forget_tail`."""
        if len(self._tail) <= MAX_TAIL:
            return self._tail.decode(errors="replace").strip()
        whole_characters = self._tail[1:].lstrip(bytes(range(0x80, 0xC0)))
        return "…" + whole_characters.decode(errors="replace").rstrip()

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()

    def _write(self, data: bytes) -> None:
        self._at_line_start = data.endswith(b"\n")
        with contextlib.suppress(OSError):
            if self._file and self._file.tell() + len(data) > MAX_FILE:
                self.close()
                self._path.replace(f"{self._path}.1")
            self._file = self._file or FileIO(self._path, "a")
            self._file.write(data)

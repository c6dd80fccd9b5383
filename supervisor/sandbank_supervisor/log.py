"""An agent's redacted output. It goes to a file of limited size, and its end stays in memory."""

import asyncio
import contextlib
import json
from collections.abc import Mapping
from functools import partial
from io import FileIO
from pathlib import Path
from typing import Any

from sandbank_agent.quoting import cut

from .events import Prompt, Report, ToolResult
from .redaction import Redactor

MAX_FILE = 16 << 20
"""At this many bytes, the log is renamed to `NAME.1`, which replaces any earlier such file."""
MAX_TAIL = 2000
"""Bytes from the end of the output that a summary has."""
MAX_KEPT = 8000
"""Bytes from the end of the output that stay in memory."""
MAX_TEXT = 2000
"""Characters of one text in an activity."""
MAX_PROMPT = 200_000
"""Characters of a prompt. It is logged only once, so it may be much longer than other texts."""
MAX_FIELD = 16_000
"""Characters of JSON in one field of an activity. A longer field becomes a shortened text."""


class Log:
    """If the disk is full, lines are dropped and the agent goes on."""

    def __init__(self, path: Path, redactor: Redactor) -> None:
        self._path = path
        self.redactor = redactor
        self._held: dict[object, tuple[bytes, bytes]] = {}
        """Each stream's last bytes that may be the beginning of a secret, for the tail and file."""
        self._file: FileIO | None = None
        self._tail = b""
        self._at_line_start = True

    def output(self, data: bytes, stream: object = None, *, last: bool = False) -> None:
        """Add a chunk of `stream`. The tail can become a result, so it is redacted as data."""
        redact = partial(self.redactor.redact_chunk, last=last)
        tail_rest, file_rest = self._held.get(stream, (b"", b""))
        for_tail, tail_rest = redact(tail_rest + data)
        for_file, file_rest = redact(file_rest + data, is_data=False)
        self._held[stream] = tail_rest, file_rest
        self._tail = (self._tail + for_tail)[-MAX_KEPT - 1 :]
        if for_file:
            self._write(for_file)

    def activity(self, report: Report) -> dict[str, Any]:
        """Add a line for the activity, and return its data as an event may hold it."""
        data = {name: self._field(report, name, value) for name, value in report.as_data().items()}
        self._write_line(f"{report.type} {json.dumps(data, ensure_ascii=False)}")
        return data

    def _field(self, report: Report, name: str, value: Any) -> Any:
        # Secrets are hidden before anything is cut, so that no part of one is left over.
        if isinstance(report, Prompt):
            return cut(self.redactor.redact(value), MAX_PROMPT)
        if isinstance(report, ToolResult) and name == "output":
            output = self.redactor.redact(value).rstrip()
            return output if len(output) <= MAX_TAIL else f"…{output[-MAX_TAIL:]}"
        text = json.dumps(shown := self._shown(value, depth=8), ensure_ascii=False)
        return shown if len(text) <= MAX_FIELD else cut(text, MAX_TEXT)

    def _shown(self, value: Any, depth: int) -> Any:
        if depth and isinstance(value, Mapping):
            return {self._shown(k, 0): self._shown(v, depth - 1) for k, v in value.items()}
        if depth and isinstance(value, list | tuple):
            return [self._shown(item, depth - 1) for item in value]
        if value is None or (isinstance(value, int | float) and abs(value) < 2**53):
            return value
        return cut(self.redactor.redact(str(value)), MAX_TEXT)

    def _flush(self) -> None:
        for stream in self._held:
            self.output(b"", stream, last=True)
        self._held.clear()

    async def follow(self, stream: asyncio.StreamReader) -> None:
        while data := await stream.read(1 << 16):
            self.output(data, stream)

    def note(self, text: str) -> None:
        """Add a line of the supervisor's."""
        self._write_line(f"[sandbank] {text}")

    def _write_line(self, text: str) -> None:
        """The line stays out of the tail, which is a command's own output and its summary."""
        line = f"{self.redactor.redact(text)}\n".encode()
        self._write(line if self._at_line_start else b"\n" + line)

    def forget_tail(self) -> None:
        self._flush()
        self._tail = b""

    def tail(self, size: int = MAX_TAIL) -> str:
        """The end of the output since `forget_tail`."""
        self._flush()
        if len(self._tail) <= size:
            return self._tail.decode(errors="replace").strip()
        whole_characters = self._tail[-size:].lstrip(bytes(range(0x80, 0xC0)))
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

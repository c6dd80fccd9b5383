"""A process in a sandbox, and how it ended."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from signal import SIGKILL, Signals
from typing import IO, Protocol

TIME_IS_UP = "the sandbox reached its `auto_destroy_minutes`"
MAX_OUTPUT = 16 << 20
"""Bytes that `exec` keeps from the end of each stream."""
CHUNK = 1 << 18

Sink = Callable[[bytes], object]


def over_memory_limit(megabytes: float) -> str:
    return f"it exceeded its memory limit of {megabytes:.0f} MB"


@dataclass(frozen=True)
class ExitStatus:
    """Either the `code` that a process exited with, or the `signal` that ended it."""

    code: int | None = None
    signal: int | None = None
    cause: str | None = field(default=None, compare=False)
    """Why the process failed, if the provider knows: a memory limit, for instance."""

    @property
    def ok(self) -> bool:
        return self.code == 0

    @property
    def shell_code(self) -> int:
        """The status as a shell reports it: the exit code, or 128 plus the signal's number."""
        return 128 + self.signal if self.signal else self.code or 0

    def __str__(self) -> str:
        cause = f" ({self.cause})" if self.cause else ""
        if self.signal is None:
            return f"exit status {self.code}{cause}"
        names = {known.value: known.name for known in Signals}
        return f"signal {names.get(self.signal, self.signal)}{cause}"


@dataclass(frozen=True)
class ExecResult:
    stdout: str
    stderr: str
    exit_code: int


class Process(Protocol):
    """What `Sandbox.start` returns. It belongs to the event loop that started it.

    A process whose output nobody reads blocks, as on any pipe. Both streams end once the process
    itself has ended and all that it wrote is read; what its children write later is dropped.
    """

    stdout: asyncio.StreamReader
    stderr: asyncio.StreamReader

    async def write(self, data: bytes) -> None:
        """Feed standard input, or raise BrokenPipeError. A cancelled write may have sent a part."""

    def close_stdin(self) -> None:
        """Let the process see the end of its input."""

    async def wait(self) -> ExitStatus:
        """Wait for the process itself, not for its children. Cancelling leaves it running."""

    async def kill(self, signal: int = SIGKILL) -> None:
        """Signal the process's group. It is no error if all of the group has ended."""


class Terminal(Process, Protocol):
    """What `Sandbox.terminal` returns. `write` types keys, and all output is in `stdout`.

    Its input has no end. As on any terminal, Ctrl-D and Ctrl-C are the bytes 4 and 3.
    """

    def resize(self, columns: int, rows: int) -> None:
        """Change the terminal's size, and tell the program that runs in it."""


class Tail:
    """Keeps the last `size` bytes of a stream. Its text says how many bytes were dropped."""

    def __init__(self, size: int = MAX_OUTPUT) -> None:
        self._size = size
        self._kept = bytearray()
        self._seen = 0

    def add(self, chunk: bytes) -> None:
        self._seen += len(chunk)
        self._kept += chunk
        del self._kept[: -self._size]

    def text(self) -> str:
        dropped = self._seen - len(self._kept)
        notice = f"[{dropped} earlier bytes dropped]\n" if dropped else ""
        return notice + self._kept.decode(errors="replace")


async def communicate(
    process: Process, source: IO[bytes] | None, out: Sink, err: Sink
) -> ExitStatus:
    """Serve a process's three streams until it ends. An error or cancellation kills it."""

    async def feed() -> None:
        # If the process stops reading, its exit status gives the reason.
        with contextlib.suppress(BrokenPipeError):
            while source and (chunk := source.read(CHUNK)):
                await process.write(chunk)
        process.close_stdin()

    async def drain(stream: asyncio.StreamReader, sink: Sink) -> None:
        while chunk := await stream.read(CHUNK):
            sink(chunk)

    jobs = feed(), drain(process.stdout, out), drain(process.stderr, err)
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        await asyncio.gather(*tasks)
        return await process.wait()
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.shield(process.kill())
        raise

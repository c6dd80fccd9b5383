"""A process that a keeper started, on pipes or a pseudo-terminal that the supervisor holds."""

import asyncio
import contextlib
import dataclasses
import errno
import fcntl
import io
import os
import socket
import struct
import termios
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from signal import SIGKILL, Signals
from typing import Protocol, Self

from . import control, keeper
from .process import TIME_IS_UP, ExitStatus

MAX_PIPE_SIZE = 1 << 20

FindCause = Callable[[], Awaitable[str | None]]
"""Says why a process has failed, if its sandbox knows."""


class Owner(Protocol):
    """The sandbox of a process."""

    control_path: Path

    @property
    def is_asleep(self) -> bool: ...

    def watch_limits(self) -> FindCause:
        """Called just before a process starts. The result is called if that process fails."""


class PipedProcess:
    """Implements `Process`."""

    @classmethod
    async def start(
        cls,
        owner: Owner,
        argv: Sequence[str],
        cwd: str,
        env: Mapping[str, str],
        stdin: bool,
        merge_stderr: bool,
    ) -> Self:
        """Raises ConnectionError if the keeper is gone, and OSError if it could not start it."""
        find_cause = owner.watch_limits()
        with contextlib.ExitStack() as undo, contextlib.ExitStack() as theirs:
            child_in, our_in = _pipe(theirs, undo)
            our_out, child_out = _pipe(undo, theirs)
            our_err, child_err = _pipe(undo, theirs)
            ends = child_in, child_out, child_out if merge_stderr else child_err
            message = "start", list(argv), cwd, dict(env)
            connection = undo.enter_context(
                await control.request(
                    owner.control_path, *message, files=[e.fileno() for e in ends]
                )
            )
            theirs.close()
            if not stdin:
                our_in.close()
            serial, _ = await control.receive_answer(connection)
            undo.pop_all()
        return cls(owner, find_cause, serial, connection, our_in, our_out, our_err)

    def __init__(
        self,
        owner: Owner,
        find_cause: FindCause,
        serial: int,
        connection: socket.socket,
        stdin: io.FileIO,
        stdout: io.FileIO,
        stderr: io.FileIO,
    ) -> None:
        self._owner, self._find_cause = owner, find_cause
        self._cause: asyncio.Future[str | None] | None = None
        self._serial = serial
        self._connection = connection
        self._stdin = stdin
        self._writing = asyncio.Lock()
        self._writable = asyncio.Event()
        self._outputs = _Output(stdout), _Output(stderr)
        self.stdout, self.stderr = (output.reader for output in self._outputs)
        self._loop = asyncio.get_running_loop()
        self._status: asyncio.Future[ExitStatus] = self._loop.create_future()
        self._loop.add_reader(connection.fileno(), self._on_end)
        if not stdin.closed:
            os.set_blocking(stdin.fileno(), False)

    async def write(self, data: bytes) -> None:
        rest = memoryview(data)
        async with self._writing:
            while rest:
                if self._stdin.closed:
                    raise BrokenPipeError("the process has ended, or its input is not open")
                if written := self._stdin.write(rest):
                    rest = rest[written:]
                else:
                    self._writable.clear()
                    self._loop.add_writer(self._stdin.fileno(), self._wake_writer)
                    await self._writable.wait()

    def close_stdin(self) -> None:
        if not self._stdin.closed:
            self._wake_writer()
            self._stdin.close()

    async def wait(self) -> ExitStatus:
        status = await asyncio.shield(self._status)
        if status.ok or status.cause:
            return status
        self._cause = self._cause or asyncio.ensure_future(self._find_cause())
        return dataclasses.replace(status, cause=await asyncio.shield(self._cause))

    async def kill(self, signal: int = SIGKILL) -> None:
        message = "kill", self._serial, Signals(signal).value
        with (
            contextlib.suppress(ConnectionError),
            await control.request(self._owner.control_path, *message) as connection,
        ):
            # A frozen keeper cannot answer. It passes the signal on when it wakes.
            if not self._owner.is_asleep:
                await control.receive(connection)

    def _wake_writer(self) -> None:
        self._loop.remove_writer(self._stdin.fileno())
        self._writable.set()

    def _on_end(self) -> None:
        self._loop.remove_reader(self._connection.fileno())
        code = -SIGKILL.value  # If the keeper ends without an answer, the process was killed.
        with self._connection, contextlib.suppress(ConnectionError):
            if answer := self._connection.recv(keeper.NUMBER_SIZE):
                code = keeper.unpack(answer)
        self.close_stdin()
        for output in self._outputs:
            output.finish(self._owner.control_path)
        self._status.set_result(_status(code))


class TerminalProcess(PipedProcess):
    """Implements `Terminal`."""

    @classmethod
    async def open(
        cls,
        owner: Owner,
        argv: Sequence[str],
        cwd: str,
        env: Mapping[str, str],
        columns: int,
        rows: int,
    ) -> Self:
        """Raises the same errors as `start`."""
        find_cause = owner.watch_limits()
        message = "terminal", list(argv), cwd, dict(env), _window_size(columns, rows)
        with contextlib.ExitStack() as undo, contextlib.ExitStack() as unused:
            connection = undo.enter_context(await control.request(owner.control_path, *message))
            serial, (terminal,) = await control.receive_answer(connection)
            keys = undo.enter_context(io.FileIO(terminal, "w"))
            screen = undo.enter_context(io.FileIO(os.dup(terminal), "r"))
            no_errors, _ = _pipe(undo, unused)
            undo.pop_all()
        return cls(owner, find_cause, serial, connection, keys, screen, no_errors)

    def resize(self, columns: int, rows: int) -> None:
        if not self._stdin.closed:
            fcntl.ioctl(self._stdin, termios.TIOCSWINSZ, _window_size(columns, rows))


def _window_size(columns: int, rows: int) -> bytes:
    if not (0 < columns < 1 << 16 and 0 < rows < 1 << 16):
        raise ValueError(f"a terminal has 1 to 65535 columns and rows, not {columns} by {rows}")
    return struct.pack("HHHH", rows, columns, 0, 0)


class _Output(asyncio.ReadTransport):
    """Feeds a reader from a pipe. Unlike asyncio's own, it can end while others hold the pipe."""

    def __init__(self, pipe: io.FileIO) -> None:
        super().__init__()
        os.set_blocking(pipe.fileno(), False)
        self._pipe = pipe
        self._loop = asyncio.get_running_loop()
        self.reader = asyncio.StreamReader()
        self.reader.set_transport(self)
        self.resume_reading()

    def pause_reading(self) -> None:
        self._loop.remove_reader(self._pipe.fileno())

    def resume_reading(self) -> None:
        if not self._pipe.closed:
            self._loop.add_reader(self._pipe.fileno(), self._read, 1 << 16)

    def finish(self, keeper_path: Path) -> None:
        """Deliver all that the ended process wrote, which is at most what a pipe holds."""
        left = MAX_PIPE_SIZE
        while left > 0 and (size := self._read(left)):
            left -= size
        if not self._pipe.closed:
            if not self._pipe.isatty():  # A terminal is hung up instead.
                control.discard(keeper_path, self._pipe.fileno())
            self.close()

    def close(self) -> None:
        self.pause_reading()
        self._pipe.close()
        self.reader.feed_eof()

    def _read(self, size: int) -> int:
        if self._pipe.closed:
            return 0
        try:
            data = self._pipe.read(size)
        except OSError as error:
            if error.errno != errno.EIO:  # This is how a pseudo-terminal ends.
                raise
            data = b""
        if data:
            self.reader.feed_data(data)
        elif data is not None:
            self.close()
        return len(data or b"")


def _status(code: int) -> ExitStatus:
    if code == keeper.EXPIRED:
        return ExitStatus(signal=SIGKILL, cause=TIME_IS_UP)
    return ExitStatus(signal=-code) if code < 0 else ExitStatus(code=code)


def _pipe(
    reader_owner: contextlib.ExitStack, writer_owner: contextlib.ExitStack
) -> tuple[io.FileIO, io.FileIO]:
    reader, writer = os.pipe()
    return (
        reader_owner.enter_context(io.FileIO(reader, "r")),
        writer_owner.enter_context(io.FileIO(writer, "w")),
    )

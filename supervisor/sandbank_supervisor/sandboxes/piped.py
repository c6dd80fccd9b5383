"""A process that a keeper started on pipes which lead straight to us."""

import asyncio
import contextlib
import io
import os
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from signal import SIGKILL, Signals

from . import control, keeper
from .process import TIME_IS_UP, ExitStatus

MAX_PIPE_SIZE = 1 << 20


class PipedProcess:
    """Implements `Process`."""

    @classmethod
    async def start(
        cls,
        path: Path,
        argv: Sequence[str],
        cwd: str,
        env: Mapping[str, str],
        stdin: bool,
        merge_stderr: bool,
    ) -> "PipedProcess":
        """Raises ConnectionError if the keeper is gone, and OSError if it could not start it."""
        with contextlib.ExitStack() as undo, contextlib.ExitStack() as theirs:
            child_in, our_in = _pipe(theirs, undo)
            our_out, child_out = _pipe(undo, theirs)
            our_err, child_err = _pipe(undo, theirs)
            files = [
                end.fileno()
                for end in (child_in, child_out, child_out if merge_stderr else child_err)
            ]
            connection = undo.enter_context(
                await control.request(path, "start", list(argv), cwd, dict(env), files=files)
            )
            theirs.close()
            if not stdin:
                our_in.close()
            if not (answer := await control.receive(connection)):
                raise ConnectionResetError
            if (serial := keeper.unpack(answer)) < 0:
                raise OSError(-serial, os.strerror(-serial))
            undo.pop_all()
        return cls(path, serial, connection, our_in, our_out, our_err)

    def __init__(
        self,
        path: Path,
        serial: int,
        connection: socket.socket,
        stdin: io.FileIO,
        stdout: io.FileIO,
        stderr: io.FileIO,
    ) -> None:
        self._path = path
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
        return await asyncio.shield(self._status)

    async def kill(self, signal: int = SIGKILL) -> None:
        number = Signals(signal).value
        with (
            contextlib.suppress(ConnectionError),
            await control.request(self._path, "kill", self._serial, number) as connection,
        ):
            await control.receive(connection)

    def _wake_writer(self) -> None:
        self._loop.remove_writer(self._stdin.fileno())
        self._writable.set()

    def _on_end(self) -> None:
        self._loop.remove_reader(self._connection.fileno())
        code = -SIGKILL.value  # What became of it if the keeper went without a word.
        with self._connection, contextlib.suppress(ConnectionError):
            if answer := self._connection.recv(keeper.NUMBER_SIZE):
                code = keeper.unpack(answer)
        self.close_stdin()
        for output in self._outputs:
            output.finish(self._path)
        self._status.set_result(_status(code))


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
        """Deliver all that the ended process wrote: one read empties a pipe."""
        self._read(MAX_PIPE_SIZE)
        if not self._pipe.closed:
            control.discard(keeper_path, self._pipe.fileno())
            self.close()

    def close(self) -> None:
        self.pause_reading()
        self._pipe.close()
        self.reader.feed_eof()

    def _read(self, size: int) -> None:
        if self._pipe.closed:
            return
        if data := self._pipe.read(size):
            self.reader.feed_data(data)
        elif data is not None:
            self.close()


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

"""Jobs in the shape of a `Process`. Losing the sandbox ends one like a kill."""

import asyncio
import contextlib
import io
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from signal import SIGKILL
from typing import TYPE_CHECKING

from ...waiting import cancel_and_wait
from ..errors import SandboxError, WrongState
from ..process import ExitStatus
from .channel import Feed
from .job import Job

if TYPE_CHECKING:
    from .sandbox import RemoteSandbox

UNREAD = 1 << 20
"""Bytes of a stream that may wait here. Beyond about that many, they wait in the sandbox."""
PIECE = 1 << 19
END_TIMEOUT = 15
"""Seconds in which a process that refused its input must turn out to have ended."""

NewJob = Callable[..., AbstractAsyncContextManager[Job]]
"""`RemoteSandbox.job` with all its arguments but `source`."""


class JobProcess(ABC):
    def __init__(self, new_job: NewJob) -> None:
        self._outputs = _Output(), _Output()
        self.stdout, self.stderr = (output.reader for output in self._outputs)
        self._new_job = new_job
        self._job: Job | None = None
        self._closed = asyncio.Event()
        self._killed = False
        self._error: SandboxError | None = None
        self.running = asyncio.create_task(self._run())
        self.running.add_done_callback(self._end_output)

    @abstractmethod
    def _begin(self) -> AbstractAsyncContextManager[Job]: ...

    def close_stdin(self) -> None:
        self._closed.set()

    async def wait(self) -> ExitStatus:
        await asyncio.wait([self.running])
        if not self.running.cancelled() and (status := self.running.result()):
            return status
        return ExitStatus(signal=SIGKILL, cause=str(self._error) if self._error else None)

    async def kill(self, signal: int = SIGKILL) -> None:
        if self._job:
            with contextlib.suppress(WrongState):
                await self._job.kill(signal)
            self._killed |= signal == SIGKILL
            if self._killed and not all(output.has_room.is_set() for output in self._outputs):
                await cancel_and_wait(self.running)

    async def _run(self) -> ExitStatus | None:
        try:
            async with self._begin() as self._job:
                return await self._job.follow(
                    self.stdout.feed_data, self.stderr.feed_data, self._room
                )
        except SandboxError as error:
            self._error = error
            return None

    async def _room(self) -> None:
        """Output that nobody reads must not hold up the end of a killed process."""
        for output in self._outputs:
            if self._killed and not output.has_room.is_set():
                raise asyncio.CancelledError
            await output.has_room.wait()

    def _end_output(self, _: object) -> None:
        self.stdout.feed_eof()
        self.stderr.feed_eof()


class Batch(JobProcess):
    """For a caller that gives all its input before it reads. It starts once that is closed."""

    def __init__(self, new_job: NewJob) -> None:
        super().__init__(new_job)
        self._input = io.BytesIO()

    async def write(self, data: bytes) -> None:
        if self._closed.is_set():
            raise BrokenPipeError("the input is closed")
        self._input.write(data)

    @contextlib.asynccontextmanager
    async def _begin(self) -> AsyncIterator[Job]:
        await self._closed.wait()
        self._input.seek(0)
        async with self._new_job(source=self._input) as job:
            yield job


class Streamed(JobProcess):
    """Its input, if it has any, is the service's own stream."""

    def __init__(self, new_job: NewJob, sandbox: "RemoteSandbox", stdin: bool) -> None:
        super().__init__(new_job)
        self._sandbox = sandbox
        self._stdin = stdin
        self._feed: Feed | None = None
        self._writing = asyncio.Lock()
        self._begun = asyncio.get_running_loop().create_future()

    async def started(self) -> None:
        try:
            await asyncio.wait([self._begun, self.running], return_when=asyncio.FIRST_COMPLETED)
        except BaseException:
            await cancel_and_wait(self.running)
            raise
        if not self._begun.done():
            await self.wait()
            raise self._error or WrongState("the sandbox is terminated", *self._sandbox.place)

    async def write(self, data: bytes) -> None:
        if not self._feed or self._closed.is_set():
            raise BrokenPipeError("its input is not open")
        async with self._writing:
            for start in range(0, len(data), PIECE):
                if not await self._deliver(self._feed.send(data[start : start + PIECE])):
                    raise BrokenPipeError("the process has ended")

    @contextlib.asynccontextmanager
    async def _begin(self) -> AsyncIterator[Job]:
        async with self._new_job() as job, contextlib.AsyncExitStack() as stack:
            if self._stdin:
                async with self._sandbox.call() as channel:
                    self._feed = await job.start_fed(channel)
                closing = asyncio.create_task(self._close(self._feed))
                stack.push_async_callback(cancel_and_wait, closing)
            self._begun.set_result(None)
            yield job

    async def _close(self, feed: Feed) -> None:
        await self._closed.wait()
        try:
            async with self._writing:
                await self._deliver(feed.aclose())
        except SandboxError as error:  # It would wait for the end of its input for ever.
            self._error = error
            self.running.cancel()

    async def _deliver(self, call: Awaitable[None]) -> bool:
        """False if the process has ended, which each service says in a way of its own."""
        calling = asyncio.ensure_future(call)
        try:
            await asyncio.wait([calling, self.running], return_when=asyncio.FIRST_COMPLETED)
        finally:
            await cancel_and_wait(calling)
        if not calling.cancelled() and not calling.exception():
            return True
        if (await asyncio.wait([self.running], timeout=END_TIMEOUT))[0]:
            return False
        with self._sandbox.provider.errors(self._sandbox.id):
            calling.result()
        return False


class _Output(asyncio.ReadTransport):
    def __init__(self) -> None:
        super().__init__()
        self.has_room = asyncio.Event()
        self.has_room.set()
        self.reader = asyncio.StreamReader(UNREAD // 2)
        self.reader.set_transport(self)

    def pause_reading(self) -> None:
        self.has_room.clear()

    def resume_reading(self) -> None:
        self.has_room.set()

"""A job in the shape of a `Process`, for a caller that gives all its input before it reads."""

import asyncio
import contextlib
import io
from collections.abc import AsyncIterator, Mapping, Sequence
from signal import SIGKILL

from ..errors import SandboxError
from ..process import ExitStatus
from .job import Job
from .sandbox import RemoteSandbox


class Batch:
    """The program starts once its input is closed. Losing the sandbox ends it like a kill."""

    def __init__(
        self, sandbox: RemoteSandbox, argv: Sequence[str], env: Mapping[str, str], merged: bool
    ) -> None:
        self.stdout, self.stderr = asyncio.StreamReader(), asyncio.StreamReader()
        self._input = io.BytesIO()
        self._closed = asyncio.Event()
        self._job: Job | None = None
        self.running = asyncio.create_task(self._run(sandbox, argv, env, merged))

    async def write(self, data: bytes) -> None:
        if self._closed.is_set():
            raise BrokenPipeError("the input is closed")
        self._input.write(data)

    def close_stdin(self) -> None:
        self._closed.set()

    async def wait(self) -> ExitStatus:
        return await asyncio.shield(self.running)

    async def kill(self, signal: int = SIGKILL) -> None:
        if self._job:
            await self._job.kill(signal)

    async def _run(
        self, sandbox: RemoteSandbox, argv: Sequence[str], env: Mapping[str, str], merged: bool
    ) -> ExitStatus:
        try:
            await self._closed.wait()
            self._input.seek(0)
            async with sandbox.job(argv, env=env, source=self._input, merge_stderr=merged) as job:
                self._job = job
                return await job.follow(self.stdout.feed_data, self.stderr.feed_data)
        except SandboxError as error:
            return ExitStatus(signal=SIGKILL, cause=str(error))
        finally:
            self.stdout.feed_eof()
            self.stderr.feed_eof()


@contextlib.asynccontextmanager
async def batch(
    sandbox: RemoteSandbox, argv: Sequence[str], env: Mapping[str, str], *, fed: bool
) -> AsyncIterator[Batch]:
    """Unless it is `fed`, it has no input and one stream of output. Leaving kills it."""
    process = Batch(sandbox, argv, env, merged=not fed)
    if not fed:
        process.close_stdin()
    try:
        yield process
    finally:
        process.running.cancel()
        await asyncio.wait([process.running])

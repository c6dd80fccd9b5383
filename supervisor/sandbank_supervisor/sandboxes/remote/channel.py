"""The calls into a remote sandbox that everything else is built on."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING, Protocol

from ..errors import WrongState
from ..process import ExecResult

if TYPE_CHECKING:
    from pydantic_ai.workspaces import WorkspaceBackend


@contextlib.asynccontextmanager
async def bounded(seconds: float) -> AsyncIterator[None]:
    """A timeout around an SDK's call, which also raises a cancellation that the SDK swallowed.

    Python 3.11's `wait_for` drops one that arrives together with the answer.
    """
    task = asyncio.current_task()
    assert task
    before = task.cancelling()
    async with asyncio.timeout(seconds):
        try:
            yield
        finally:
            if task.cancelling() > before:
                raise asyncio.CancelledError


class Feed(Protocol):
    """The input of a running script. `send` may wait for the script to read."""

    async def send(self, data: bytes, /) -> None: ...

    async def aclose(self) -> None: ...


class Channel(ABC):
    """A connection to one sandbox. Calls may overlap, and may raise the SDK's own errors."""

    upload_size = 8 << 20
    """The most bytes that one `upload` is given."""
    output_size = 1 << 20
    """The most bytes of each stream that one `run` fetches. They travel as base64."""

    @abstractmethod
    async def run(self, script: str) -> ExecResult:
        """Run a script with `/bin/sh -c`. Processes that it starts with `setsid` must survive it.

        A script takes at most 15 s, holds no secret and prints ASCII. The channel may merge stderr
        into stdout.
        """

    @abstractmethod
    async def upload(self, path: str, data: bytes) -> None:
        """Write a new file, at an absolute path whose folder exists. It may hold secrets."""

    async def feed(self, script: str) -> Feed:
        """Start a script with the service's own stream as its input, for `exec.stream`.

        The script may run for hours, and its output is not needed.
        """
        raise NotImplementedError

    async def close(self) -> None:  # noqa: B027
        """Close the channel's connections. The sandbox keeps running."""


class BackendChannel(Channel):
    """A channel over any of pydantic-ai's workspace backends that runs commands."""

    def __init__(self, backend: "WorkspaceBackend") -> None:
        from pydantic_ai.workspaces import Workspace

        self._workspace = Workspace(backend)

    async def run(self, script: str) -> ExecResult:
        with self._if_running():
            result = await self._workspace.run(["/bin/sh", "-c", script])
        return ExecResult(result.stdout, result.stderr, result.exit_code)

    async def upload(self, path: str, data: bytes) -> None:
        with self._if_running():
            await self._workspace.write_bytes(path, data)

    @contextlib.contextmanager
    def _if_running(self) -> Iterator[None]:
        from pydantic_ai.workspaces import WorkspaceUnavailableError

        try:
            yield
        except WorkspaceUnavailableError as error:
            # What follows the first sentence is advice on pydantic-ai's own options.
            raise WrongState(str(error).partition(". ")[0]) from error

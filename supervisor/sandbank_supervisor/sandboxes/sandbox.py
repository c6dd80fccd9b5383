"""A sandbox: commands and files, all built on `start`.

Files are read and written by programs that run inside, so a link or an archive entry can lead
only to what the sandbox could reach by itself.
"""

import asyncio
import contextlib
import io
import os
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, ClassVar

from ..workspace.sync.mirror import Mirror
from .errors import ExecTimeout, ProviderError, UnsupportedOption
from .gateway import Key, Refusal
from .process import ExecResult, ExitStatus, Process
from .provider import Provider, State

MAX_OUTPUT = 16 << 20
"""Bytes that `exec` keeps from the end of each stream."""
MAX_READ = 1 << 30
"""Bytes that `read_file` holds in memory, unless its caller allows more."""
CHUNK = 1 << 18
MISSING = 44
MUST_EXIST = f'[ -e "$1" ] || exit {MISSING}; '
REFUSE_SPECIAL = '[ -f "$1" ] || [ ! -e "$1" ] || { echo "not a regular file" >&2; exit 1; }; '

Sink = Callable[[bytes], object]
OnRefusal = Callable[[Refusal], Coroutine[Any, Any, None]]


def check_argv(argv: Sequence[str]) -> None:
    if isinstance(argv, str) or not argv:
        raise ValueError("start takes a list of a program and its arguments; exec takes a line")


class Sandbox(ABC):
    """Relative paths start at `workdir`. Cancelling a call kills the command that it ran."""

    outlives_supervisor: ClassVar[bool] = False
    """Whether it goes on when the process that made it is killed."""

    def __init__(self, provider: Provider, sandbox_id: str, workdir: str) -> None:
        self.provider = provider
        self.id = sandbox_id
        self.workdir = workdir
        """The working folder, as processes inside see it."""
        self.variables: dict[str, str] = {}
        """Variables for the commands that are started through this object from now on."""
        self.has_network = True
        """False if it is known to reach nothing but the gateway."""
        self._refusal_listener: tuple[asyncio.AbstractEventLoop, OnRefusal] | None = None

    @abstractmethod
    async def state(self) -> State: ...

    @abstractmethod
    async def start(
        self,
        argv: Sequence[str],
        *,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        stdin: bool = False,
        merge_stderr: bool = False,
    ) -> Process:
        """Start a program, with `env` on top of the sandbox's variables (`exec.stream`).

        Its input is empty unless `stdin` is set. A cancelled start leaves no process.
        """

    @abstractmethod
    async def reach(self, url: str, key: Key | None = None) -> str:
        """Let the sandbox reach the server at `url`, and return the URL to use inside.

        With a `key`, only the requests that it is for pass, and it is added to them on the way.
        """

    @contextlib.asynccontextmanager
    async def batch(
        self, argv: Sequence[str], env: Mapping[str, str], *, has_input: bool
    ) -> AsyncIterator[Process]:
        """A process that gets all of its input before its output is read. Any provider can do that.

        Without input, it has one stream of output.
        """
        yield await self.start(argv, env=env, stdin=has_input, merge_stderr=not has_input)

    async def send_files(
        self, files: Mirror, env: Mapping[str, str], warn: Callable[[str], None]
    ) -> bool:
        """Get the sandbox ready for an agent whose working folder is `files`.

        Returns whether the sandbox has a copy, which `fetch_files` must bring back. A sandbox on
        this machine works in the folder itself.
        """
        return False

    async def fetch_files(self, files: Mirror) -> None:  # noqa: B027
        """Bring the copy back for the last time, even if another process sent it."""

    def on_refusal(self, callback: OnRefusal) -> None:
        """Await `callback` on this event loop for each request that the gateway refuses."""
        self._refusal_listener = asyncio.get_running_loop(), callback

    async def _report_refusal(self, refusal: Refusal) -> None:
        if self._refusal_listener:
            loop, callback = self._refusal_listener
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(callback(refusal), loop))

    async def destroy(self) -> None:
        await self.provider.destroy(self.id)

    async def sleep(self) -> None:
        raise self.provider.lacks("sleep", self.id)

    async def wake(self) -> None:
        raise self.provider.lacks("sleep", self.id)

    async def snapshot(self) -> str:
        raise self.provider.lacks("snapshot", self.id)

    async def expose_port(self, port: int) -> str:
        raise self.provider.lacks("port.expose", self.id)

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        timeout: float | None = 120,
        *,
        env: Mapping[str, str] | None = None,
    ) -> ExecResult:
        """Run a shell line to its end, or kill it after `timeout` seconds and raise ExecTimeout."""
        out, err = _Tail(), _Tail()
        try:
            async with asyncio.timeout(timeout):
                process = await self.start(["/bin/sh", "-c", command], cwd=cwd, env=env)
                status = await _communicate(process, None, out.add, err.add)
        except TimeoutError:
            error = ExecTimeout(
                f"the command was killed after {timeout} s", self.provider.name, self.id
            )
            error.stdout, error.stderr = out.text(), err.text()
            raise error from None
        return ExecResult(out.text(), err.text(), status.shell_code)

    async def check_call(
        self, argv: Sequence[str], source: BinaryIO | None = None, sink: Sink = len
    ) -> None:
        """Run a program in `workdir`, with streams of any size, and raise if it fails."""
        err = _Tail(2000)
        if not (status := await self._pipe(argv, source, sink, err.add)).ok:
            raise ProviderError(err.text().strip() or str(status), self.provider.name, self.id)

    async def read_file(self, path: str, *, limit: int = MAX_READ) -> bytes:
        return await self._collect(MUST_EXIST + REFUSE_SPECIAL + 'exec cat "$1"', path, limit)

    async def write_file(self, path: str, content: bytes | str) -> None:
        """Create or replace a file, and the folders above it. Text is written as UTF-8."""
        data = content.encode() if isinstance(content, str) else content
        script = REFUSE_SPECIAL + 'mkdir -p "${1%/*}/" && exec cat > "$1"'
        await self.run_on_path(script, path, source=io.BytesIO(data))

    async def read_dir(self, path: str = ".") -> list[str]:
        """The sorted names in a folder, hidden ones included."""
        script = 'cd "$1" && exec find . -mindepth 1 -maxdepth 1 -print0'
        found = await self._collect(MUST_EXIST + script, path, MAX_READ)
        return sorted(os.fsdecode(name[2:]) for name in found.split(b"\0") if name)

    async def file_exists(self, path: str) -> bool:
        return await self._test("-e", path)

    async def is_directory(self, path: str) -> bool:
        return await self._test("-d", path)

    async def upload_archive(self, archive: str | os.PathLike[str], path: str = ".") -> None:
        """Unpack the host's tar.gz file `archive` into the folder `path`, as a stream."""
        script = 'mkdir -p "$1" && cd "$1" && exec tar --no-same-owner -xzf -'
        with open(archive, "rb") as source:
            await self.run_on_path(script, path, source=source)

    async def download_archive(self, archive: str | os.PathLike[str], path: str = ".") -> None:
        """Pack the folder `path` into the host's tar.gz file `archive`, whole or not at all."""
        partial = Path(f"{os.fspath(archive)}.{os.urandom(8).hex()}.part")
        try:
            with partial.open("xb") as file:
                script = MUST_EXIST + 'cd "$1" && exec tar -czf - .'
                await self.run_on_path(script, path, sink=file.write)
            partial.replace(archive)
        finally:
            partial.unlink(missing_ok=True)

    def _check_port(self, port: int) -> None:
        if not 0 < port < 1 << 16:
            message = f"a port is from 1 to 65535, not {port}"
            raise UnsupportedOption(message, self.provider.name, self.id)

    def _locate(self, path: str) -> str:
        """The absolute form of `path`, which no program can take for an option."""
        return os.path.join(self.workdir, path)

    async def _test(self, flag: str, path: str) -> bool:
        return bool(await self._collect(f'if [ {flag} "$1" ]; then echo yes; fi', path, CHUNK))

    async def _collect(self, script: str, path: str, limit: int) -> bytes:
        content = io.BytesIO()

        def add(chunk: bytes) -> None:
            if content.tell() + len(chunk) > limit:
                raise ProviderError(
                    f"{path!r} is over {limit} bytes: raise `limit`, or use download_archive",
                    self.provider.name,
                    self.id,
                )
            content.write(chunk)

        await self.run_on_path(script, path, sink=add)
        return content.getvalue()

    async def _pipe(
        self, argv: Sequence[str], source: BinaryIO | None, out: Sink, err: Sink
    ) -> ExitStatus:
        process = await self.start(argv, stdin=source is not None)
        return await _communicate(process, source, out, err)

    async def run_on_path(
        self, script: str, path: str, *, source: BinaryIO | None = None, sink: Sink = len
    ) -> None:
        """Run a shell script that gets `path` as $1, and raise if it fails."""
        argv = ["/bin/sh", "-c", script, "sh", self._locate(path)]
        err = _Tail(2000)
        status = await self._pipe(argv, source, sink, err.add)
        if status.code == MISSING:
            raise FileNotFoundError(f"{self.provider.name} sandbox {self.id} has no {path!r}")
        if not status.ok:
            reason = err.text().strip() or status
            raise ProviderError(f"{path!r}: {reason}", self.provider.name, self.id)


class _Tail:
    """The end of a stream, which says so if its start was dropped."""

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


async def _communicate(
    process: Process, source: BinaryIO | None, out: Sink, err: Sink
) -> ExitStatus:
    """Serve a process's three streams until it ends. An error or cancellation kills it."""

    async def feed() -> None:
        # A process that stops reading tells why by its exit status.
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

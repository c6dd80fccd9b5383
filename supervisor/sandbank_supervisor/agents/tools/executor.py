"""Runs programs for the tools in their sandbox, whether or not its provider can stream."""

import asyncio
import contextlib
import posixpath
import shlex
from collections.abc import Sequence

from ...sandboxes import ExecTimeout, ProviderError, Sandbox, SandboxError

MAX_CAPTURE = 16 << 20
"""The most bytes that are kept of one stream: half from its start, and half from its end."""
CHUNK = 1 << 16
CLEANUP_TIMEOUT = 10
# Does what `realpath -m` does, which only GNU systems have.
RESOLVE = r"""
for todo; do
  real= hops=0
  while [ -n "$todo" ]; do
    part=${todo%%/*}
    case $todo in */*) todo=${todo#*/} ;; *) todo= ;; esac
    case $part in ''|.) continue ;; ..) real=${real%/*}; continue ;; esac
    [ -L "$real/$part" ] || { real=$real/$part; continue; }
    [ $((hops += 1)) -le 40 ] || { echo "$real/$part: a loop of links" >&2; exit 1; }
    target=$(readlink "$real/$part" && echo .) || exit
    case $target in /*) real= ;; esac
    todo=${target%?.}/$todo
  done
  printf '%s\0' "${real:-/}"
done
"""


class Capture:
    """Collects one output stream of a program, and drops its middle beyond `MAX_CAPTURE`."""

    def __init__(self) -> None:
        self._head = bytearray()
        self._tail = bytearray()
        self.dropped = 0

    def add(self, chunk: bytes) -> None:
        half = MAX_CAPTURE // 2
        room = half - len(self._head)
        self._head += chunk[:room]
        self._tail += chunk[room:]
        self.dropped += max(0, len(self._tail) - half)
        del self._tail[:-half]

    def text(self) -> str:
        gap = f"\n[{self.dropped} bytes dropped]\n".encode() if self.dropped else b""
        return (self._head + gap + self._tail).decode(errors="replace")


class Executor:
    """A sandbox, the folder in which relative paths start, and a temporary folder for state."""

    def __init__(self, sandbox: Sandbox, working_directory: str | None = None) -> None:
        self.sandbox = sandbox
        self.folder = posixpath.join(sandbox.workdir, working_directory or "")
        self.streams = "exec.stream" in sandbox.provider.capabilities
        self.ripgrep: dict[int, list[str]] = {}
        """Caches the command that runs ripgrep, by the oldest version that a search accepts."""
        self._temp_folder: str | None = None
        self._making_temp_folder = asyncio.Lock()

    async def resolve(self, *paths: str) -> list[str]:
        """Absolute paths without `..` or links, as the sandbox sees them. They need not exist."""
        whole = [posixpath.join(self.folder, path) for path in paths]
        if any("\0" in path for path in whole):
            raise ValueError("A path cannot contain a NUL character.")
        return (await self.script(RESOLVE, *whole)).split("\0")[:-1]

    async def script(self, script: str, *args: str) -> str:
        """Run a shell script with `args` and return its output. Raises if it fails."""
        out, err = Capture(), Capture()
        if code := await self.run(["/bin/sh", "-c", script, "sh", *args], out, err):
            reason = err.text().strip() or f"exit status {code}"
            raise ProviderError(reason, self.sandbox.provider.name, self.sandbox.id)
        return out.text()

    async def run(
        self,
        argv: Sequence[str],
        out: Capture,
        err: Capture,
        *,
        cwd: str | None = None,
        stdin: bytes | None = None,
        timeout: float | None = None,
    ) -> int:
        """Run a program to its end, or kill it when cancelled.

        `stdin` needs a provider that streams. `timeout` applies only to other providers, which
        return the output of an unfinished command only when their own timeout ends it.
        """
        if not self.streams:
            try:
                result = await self.sandbox.exec(shlex.join(argv), cwd, timeout)
            except ExecTimeout as error:
                out.add(error.stdout.encode())
                err.add(error.stderr.encode())
                raise
            out.add(result.stdout.encode())
            err.add(result.stderr.encode())
            return result.exit_code

        process = await self.sandbox.start(argv, cwd=cwd, stdin=stdin is not None)
        drains = asyncio.gather(_drain(process.stdout, out), _drain(process.stderr, err))
        try:
            if stdin is not None:
                with contextlib.suppress(BrokenPipeError):
                    await process.write(stdin)
                process.close_stdin()
            await asyncio.shield(drains)
            if (status := await process.wait()).cause:
                err.add(f"\n[The command ended because {status.cause}]".encode())
            return status.shell_code
        except BaseException:
            await asyncio.shield(process.kill())
            await asyncio.wait([drains], timeout=CLEANUP_TIMEOUT)
            drains.cancel()
            raise

    async def replace_file(self, path: str, data: bytes) -> None:
        """Write a file. A cancelled call first finishes, since half a write would lose the file."""
        writing = asyncio.create_task(self.sandbox.write_file(path, data))
        try:
            await asyncio.shield(writing)
        finally:
            await asyncio.wait([writing], timeout=CLEANUP_TIMEOUT)
            writing.cancel()

    async def temp_folder(self) -> str:
        """A private folder outside the agent's files. It is created on first use."""
        async with self._making_temp_folder:
            if self._temp_folder is None:
                made = await self.script('mktemp -d "${TMPDIR:-/tmp}/sandbank-tools.XXXXXX"')
                self._temp_folder = made.rstrip("\n")
            return self._temp_folder

    async def close(self) -> None:
        temp_folder, self._temp_folder = self._temp_folder, None
        if temp_folder:
            with contextlib.suppress(SandboxError, TimeoutError):  # The sandbox may be gone.
                await asyncio.wait_for(self.script('rm -rf "$1"', temp_folder), CLEANUP_TIMEOUT)


async def _drain(stream: asyncio.StreamReader, capture: Capture) -> None:
    while chunk := await stream.read(CHUNK):
        capture.add(chunk)

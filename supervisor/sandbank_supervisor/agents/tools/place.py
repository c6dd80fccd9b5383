"""Where tools work: a sandbox and a folder in it, on a provider that streams or one that cannot."""

import asyncio
import contextlib
import posixpath
import shlex
from collections.abc import Sequence

from ...sandboxes import ExecTimeout, ProviderError, Sandbox, SandboxError
from .capture import Capture

CHUNK = 1 << 16
CLEANUP_TIMEOUT = 10
# `realpath -m` would do, but only GNU has it.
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


class Place:
    def __init__(self, sandbox: Sandbox, working_directory: str | None) -> None:
        self.sandbox = sandbox
        self.folder = posixpath.join(sandbox.workdir, working_directory or "")
        self.streams = "exec.stream" in sandbox.provider.capabilities
        self.ripgrep: dict[int, list[str]] = {}
        """How the sandbox runs at least this version of it, once a search has found out."""
        self._scratch: str | None = None
        self._making_scratch = asyncio.Lock()

    async def resolve(self, *paths: str) -> list[str]:
        """Absolute paths without `..` or links, as the sandbox sees them. They need not exist."""
        whole = [posixpath.join(self.folder, path) for path in paths]
        if any("\0" in path for path in whole):
            raise ValueError("a path cannot hold a NUL character")
        return (await self.script(RESOLVE, *whole)).split("\0")[:-1]

    async def script(self, script: str, *args: str) -> str:
        """The output of a script of ours, which gets `args` as data. Raises if it fails."""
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

        `stdin` needs a provider that streams. `timeout` is for one that does not, which gives
        the output of an unfinished command only if it ends the command itself.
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
            return (await process.wait()).shell_code
        except BaseException:
            await asyncio.shield(process.kill())
            await asyncio.wait([drains], timeout=CLEANUP_TIMEOUT)
            drains.cancel()
            raise

    async def replace_file(self, path: str, data: bytes) -> None:
        """Write a file. Cancelling waits for the end, since half a write would lose the file."""
        writing = asyncio.create_task(self.sandbox.write_file(path, data))
        try:
            await asyncio.shield(writing)
        finally:
            await asyncio.wait([writing], timeout=CLEANUP_TIMEOUT)
            writing.cancel()

    async def scratch(self) -> str:
        """A private folder outside the agent's files, made when first asked for."""
        async with self._making_scratch:
            if self._scratch is None:
                made = await self.script('mktemp -d "${TMPDIR:-/tmp}/sandbank-tools.XXXXXX"')
                self._scratch = made.rstrip("\n")
            return self._scratch

    async def close(self) -> None:
        scratch, self._scratch = self._scratch, None
        if scratch:
            with contextlib.suppress(SandboxError, TimeoutError):  # The sandbox went first.
                await asyncio.wait_for(self.script('rm -rf "$1"', scratch), CLEANUP_TIMEOUT)


async def _drain(stream: asyncio.StreamReader, capture: Capture) -> None:
    while chunk := await stream.read(CHUNK):
        capture.add(chunk)

"""Sending the client and an agent's files to a remote sandbox, and fetching the files back."""

import asyncio
import contextlib
import functools
import io
import tarfile
import tempfile
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import IO

import sandbank_agent

from ...waiting import cancel_and_wait, keep_running
from ...workspace import WorkspaceError
from ...workspace.sync import remote_script
from ...workspace.sync.mirror import Mirror
from ..errors import SandboxError

CHECK_EVERY = 3.0
"""Seconds between checks for new edits, each of which is one call to the service."""
REST_FACTOR = 4
"""After a slow check or fetch, the next one waits this many times as long as that took."""
REFRESH_EVERY = 60.0
"""Seconds between fetches when no check finds an edit. A check misses a `chmod`, for example."""
LAST_FETCH_TIMEOUT = 900.0
INSTALL = """
python3 -c 'import sys; sys.exit(sys.version_info < (3, 9))' 2>/dev/null || {
  echo "its image has no python3 of version 3.9 or later: choose another image" >&2; exit 1; }
cd "$0" && tar --no-same-owner -xzf - || exit
# Not a link: a virtual environment would keep its path, which differs from sandbox to sandbox.
command -v python >/dev/null || {
  printf '#!/bin/sh\\nexec python3 "$@"\\n' > bin/python && chmod +x bin/python; }
"""
LAUNCHER = (
    b"#!/usr/bin/env python3\nfrom sandbank_agent.cli import main\nraise SystemExit(main())\n"
)
SCRIPT = "far_side.py"
"""The name of `remote_script` in a sandbox. A resumed run finds it there under this name."""

CheckCall = Callable[[Sequence[str], IO[bytes] | None, Callable[[bytes], object]], Awaitable[None]]


class RemoteSync:
    """Keeps a folder on this machine in step with the working folder of one remote sandbox."""

    def __init__(self, files: Mirror, check_call: CheckCall, private_folder: str) -> None:
        self._files, self._check_call, self._private_folder = files, check_call, private_folder
        self._scratch = tempfile.TemporaryDirectory(prefix=".mirror-", dir=files.path.parent)
        self._refreshing: asyncio.Task[None] | None = None

    async def start(
        self, has_new_edits: Callable[[], Awaitable[bool]], warn: Callable[[str], None]
    ) -> None:
        """Send the files, and from then on fetch the sandbox's edits soon after they are made."""

        async def refresh() -> None:
            fetched, took = time.monotonic(), 0.0
            while True:
                await asyncio.sleep(min(max(CHECK_EVERY, REST_FACTOR * took), REFRESH_EVERY))
                began, is_edited = time.monotonic(), False
                with contextlib.suppress(SandboxError):  # A fetch reports a lasting fault.
                    is_edited = await has_new_edits()
                try:
                    if is_edited or began - fetched >= REFRESH_EVERY:
                        fetched = began
                        await self._files.refresh()
                    took = time.monotonic() - began
                except (WorkspaceError, OSError) as error:
                    warn(f"its files were not fetched: {error}")
                    took = REFRESH_EVERY

        try:
            await self._files.connect(self._run_script, Path(self._scratch.name))
        except BaseException:
            self._scratch.cleanup()
            raise
        self._refreshing = asyncio.create_task(keep_running("Fetching files", refresh))

    async def finish(self) -> None:
        """Fetch the files for the last time. Call this without `start` to recover a dead run's."""
        with self._scratch:
            try:
                async with asyncio.timeout(LAST_FETCH_TIMEOUT):
                    if self._refreshing:
                        await cancel_and_wait(self._refreshing)
                        await self._files.disconnect()
                    else:
                        await self._files.recover(self._run_script, Path(self._scratch.name))
            except TimeoutError:
                raise WorkspaceError(f"the last fetch took over {LAST_FETCH_TIMEOUT:g} s") from None

    async def _run_script(
        self, arguments: Sequence[str], source: IO[bytes] | None, sink: Callable[[bytes], object]
    ) -> None:
        argv = ["python3", "-I", "-S", f"{self._private_folder}/{SCRIPT}", *arguments]
        try:
            await self._check_call(argv, source, sink)
        except SandboxError as error:
            raise WorkspaceError(f"could not copy files: {error}") from error


async def install_client(check_call: CheckCall, private_folder: str) -> None:
    await check_call(["/bin/sh", "-c", INSTALL, private_folder], io.BytesIO(_client_archive()), len)


@functools.cache
def _client_archive() -> bytes:
    """The client, its command and `remote_script`, as a tar.gz."""
    package = Path(sandbank_agent.__file__).parent
    files = {
        "bin/sandbank-agent": LAUNCHER,
        SCRIPT: Path(remote_script.__file__).read_bytes(),
        **{f"lib/{p.relative_to(package.parent)}": p.read_bytes() for p in package.rglob("*.py")},
    }
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(content), 0o755
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()

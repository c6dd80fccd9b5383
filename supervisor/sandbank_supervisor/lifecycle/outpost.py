"""An agent in a remote sandbox: the client and its files go there, and its files come back."""

import asyncio
import contextlib
import functools
import io
import logging
import tarfile
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from pathlib import Path
from typing import IO

import sandbank_agent

from ..errors import SupervisorError
from ..sandboxes import SandboxError
from ..sandboxes.remote.sandbox import RemoteSandbox
from ..waiting import cancel_and_wait, keep_running, uninterrupted
from ..workspace import WorkspaceError
from ..workspace.sync import remote_script
from ..workspace.sync.mirror import Mirror
from .log import Log

REFRESH_EVERY = 60.0
"""Seconds of an agent's edits that can be lost with its sandbox, or with the supervisor."""
LAST_PULL_TIMEOUT = 900.0
RELAY_PATIENCE = 3.0
INSTALL = """
python3 -c 'import sys; sys.exit(sys.version_info < (3, 9))' 2>/dev/null || {
  echo "its image has no python3 of version 3.9 or later: choose an image that has" >&2; exit 1; }
cd "$0" && tar --no-same-owner -xzf - || exit
command -v python >/dev/null || ln -s "$(command -v python3)" bin/python
"""
LAUNCHER = (
    b"#!/usr/bin/env python3\nfrom sandbank_agent.cli import main\nraise SystemExit(main())\n"
)
PROBE = """
import sys, sandbank_agent as s
try:
    with s.Client(transport="http", retry_for=float(sys.argv[1])) as client:
        client.agents()
except s.AgentCompleted:
    pass
except s.SandbankError as error:
    sys.exit(str(error))
"""

logger = logging.getLogger("sandbank.supervisor")


@contextlib.asynccontextmanager
async def outpost(
    sandbox: RemoteSandbox,
    files: Mirror,
    env: Mapping[str, str],
    log: Log,
    on_loss: Callable[[str], None],
    on_mirrored: Callable[[bool], None],
) -> AsyncIterator[None]:
    """Equip the sandbox. On leaving, however that comes about, its files are brought back."""
    await sandbox.check_call(["/bin/sh", "-c", INSTALL, sandbox.own_folder], io.BytesIO(_kit()))
    if "SANDBANK_RELAY_URL" in env:
        await _check_relay(sandbox, env)
    with _scratch(files) as scratch:
        await files.connect(functools.partial(_far_side, sandbox), Path(scratch))
        refreshing = asyncio.create_task(
            keep_running("Fetching files", lambda: _refresh(files, log))
        )
        try:
            on_mirrored(True)
            yield
        finally:
            try:
                await uninterrupted(_leave(sandbox, files, refreshing, on_loss))
            finally:
                on_mirrored(False)


async def recover(sandbox: RemoteSandbox, folder: Path) -> None:
    """Bring back the files of a sandbox that has outlived its supervisor."""
    files = Mirror(folder)
    with _scratch(files) as scratch:
        async with asyncio.timeout(LAST_PULL_TIMEOUT):
            await files.recover(functools.partial(_far_side, sandbox), Path(scratch))


def _scratch(files: Mirror) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix=".mirror-", dir=files.path.parent)


async def _check_relay(sandbox: RemoteSandbox, env: Mapping[str, str]) -> None:
    said = bytearray()
    probe = ["python3", "-c", PROBE, str(RELAY_PATIENCE)]
    async with sandbox.job(probe, env=env, merge_stderr=True) as job:
        status = await job.follow(said.extend, said.extend)
    if not status.ok:
        raise SupervisorError(
            f"its {sandbox.provider.name} sandbox cannot reach the relay at "
            f"{env['SANDBANK_RELAY_URL']}. Run `sandbank serve` at an address that the sandbox can "
            "reach, and name it with --relay or Session(relay=...). The sandbox says: "
            + said[-500:].decode(errors="replace").strip()
        )


async def _far_side(
    sandbox: RemoteSandbox,
    arguments: Sequence[str],
    source: IO[bytes] | None,
    sink: Callable[[bytes], object],
) -> None:
    argv = ["python3", "-I", "-S", f"{sandbox.own_folder}/far_side.py", *arguments]
    try:
        await sandbox.check_call(argv, source, sink)
    except SandboxError as error:
        raise WorkspaceError(f"could not copy files: {error}") from error


async def _refresh(files: Mirror, log: Log) -> None:
    while True:
        await asyncio.sleep(REFRESH_EVERY)
        try:
            await files.refresh()
        except (WorkspaceError, OSError) as error:
            log.note(f"its files were not fetched: {error}")


async def _leave(
    sandbox: RemoteSandbox,
    files: Mirror,
    refreshing: asyncio.Task[None],
    on_loss: Callable[[str], None],
) -> None:
    """Files that cannot come back fail the agent. If the sandbox is gone, it may yet restart."""
    await cancel_and_wait(refreshing)
    try:
        async with asyncio.timeout(LAST_PULL_TIMEOUT):
            await files.disconnect()
    except (WorkspaceError, OSError) as error:
        cause = str(error) or f"that took over {LAST_PULL_TIMEOUT:g} s"
        on_loss(problem := f"its latest edits did not come back: {cause}")
        logger.warning("Sandbox %s: %s", sandbox.id, problem)
        if await sandbox.state() == "running":
            raise SupervisorError(problem) from error


@functools.cache
def _kit() -> bytes:
    """The client, its command and `far_side`, as a tar.gz."""
    package = Path(sandbank_agent.__file__).parent
    files = {
        "bin/sandbank-agent": LAUNCHER,
        "far_side.py": Path(remote_script.__file__).read_bytes(),
        **{f"lib/{p.relative_to(package.parent)}": p.read_bytes() for p in package.rglob("*.py")},
    }
    kit = io.BytesIO()
    with tarfile.open(fileobj=kit, mode="w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(content), 0o755
            archive.addfile(member, io.BytesIO(content))
    return kit.getvalue()

"""A copy of Claude Code's own record of its session, from which a resumed run continues."""

import contextlib
import json
from collections.abc import AsyncIterator
from pathlib import Path

from ...sandboxes import Sandbox, SandboxError
from ..coding import MAX_SESSION
from .transport import Message

FOLDER = ".sandbank-session"
"""Where the record lies in the working folder while a resumed Claude Code runs."""


class SavedSession:
    """The record comes from the sandbox and cannot be trusted, so only the same agent gets it."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / "claude-session.jsonl"

    def append(self, entries: list[Message]) -> None:
        """If the disk is full, the agent works on, and a resumed run gets fewer entries."""
        with contextlib.suppress(OSError), self._file.open("a") as file:
            if file.tell() <= MAX_SESSION:
                file.writelines(json.dumps(entry) + "\n" for entry in entries)

    @contextlib.asynccontextmanager
    async def restored(self, sandbox: Sandbox) -> AsyncIterator[list[str]]:
        """Put the record into the sandbox, and yield the options that resume it, if any."""
        if not (record := self._read()):
            yield []
            return
        try:
            await sandbox.write_ignored(path := f"{FOLDER}/session.jsonl", record)
            yield [f"--resume={sandbox.workdir}/{path}"]
        finally:
            with contextlib.suppress(SandboxError):
                await sandbox.exec(f"rm -rf {FOLDER}")

    def _read(self) -> bytes:
        """The record's whole lines, or nothing if it is too large or has no answer yet.

        The file is cut to what is returned, because Claude Code's new entries will follow that.
        """
        if not self._file.exists():
            return b""
        with self._file.open("r+b") as file:
            record = file.read(MAX_SESSION + 1)
            is_usable = len(record) <= MAX_SESSION
            record = record[: record.rfind(b"\n") + 1]
            record = record if is_usable and b'"type": "assistant"' in record else b""
            file.truncate(len(record))
        return record

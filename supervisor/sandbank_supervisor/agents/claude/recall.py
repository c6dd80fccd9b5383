"""A copy of Claude Code's own record of its session, from which a resumed run goes on."""

import contextlib
import json
from collections.abc import AsyncIterator
from pathlib import Path

from ...sandboxes import Sandbox, SandboxError
from .transport import Message

MAX_BYTES = 64 << 20
FOLDER = ".sandbank-session"


class Recall:
    """The record is the sandbox's word, and only ever goes back to the same agent."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / "claude-session.jsonl"

    def keep(self, entries: list[Message]) -> None:
        """A full disk is no reason to stop."""
        with contextlib.suppress(OSError), self._file.open("a") as file:
            if file.tell() <= MAX_BYTES:
                file.writelines(json.dumps(entry) + "\n" for entry in entries)

    @contextlib.asynccontextmanager
    async def restored(self, sandbox: Sandbox) -> AsyncIterator[list[str]]:
        """The options that make Claude Code go on. There are none if it must start anew."""
        if not (record := self._read()):
            yield []
            return
        try:
            await sandbox.write_file(f"{FOLDER}/.gitignore", "*\n")
            await sandbox.write_file(path := f"{FOLDER}/session.jsonl", record)
            yield [f"--resume={sandbox.workdir}/{path}"]
        finally:
            with contextlib.suppress(SandboxError):
                await sandbox.exec(f"rm -rf {FOLDER}")

    def _read(self) -> bytes:
        """Its whole lines, unless it is over the limit or has no answer yet. The rest is cut."""
        if not self._file.exists():
            return b""
        with self._file.open("r+b") as file:
            record = file.read(MAX_BYTES + 1)
            is_usable = len(record) <= MAX_BYTES
            record = record[: record.rfind(b"\n") + 1]
            record = record if is_usable and b'"type": "assistant"' in record else b""
            file.truncate(len(record))
        return record

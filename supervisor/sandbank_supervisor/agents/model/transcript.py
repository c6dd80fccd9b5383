"""A model agent's conversation on disk, from which it can go on after a crash.

The file is JSON lines: `{"format": 1}`, then one line a step, which says how many earlier messages
stay (compaction drops some), which follow them, and which mail they hold. If those messages hold a
secret, the step also has a redacted copy of them under `shown`, which is what the console reads.
"""

import asyncio
import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from pydantic_ai.messages import ModelMessage, ModelMessagesTypeAdapter, ModelRequest

from sandbank_relay.home import flush

from ...disk import too_new
from ...errors import SupervisorError
from ...redaction import Redactor
from ...waiting import uninterrupted

FORMAT = 1

ModelMessagesTypeAdapter.rebuild()  # It is slow, and imports run off the event loop.


class Transcript:
    def __init__(self, path: Path, redactor: Redactor | None = None) -> None:
        self.path = path
        self._redactor = redactor or Redactor()
        self.messages: list[ModelMessage] = []
        self.mail: set[str] = set()
        """The ids of the messages that have entered the conversation."""
        self._size = 0

    def load(self) -> None:
        """Read what is stored, if anything is. A line that a crash cut short does not count."""
        data = self.path.read_bytes() if self.path.exists() else b""
        lines = data.split(b"\n")[:-1]
        try:
            if lines and (why := too_new(self.path, json.loads(lines[0])["format"], FORMAT)):
                raise SupervisorError(why)
            for step in map(json.loads, lines[1:]):
                added = ModelMessagesTypeAdapter.validate_python(step["messages"])
                self.messages[step["keep"] :] = added
                self.mail.update(step["mail"])
        except (ValueError, KeyError, TypeError) as error:
            raise SupervisorError(
                f"{self.path} is damaged: move it away to start afresh"
            ) from error
        self._size = data.rfind(b"\n") + 1

    async def store(self, messages: Sequence[ModelMessage], mail: Iterable[str] = ()) -> None:
        """Return once the conversation, as it now stands, would survive a power cut."""
        # The instructions are the same in every request, and are built anew at each start.
        now = [
            replace(m, instructions=None) if isinstance(m, ModelRequest) else m for m in messages
        ]
        pairs = enumerate(zip(self.messages, now, strict=False))
        keep = next((n for n, (old, new) in pairs if old != new), min(len(self.messages), len(now)))
        added = ModelMessagesTypeAdapter.dump_python(now[keep:], mode="json")
        ids = list(mail)
        step = {"keep": keep, "messages": added, "mail": ids}
        if (shown := self._redactor.redact_texts(added)) != added:
            step["shown"] = shown
        await uninterrupted(asyncio.to_thread(self._append, json.dumps(step)))
        self.messages = now
        self.mail.update(ids)

    def _append(self, line: str) -> None:
        head = "" if self._size else json.dumps({"format": FORMAT}) + "\n"
        with open(self.path, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.truncate(self._size)
            written = file.write(f"{head}{line}\n".encode())
        flush(self.path)
        if head:
            flush(self.path.parent)
        self._size += written

"""What a run's own console shows from the run's folder: logs, conversations and the diff.

The run's own relay asks for these on each request, and stores nothing of them.

A run does not store its secrets, so a run that is opened again cannot know what to hide. Logs and
conversations are therefore redacted when they are written, and an agent's diff when the agent ends.
"""

import json
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from sandbank_agent.quoting import cut

from ..errors import SupervisorError
from ..redaction import Redactor
from ..runs import LOG, agent_folder
from ..workspace import NotFound
from .folder import agent_patch

MAX_LOG = 256 * 1024
"""Bytes from the end of a log."""
MAX_CONVERSATION = 2_000_000
"""Characters from the end of a conversation."""
MAX_TURN = 100_000
MAX_DIFF = 1_000_000
"""Characters from the beginning of a diff."""

Turn = tuple[str, str | None, Any]
"""A role, the tool's name if it is a call or an output, and the content."""

_ROLES = {
    "system-prompt": "system",
    "user-prompt": "user",
    "text": "model",
    "thinking": "thinking",
    "tool-call": "call",
    "tool-return": "output",
    "retry-prompt": "output",
}


@dataclass(frozen=True)
class RunView:
    """Implements the relay's `RunFolder`."""

    folder: Path
    redactor: Redactor
    is_over: bool = False

    def read(self, agent: str, part: str) -> dict[str, Any] | None:
        read = {"log": self._log, "conversation": self._conversation, "diff": self._diff}[part]
        try:
            return read(agent)
        except (OSError, ValueError, KeyError, TypeError, SupervisorError) as error:
            return {"note": self.redactor.redact(f"The {part} cannot be read: {error}")}

    def _log(self, agent: str) -> dict[str, Any] | None:
        path = agent_folder(self.folder, agent) / LOG
        data = _end_of(Path(f"{path}.1"), MAX_LOG + 1) + _end_of(path, MAX_LOG + 1)
        if not data:
            return None
        note = "This is the end of the log. `sandbank logs` prints all of it."
        text = self.redactor.redact(data[-MAX_LOG:].decode(errors="replace"))
        return {"text": text, "note": note if len(data) > MAX_LOG else None}

    def _diff(self, agent: str) -> dict[str, Any] | None:
        try:
            patch = agent_patch(self.folder, agent, None if self.is_over else self.redactor)
        except NotFound:
            return {
                "note": "There is no diff, because this agent was given no copy of a folder, its "
                "copy was deleted, or Sandbank 0.1.0 ran it."
            }
        if patch is None:
            return {
                "note": "This agent's diff was not stored, usually because the run was killed, and "
                "the console cannot hide the secrets in its files. `sandbank diff` prints the "
                "team's work as it is."
            }
        text = self.redactor.redact(patch.decode(errors="replace"))
        note = "This is the beginning of the diff. `sandbank diff` prints the team's whole work."
        if not text:
            return None
        return {"text": text[:MAX_DIFF], "note": note if len(text) > MAX_DIFF else None}

    def _conversation(self, agent: str) -> dict[str, Any] | None:
        folder = agent_folder(self.folder, agent)
        readers = {
            "conversation.jsonl": _model_turns,
            "claude-code.jsonl": _claude_code_turns,
            "acp.jsonl": _acp_turns,
        }
        for name, turns_in in readers.items():
            if (path := folder / name).exists():
                return self._latest(turns_in(_entries(path)), path)
        return None

    def _latest(self, turns: Iterable[Turn], path: Path) -> dict[str, Any]:
        kept, size, note = deque[dict[str, Any]](), 0, None
        for role, name, content in turns:
            text = cut(self.redactor.redact(_as_text(content)), MAX_TURN)
            kept.append({"role": role, "name": name, "text": text})
            size += len(text)
            while size > MAX_CONVERSATION:
                size -= len(kept.popleft()["text"])
                note = f"This is the end of the conversation. All of it is in `{path}`."
        return {"turns": list(kept), "note": note}


def _end_of(path: Path, size: int) -> bytes:
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - size))
        return file.read(size)
    return b""


def _entries(path: Path) -> Iterator[Any]:
    """Yields the JSON on each line, except for a last line that is still being written."""
    with path.open("rb") as file:
        yield from (json.loads(line) for line in file if line.endswith(b"\n"))


def _model_turns(steps: Iterable[Any]) -> Iterator[Turn]:
    """Yields each turn as it was first said, even if compaction later shortened or dropped it."""
    seen = set()
    for message in chain.from_iterable(s.get("shown") or s.get("messages", ()) for s in steps):
        for index, part in enumerate(message["parts"]):
            kind, when = part["part_kind"], part.get("timestamp") or message.get("timestamp")
            identity = (kind, when, part.get("tool_call_id") or index)
            if kind in _ROLES and identity not in seen:
                seen.add(identity)
                content = _parsed(part["args"]) if kind == "tool-call" else part["content"]
                yield _ROLES[kind], part.get("tool_name"), content


def _claude_code_turns(entries: Iterable[Any]) -> Iterator[Turn]:
    tools = {}
    for entry in entries:
        speaker = "model" if entry["type"] == "assistant" else "user"
        content = entry["message"]["content"]
        for block in [{"type": "text", "text": content}] if isinstance(content, str) else content:
            match block["type"]:
                case "text":
                    yield speaker, None, block["text"]
                case "thinking":
                    yield "thinking", None, block["thinking"]
                case "tool_use":
                    tools[block["id"]] = block["name"]
                    yield "call", block["name"], block["input"]
                case "tool_result":
                    yield "output", tools.get(block["tool_use_id"]), block.get("content")


def _acp_turns(entries: Iterable[Any]) -> Iterator[Turn]:
    return ((entry["role"], entry.get("name"), entry["content"]) for entry in entries)


def _parsed(arguments: Any) -> Any:
    with suppress(ValueError, TypeError):
        return json.loads(arguments)
    return arguments


def _as_text(content: Any) -> str:
    """Formats content for reading. A field with several lines goes below its name, unescaped."""
    match content:
        case str():
            return content
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "image"} | {"kind": "binary"}:
            return "[an image or another file]"
        case list():
            return "\n".join(map(_as_text, content))
        case dict():
            fields = ((name, _as_text(value)) for name, value in content.items() if value != "")
            return "\n".join(
                f"{name}:\n{text.rstrip()}" if "\n" in text else f"{name}: {text}"
                for name, text in fields
            )
    return json.dumps(content)

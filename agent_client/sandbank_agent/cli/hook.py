"""`sandbank-agent hook`: Claude Code runs it after each tool call, and before it stops."""

from __future__ import annotations

import json
import os
from contextlib import suppress

from ..client import AsyncClient
from ..errors import ConfigError, SandbankError
from ..handover import LEASE, take
from ..transport.config import Config
from ..waiting import block

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

AFTER_TOOL = ("PostToolUse", "PostToolUseFailure")
#: The hook soon gives up on a relay that is not running, but it waits for a busy relay's answer.
RETRY_FOR, SILENCE = 1.0, 10.0
#: If a hook blocks 8 stops in a row, Claude Code stops anyway and drops the hook's messages.
MAX_REFUSALS = 7


def hook_settings(command: str) -> dict[str, Any]:
    """Returns the value of `hooks` in Claude Code's settings. A shell runs `command`."""
    hooks = [{"type": "command", "command": command, "timeout": 30}]
    after_tool = {event: [{"matcher": "*", "hooks": hooks}] for event in AFTER_TOOL}
    return {**after_tool, "Stop": [{"hooks": hooks}]}


async def run(given: bytes, write: Callable[[str], None]) -> None:
    """Answers one event. Mail is acknowledged only once `write` has returned."""
    event = _event(given)
    name = event["hook_event_name"]
    # Claude Code's own sub-agents run the hooks too, but the mail is for the main conversation.
    if event.get("agent_id") or not os.environ.get("SANDBANK_SESSION_ID"):
        return
    config = Config(transport="http", retry_for=RETRY_FOR, lease=LEASE)
    config.silence = SILENCE
    if name != "Stop":
        await _deliver(config, lambda text: write(_context(name, text)))
        return
    stops = _StopCounter(config, event)
    if not (stops.add() and await _deliver(config, lambda text: write(_refusal(text)))):
        stops.clear()


async def _deliver(config: Config, hand_over: Callable[[str], None]) -> bool:
    """Passes the new messages to `hand_over`, and returns whether there were any."""
    reader = AsyncClient(config, block)
    try:
        text, messages = await take(reader, 0)
        if messages:
            hand_over(text)
            reader._inbox.mark_handled(messages)
    finally:
        # Claude Code drops the output of a hook that fails. It is better to succeed, because
        # a message that could not be acknowledged is merely delivered again.
        with suppress(SandbankError):
            await reader.close()
    return bool(messages)


def _context(event: str, text: str) -> str:
    return json.dumps({"hookSpecificOutput": {"hookEventName": event, "additionalContext": text}})


def _refusal(text: str) -> str:
    return json.dumps({"decision": "block", "reason": text})


def _event(given: bytes) -> dict[str, Any]:
    handled = (*AFTER_TOOL, "Stop")
    with suppress(ValueError, RecursionError):
        event = json.loads(given.decode("utf-8-sig", "replace"))
        if isinstance(event, dict) and event.get("hook_event_name") in handled:
            return event
    raise ConfigError(
        f"hook expects one of Claude Code's events {', '.join(handled)} as JSON on standard "
        "input. `sandbank join --format claude` prints the settings"
    )


class _StopCounter:
    """Counts a conversation's attempts to stop, in a file with one byte for each."""

    def __init__(self, config: Config, event: dict[str, Any]) -> None:
        from hashlib import sha256

        key = sha256(ascii([config.token, event.get("session_id")]).encode()).hexdigest()[:32]
        self._path = os.path.join(os.environ.get("TMPDIR") or "/tmp", f"sandbank-stops-{key}")
        self._is_first = not event.get("stop_hook_active")

    def add(self) -> bool:
        """Counts an attempt to stop, and returns whether the hook may block it."""
        flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_APPEND
        try:
            with open(os.open(self._path, flags, 0o600), "ab", buffering=0) as file:
                if self._is_first:
                    file.truncate(0)
                file.write(b".")
                return file.tell() <= MAX_REFUSALS
        except OSError:  # Without a count, only the first attempt is sure to be within the limit.
            return self._is_first

    def clear(self) -> None:
        with suppress(OSError):
            os.unlink(self._path)

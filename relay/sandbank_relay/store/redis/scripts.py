"""The Lua scripts, and the encoding of the commands that call them."""

import hashlib
from collections.abc import Sequence
from importlib.resources import files
from typing import NamedTuple

from ... import limits
from .. import steps
from .keys import FORMAT, slot_of

_CONSTANTS = {
    "FORMAT": FORMAT,
    "PAGE_BYTES": limits.PAGE_BYTES,
    "BROADCAST_BYTES": limits.BROADCAST_BYTES,
    "DELIVERY_ATTEMPTS": limits.DELIVERY_ATTEMPTS,
    "IDEMPOTENCY_KEYS": limits.IDEMPOTENCY_KEYS,
    "IDEMPOTENCY_MS": limits.IDEMPOTENCY_MS,
    "ORCHESTRATOR": repr(steps.ORCHESTRATOR),
    "EVENTS": repr(steps.EVENTS),
    "LETTER": repr(steps.LETTER),
    "QUESTION": repr(steps.QUESTION),
    "INBOX_TOPIC": repr(steps.inbox_topic("")),
    "HISTORY": "{" + ", ".join(f"[{kind!r}] = true" for kind in steps.HISTORY) + "}",
}


def _bulk(*parts: str | bytes) -> bytes:
    encoded = [part.encode() if isinstance(part, str) else part for part in parts]
    return b"".join([b"$%d\r\n%b\r\n" % (len(part), part) for part in encoded])


def encode_command(*parts: str | bytes) -> bytes:
    return b"*%d\r\n%b" % (len(parts), _bulk(*parts))


class Script:
    """Files joined into one script. Each can use the constants, and the locals of earlier ones."""

    def __init__(self, *names: str) -> None:
        parts = [f"local {name} = {value}" for name, value in _CONSTANTS.items()]
        parts += [files(__package__).joinpath("lua", f"{name}.lua").read_text() for name in names]
        self.source = "\n".join(parts)
        self._sha = hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest()

    def bind(self, keys: Sequence[str], *arguments: str | bytes) -> "ScriptCall":
        """Fixes the keys, which must share a hash slot, and every argument but the last."""
        parts = ("EVALSHA", self._sha, str(len(keys)), *keys, *arguments)
        return ScriptCall(slot_of(keys[0]), parts)


class Command(NamedTuple):
    slot: int
    encoded: bytes


class ScriptCall:
    """A script's command that lacks only its last argument. The rest is encoded once."""

    def __init__(self, slot: int, parts: Sequence[str | bytes]) -> None:
        self._slot, self._head = slot, b"*%d\r\n%b" % (len(parts) + 1, _bulk(*parts))

    def __call__(self, last: bytes) -> Command:
        return Command(self._slot, b"%b$%d\r\n%b\r\n" % (self._head, len(last), last))


COMMIT = Script(
    *("buffers", "session", "failover", "events", "records", "messages"),
    *("leases", "take", "once", "inboxes", "commit"),
)
DROP = Script("drop")
INDEX = Script("index")
FORBIDDEN = Script("forbidden")

LOAD_ALL = [encode_command("SCRIPT", "LOAD", script.source) for script in (COMMIT, DROP, INDEX)]

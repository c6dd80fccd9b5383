"""Messages and events as callers see them.

Their bodies are stored as JSON objects. What only the store knows (ids, times, attempts) is spliced
in front, so a payload is never parsed.
"""

import time
from functools import lru_cache

from msgspec import Raw, Struct
from msgspec.json import decode, encode

from .store.steps import Event, Letter, Message, Record


class Body(Struct, gc=False, omit_defaults=True, rename={"sender": "from"}):
    """The fields of a message that come from its sender."""

    sender: str
    to: str | None
    type: str
    priority: str
    payload: Raw
    ask: bool = False
    traceparent: str | None = None
    tracestate: str | None = None


def timestamp(ms: int) -> str:
    return _timestamp(ms).decode()


@lru_cache(maxsize=256)
def _timestamp(ms: int) -> bytes:
    second = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(ms // 1000))
    return f"{second}.{ms % 1000:03}Z".encode()


_MESSAGE = b'{"id":"%d","timestamp":"%b","attempt":%d,%b'
_PUSH = b'{"jsonrpc":"2.0","method":"message","params":%b}' % _MESSAGE


def message(stored: Message) -> Raw:
    return Raw(_MESSAGE % (stored.id, _timestamp(stored.at), stored.attempt, stored.body[1:]))


def pushes(messages: list[Message]) -> list[bytes]:
    """Returns a `message` notification for each message."""
    return [_PUSH % (m.id, _timestamp(m.at), m.attempt, m.body[1:]) for m in messages]


def letter(record: Record) -> dict[str, object]:
    dead = decode(record.value, type=Letter)
    stored = Message(dead.id, dead.at, dead.steer, max(dead.attempt, 1), bytes(dead.body))
    return {
        "id": record.key,
        "inbox": dead.inbox,
        "reason": dead.reason,
        "message": message(stored),
    }


def event(stored: Event) -> dict[str, object]:
    return {
        "seq": stored.seq,
        "timestamp": timestamp(stored.at),
        "kind": stored.kind,
        "agent": stored.agent,
        "data": event_data(stored),
    }


def event_data(stored: Event) -> Raw:
    match stored.kind:
        case "message.sent":
            return message(Message(stored.seq, stored.at, False, 1, stored.data))
        case "message.dead":
            return _with({"id": str(stored.seq), "inbox": stored.agent}, stored.data)
        case "context.changed":
            return _with({"version": stored.seq}, stored.data)
        case "lock.acquired":
            return _with({"fence": stored.seq}, stored.data)
        case "job.added":
            return _with({"id": str(stored.seq)}, stored.data)
        case _:
            return Raw(stored.data)


def _with(fields: dict[str, object], data: bytes) -> Raw:
    return Raw(encode(fields)[:-1] + b"," + data[1:])

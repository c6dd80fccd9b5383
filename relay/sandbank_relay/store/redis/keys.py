"""The names of our keys. The keys of one script share a hash tag, as Redis Cluster requires."""

from urllib.parse import quote

from redis.crc import key_slot

FORMAT = 1

INDEX = [
    f"sandbank:index:{{/}}:{part}"  # no session has this tag, since a slash in its id is quoted
    for part in ("format", "nodes", "sessions", "used", "due")
]

_PARTS = (
    *("head", "inboxes", "messages", "places", "timers", "once", "once-order"),
    *("records", "by-key", "by-version", "dues", "events"),
)


def of_session(session: str) -> list[str]:
    """A session's keys, in the order in which lua/session.lua takes and explains them."""
    # The health check reads a session with an empty id, and Redis would ignore an empty tag.
    tag = quote(session, safe="") or "/"
    return [f"sandbank:session:{{{tag}}}:{part}" for part in _PARTS]


def slot_of(key: str) -> int:
    """The hash slot by which Redis Cluster assigns this key to a shard."""
    return key_slot(key.encode())


def channel(database: int) -> str:
    """Redis shares its channels among all its databases."""
    return f"sandbank:wakeups:{database}"

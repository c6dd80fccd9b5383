"""The guards and operations on records and events."""

from ..steps import (
    Below,
    Count,
    Delete,
    Emit,
    Event,
    Events,
    Exists,
    Get,
    Keys,
    Put,
    Record,
    Refusal,
    Room,
    Scan,
    Since,
    Tally,
    Unchanged,
    Used,
    Version,
    numbered,
)
from .database import SQL
from .session import Refused, Session, page


def _version_and_size(session: Session, kind: str, key: str) -> tuple[int, int]:
    found = session.db.execute(SQL["record_version_and_size"], (session.id, kind, key))
    return found.fetchone() or (0, 0)


def check_version(session: Session, guard: Version) -> None:
    if _version_and_size(session, guard.kind, guard.key)[0] != guard.version:
        raise Refused(Refusal.STALE)


def check_unchanged(session: Session, guard: Unchanged) -> None:
    if since(session, Since(guard.kind, guard.since, guard.prefix, 1)):
        raise Refused(Refusal.STALE)


def check_exists(session: Session, guard: Exists) -> None:
    if not _version_and_size(session, guard.kind, guard.key)[0]:
        raise Refused(Refusal.MISSING)


def check_below(session: Session, guard: Below) -> None:
    full = session.tallies[guard.kind].count >= guard.limit
    if full and not _version_and_size(session, guard.kind, guard.key)[0]:
        raise Refused(Refusal.LIMIT)


def check_room(session: Session, guard: Room) -> None:
    if session.tallies[guard.kind].size + guard.size > guard.limit:
        raise Refused(Refusal.LIMIT)


def select(session: Session, query: str, *arguments: object) -> list[Record]:
    return [Record(*row) for row in page(session.db.execute(SQL[query], (session.id, *arguments)))]


def get(session: Session, op: Get) -> Record | None:
    row = session.db.execute(SQL["get_record"], (session.id, op.kind, op.key)).fetchone()
    return Record(*row) if row else None


def scan(session: Session, op: Scan) -> list[Record]:
    first = max(op.prefix, op.after + "\x01") if op.after else op.prefix  # no key holds a NUL
    return select(session, "scan_records", op.kind, first, op.prefix, op.limit)


def keys(session: Session, op: Keys) -> list[str]:
    rows = session.db.execute(SQL["record_keys"], (session.id, op.kind, op.prefix, op.prefix))
    return [key for (key,) in rows]


def since(session: Session, op: Since) -> list[Record]:
    return select(session, "records_since", op.kind, op.after, op.prefix, op.prefix, op.limit)


def count(session: Session, op: Count) -> Tally:
    tally = session.tallies[op.kind]
    return Tally(tally.count, tally.size, tally.forgotten)


def used(session: Session, op: Used) -> int:
    return session.used


def put(session: Session, op: Put, version: int | None = None) -> None:
    due = None if op.due_in is None else session.now + op.due_in
    key = numbered(op.key, session.stamp) if op.is_numbered else op.key
    old_version, old_size = _version_and_size(session, op.kind, key)
    row = (session.id, op.kind, key, version or session.stamp, session.now, due, op.value)
    session.db.execute(SQL["put_record"], row)
    session.count(op.kind, not old_version, len(op.value) - old_size)
    session.stamp_is_used = True
    if due is not None:
        session.set_deadline(due)


def make_due(session: Session, kind: str, key: str) -> None:
    if session.db.execute(SQL["set_record_due"], (session.now, session.id, kind, key)).rowcount:
        session.set_deadline(session.now)
        session.changed_due = True


def delete(session: Session, op: Delete) -> None:
    version, size = _version_and_size(session, op.kind, op.key)
    if version:
        session.db.execute(SQL["delete_record"], (session.id, op.kind, op.key))
        session.count(op.kind, -1, -size)


def emit(session: Session, op: Emit) -> None:
    session.emit(op.kind, op.agent, op.data)


def events(session: Session, op: Events) -> list[Event]:
    return session.events.read(op.after, op.limit)

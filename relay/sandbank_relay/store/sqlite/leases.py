"""How leases end: in an acknowledgement, another attempt or a dead letter."""

from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from msgspec import Raw
from msgspec.json import encode

from ... import limits
from ..steps import (
    LETTER,
    QUESTION,
    Ack,
    Expire,
    Extend,
    Letter,
    Nack,
    Put,
    Record,
    Release,
    numbered,
)
from . import records
from .database import SQL
from .inbox import Inbox, Recent
from .session import Session

_holder = attrgetter("owner", "steer")


class Entry(NamedTuple):
    """A message without its body."""

    rowid: int
    id: int
    steer: bool
    owner: str | None
    attempt: int
    expires: int | None


def id_list(ids: list[int]) -> bytes:
    return b'{"ids":["%b"]}' % encode(ids)[1:-1].replace(b",", b'","')


def find(session: Session, query: str, inbox: Inbox, *arguments: object) -> list[Entry]:
    session.write_messages(inbox)
    return [Entry(*row) for row in session.db.execute(SQL[query], (inbox.id, *arguments))]


def ack(session: Session, op: Ack) -> None:
    inbox = session.actor
    acked, others, leased = [], [], inbox.leased
    removed: list[Recent] = []
    for id in op.ids:
        if recent := leased.pop(id, None) or inbox.pop_ready(id):
            acked.append(id)
            removed.append(recent)
            if recent.has_row:
                session.gone_messages.append((inbox.id, recent.steer, id))
        else:
            others.append(id)
    for (owner, steer), same in groupby(removed, _holder):
        sizes = [len(recent.body) for recent in same]
        session.count_messages(inbox, steer, -len(sizes), -sum(sizes))
        inbox.free_place(owner, steer, len(sizes))
    if others:
        acked += _ack_rows(session, inbox, others)
    if acked:
        acked.sort()
        session.emit("message.acked", inbox.name, id_list(acked))
        session.wake_if_ready(inbox)


def _ack_rows(session: Session, inbox: Inbox, ids: list[int]) -> list[int]:
    session.delete_gone_messages()
    rows = session.db.execute(SQL["ack_messages"], (inbox.id, str(ids))).fetchall()
    for _, steer, owner, size in rows:
        session.count_messages(inbox, steer, -1, -size)
        inbox.free_place(owner, steer)
    return [row[0] for row in rows]


def nack(session: Session, op: Nack) -> None:
    inbox = session.actor
    for entry in find(session, "messages_by_id", inbox, str(op.ids)):
        if entry.owner is None:
            continue
        if op.delay:
            session.db.execute(SQL["disown_message"], (session.now + op.delay, entry.rowid))
            session.set_deadline(session.now + op.delay, inbox)
            inbox.free_place(entry.owner, entry.steer)
            session.wake_if_ready(inbox)
        else:
            end(session, inbox, entry)


def extend(session: Session, op: Extend) -> None:
    renew(session, op.ids, op.lease)


def renew(session: Session, ids: list[int], lease: int) -> None:
    until = session.now + lease
    session.write_messages(session.actor)
    if session.db.execute(SQL["extend_leases"], (until, session.actor.id, str(ids))).rowcount:
        session.set_deadline(until, session.actor)


def release(session: Session, op: Release) -> None:
    for entry in find(session, "leases_of_owner", session.actor, op.owner):
        end(session, session.actor, entry)


def expire(session: Session, op: Expire) -> list[Record]:
    for inbox in session.inboxes.values():
        expire_inbox(session, inbox)
    [(record_due,)] = session.db.execute(SQL["next_record_due"], (session.id,))
    dues = [record_due, *(inbox.due for inbox in session.inboxes.values())]
    session.due = min((due for due in dues if due is not None), default=None)
    session.changed_due = True
    return records.select(session, "due_records", session.now, op.limit)


def expire_inbox(session: Session, inbox: Inbox) -> None:
    if inbox.due is None or inbox.due > session.now:
        return
    for entry in find(session, "due_messages", inbox, session.now):
        end(session, inbox, entry)
    [(inbox.due,)] = session.db.execute(SQL["next_message_due"], (inbox.id,))
    session.changed_inboxes.add(inbox)


def end(session: Session, inbox: Inbox, entry: Entry) -> None:
    """Makes a message ready again, unless its attempts or its time are used up."""
    if entry.attempt >= limits.DELIVERY_ATTEMPTS:
        bury(session, inbox, entry, "attempts")
    elif entry.expires is not None and entry.expires <= session.now:
        bury(session, inbox, entry, "expired")
    else:
        session.db.execute(SQL["disown_message"], (None, entry.rowid))
        inbox.free_place(entry.owner, entry.steer)
        inbox.first_ready[entry.steer] = 0
        if entry.expires is not None:
            session.set_deadline(entry.expires, inbox)
    session.wake_if_ready(inbox)


def bury(session: Session, inbox: Inbox, entry: Entry, reason: str) -> None:
    [(at, body)] = session.db.execute(SQL["delete_message"], (entry.rowid,)).fetchall()
    session.count_messages(inbox, entry.steer, -1, -len(body))
    inbox.free_place(entry.owner, entry.steer)
    seq = session.emit(
        "message.dead", inbox.name, encode({"reason": reason, "ids": [str(entry.id)]})
    )
    letter = Letter(inbox.name, reason, entry.id, at, bool(entry.steer), entry.attempt, Raw(body))
    records.put(session, Put(LETTER, str(seq), encode(letter)), version=seq)
    records.make_due(session, QUESTION, numbered("", entry.id))
    session.buried += 1

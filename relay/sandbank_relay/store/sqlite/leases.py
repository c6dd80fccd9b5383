"""Delivering messages under a lease, which ends in an ack, another attempt or a dead letter."""

from collections import Counter
from itertools import groupby, islice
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
    Message,
    Nack,
    Put,
    Record,
    Release,
    Take,
    Taken,
    numbered,
)
from . import records
from .database import SQL
from .session import CachedMessage, Inbox, Session, page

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
    removed: list[CachedMessage] = []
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
        inbox.free_slot(owner, steer, len(sizes))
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
        inbox.free_slot(owner, steer)
    return [row[0] for row in rows]


def nack(session: Session, op: Nack) -> None:
    inbox = session.actor
    for entry in find(session, "messages_by_id", inbox, str(op.ids)):
        if entry.owner is None:
            continue
        if op.delay:
            session.db.execute(SQL["disown_message"], (session.now + op.delay, entry.rowid))
            session.set_deadline(session.now + op.delay, inbox)
            inbox.free_slot(entry.owner, entry.steer)
            session.wake_if_ready(inbox)
        else:
            end(session, inbox, entry)


def extend(session: Session, op: Extend) -> None:
    until = session.now + op.lease
    session.write_messages(session.actor)
    if session.db.execute(SQL["extend_leases"], (until, session.actor.id, str(op.ids))).rowcount:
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
        inbox.free_slot(entry.owner, entry.steer)
        inbox.first_ready[entry.steer] = 0
        if entry.expires is not None:
            session.set_deadline(entry.expires, inbox)
    session.wake_if_ready(inbox)


def bury(session: Session, inbox: Inbox, entry: Entry, reason: str) -> None:
    [(at, body)] = session.db.execute(SQL["delete_message"], (entry.rowid,)).fetchall()
    session.count_messages(inbox, entry.steer, -1, -len(body))
    inbox.free_slot(entry.owner, entry.steer)
    seq = session.emit(
        "message.dead", inbox.name, encode({"reason": reason, "ids": [str(entry.id)]})
    )
    letter = Letter(inbox.name, reason, entry.id, at, bool(entry.steer), entry.attempt, Raw(body))
    records.put(session, Put(LETTER, str(seq), encode(letter)), version=seq)
    records.make_due(session, QUESTION, numbered("", entry.id))
    session.buried += 1


_LAST_ID = 2**63 - 1


def take(session: Session, op: Take) -> Taken:
    """For each priority, takes the messages in the table first, and then the cached ones."""
    inbox = session.actor
    expire_inbox(session, inbox)
    if op.resume is not None and (held := _take_again(session, inbox, op)):
        return Taken(held, again=True)
    if op.after or op.upto is not None:
        session.write_messages(inbox)
    messages: list[Message] = []
    size = op.size
    for steer in (True, False):
        if inbox.first_ready[steer] is None and not inbox.ready[steer]:
            continue
        limit = op.limit
        if op.window is not None:
            places = op.window - _leases(session, inbox).get((op.owner, steer), 0)
            limit = min(limit, len(messages) + places)
        if inbox.first_ready[steer] is not None and len(messages) < limit and size >= 0:
            size = _take_rows(session, op, steer, messages, limit - len(messages), size)
        if inbox.ready[steer] and len(messages) < limit and size >= 0:
            size = _take_recent(session, op, steer, messages, limit - len(messages), size)
    if messages:
        session.emit("message.delivered", inbox.name, id_list([m.id for m in messages]))
        if op.window is not None and not inbox.has_ready:
            session.topics.discard(inbox.topic)  # nothing is left to wake anyone for
    return Taken(messages)


def _take_rows(
    session: Session, op: Take, steer: bool, messages: list[Message], most: int, size: int
) -> int:
    """Takes messages from the table into `messages`. Returns what is left of `size`."""
    inbox = session.actor
    session.write_messages(inbox)
    first = max(inbox.first_ready[steer] or 0, op.after + 1)
    ready = session.db.execute(
        SQL["ready_messages"], (inbox.id, steer, first, op.upto or _LAST_ID, most)
    )
    taken = [Message(*row) for row in page(ready, size)]
    ready.close()
    taken_size = sum([len(message.body) for message in taken])
    if not op.after and op.upto is None:
        drained = len(taken) < most and taken_size <= size
        inbox.first_ready[steer] = None if drained else taken[-1].id + 1
    if taken:
        span = (inbox.id, steer, taken[0].id, taken[-1].id)
        if op.lease is None:
            session.db.execute(SQL["delete_ready_messages"], span)
        else:
            lease = (session.now + op.lease, op.owner)
            session.db.execute(SQL["lease_ready_messages"], (*lease, *span))
        _count_taken(session, op, steer, len(taken), taken_size)
        messages += taken
    return size - taken_size


def _take_recent(
    session: Session, op: Take, steer: bool, messages: list[Message], most: int, size: int
) -> int:
    """Takes cached messages into `messages`. Returns what is left of `size`."""
    inbox, before, left = session.actor, len(messages), size
    ready, hidden = inbox.ready[steer], session.now + (op.lease or 0)
    for recent in list(islice(ready.values(), most)):
        id = recent.id
        del ready[id]
        messages.append(Message(id, recent.at, steer, 1, recent.body))
        if op.lease is not None:
            recent.attempt, recent.hidden, recent.owner = 1, hidden, op.owner
            recent.is_saved = False
            inbox.leased[id] = recent
        elif recent.has_row:
            session.gone_messages.append((inbox.id, steer, id))
        left -= len(recent.body)
        if left < 0:
            break
    _count_taken(session, op, steer, len(messages) - before, size - left)
    return left


def _count_taken(session: Session, op: Take, steer: bool, count: int, size: int) -> None:
    inbox = session.actor
    if op.lease is None:
        session.count_messages(inbox, steer, -count, -size)
    else:
        session.set_deadline(session.now + op.lease, inbox)
        session.changed_inboxes.add(inbox)
        if inbox.leases is not None:
            inbox.leases[op.owner, steer] = inbox.leases.get((op.owner, steer), 0) + count


def _take_again(session: Session, inbox: Inbox, op: Take) -> list[Message]:
    counts = _leases(session, inbox)
    if op.lease is None or not (counts[op.owner, False] or counts[op.owner, True]):
        return []
    session.write_messages(inbox)
    owned = session.db.execute(SQL["owned_messages"], (inbox.id, op.owner, op.resume, op.limit))
    held = [Message(*row) for row in page(owned, op.size)]
    owned.close()
    extend(session, Extend([message.id for message in held], op.lease))
    return sorted(held, key=lambda message: not message.steer)


def _leases(session: Session, inbox: Inbox) -> Counter[tuple[str, bool]]:
    if inbox.leases is None:
        session.write_messages(inbox)
        rows = session.db.execute(SQL["count_leases"], (inbox.id,))
        inbox.leases = Counter({(owner, steer): count for owner, steer, count in rows})
    return inbox.leases

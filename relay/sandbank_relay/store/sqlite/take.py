"""Handing out messages: for each priority those in the table first, then the recent ones."""

from collections import Counter
from itertools import islice

from ..steps import Message, Take, Taken
from . import leases
from .database import SQL
from .inbox import Inbox
from .session import Session, page

_LAST_ID = 2**63 - 1


def take(session: Session, op: Take) -> Taken:
    inbox = session.actor
    leases.expire_inbox(session, inbox)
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
        session.emit("message.delivered", inbox.name, leases.id_list([m.id for m in messages]))
        if op.window is not None and not inbox.has_ready:
            session.topics.discard(inbox.topic)  # nothing is left to wake anyone for
    return Taken(messages)


def _take_rows(
    session: Session, op: Take, steer: bool, messages: list[Message], most: int, size: int
) -> int:
    """Adds to `messages`, and gives what is left of `size`."""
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
    """Adds to `messages`, and gives what is left of `size`."""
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
    leases.renew(session, [message.id for message in held], op.lease)
    return sorted(held, key=lambda message: not message.steer)


def _leases(session: Session, inbox: Inbox) -> Counter[tuple[str, bool]]:
    if inbox.leases is None:
        session.write_messages(inbox)
        rows = session.db.execute(SQL["count_leases"], (inbox.id,))
        inbox.leases = Counter({(owner, steer): count for owner, steer, count in rows})
    return inbox.leases

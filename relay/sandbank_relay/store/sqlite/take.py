"""Handing out messages."""

from collections import Counter

from ..steps import Message, Take, Taken, inbox_topic
from . import leases
from .database import SQL
from .session import Inbox, Session, page

_LAST_ID = 2**63 - 1


def take(session: Session, op: Take) -> Taken:
    inbox = session.actor
    leases.expire_inbox(session, inbox)
    if op.resume is not None and (held := _take_again(session, inbox, op)):
        return Taken(held, again=True)
    messages: list[Message] = []
    size = op.size
    for steer in (True, False):
        if inbox.first_ready[steer] is None:
            continue
        most = op.limit - len(messages)
        if op.window is not None:
            most = min(most, op.window - _leases(session, inbox)[op.owner, steer])
        if most > 0 and size >= 0:
            taken = _take_ready(session, inbox, op, steer, most, size)
            size -= sum([len(message.body) for message in taken])
            messages += taken
    if messages:
        session.emit("message.delivered", inbox.name, leases.id_list([m.id for m in messages]))
        if op.window is not None and inbox.first_ready == [None, None]:
            session.topics.discard(inbox_topic(inbox.name))  # nothing is left to wake anyone for
    return Taken(messages)


def _take_ready(
    session: Session, inbox: Inbox, op: Take, steer: bool, most: int, size: int
) -> list[Message]:
    session.write_messages()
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
    if not taken:
        return taken
    span = (inbox.id, steer, taken[0].id, taken[-1].id)
    if op.lease is None:
        session.db.execute(SQL["delete_ready_messages"], span)
        session.count_messages(inbox, steer, -len(taken), -taken_size)
    else:
        session.db.execute(SQL["lease_ready_messages"], (session.now + op.lease, op.owner, *span))
        session.set_deadline(session.now + op.lease, inbox)
        if inbox.leases is not None:
            inbox.leases[op.owner, steer] += len(taken)
    return taken


def _take_again(session: Session, inbox: Inbox, op: Take) -> list[Message]:
    counts = _leases(session, inbox)
    if op.lease is None or not (counts[op.owner, False] or counts[op.owner, True]):
        return []
    owned = session.db.execute(SQL["owned_messages"], (inbox.id, op.owner, op.resume, op.limit))
    held = [Message(*row) for row in page(owned, op.size)]
    owned.close()
    leases.renew(session, [message.id for message in held], op.lease)
    return sorted(held, key=lambda message: not message.steer)


def _leases(session: Session, inbox: Inbox) -> Counter[tuple[str, bool]]:
    if inbox.leases is None:
        rows = session.db.execute(SQL["count_leases"], (inbox.id,))
        inbox.leases = Counter({(owner, steer): count for owner, steer, count in rows})
    return inbox.leases

"""The operations that make inboxes and fill them."""

from ... import limits
from ..steps import (
    ORCHESTRATOR,
    Broadcast,
    Budget,
    Bury,
    Close,
    Enqueue,
    Fits,
    Holds,
    Oldest,
    Open,
    Pending,
    Refusal,
    Seal,
    Unacked,
    Waiting,
)
from . import leases
from .database import SQL, run_each
from .session import CachedMessage, Inbox, Refused, Session


def open_inbox(session: Session, op: Open) -> None:
    if inbox := session.inboxes.get(op.inbox):
        inbox.nonce = op.nonce
        for held in leases.find(session, "all_leases", inbox):
            leases.end(session, inbox, held)
    else:
        id = session.db.execute(SQL["add_inbox"], (session.id, op.inbox, op.nonce)).lastrowid
        assert id is not None
        inbox = session.inboxes[op.inbox] = Inbox(id, op.inbox, op.nonce)
    session.changed_inboxes.add(inbox)


def seal(session: Session, op: Seal) -> None:
    inbox = session.inboxes[op.inbox]
    inbox.sealed = True
    session.changed_inboxes.add(inbox)


def set_budget(session: Session, op: Budget) -> None:
    inbox = session.inboxes[op.inbox]
    inbox.budget = op.sends
    session.changed_inboxes.add(inbox)


def bury_all(session: Session, op: Bury | Close) -> None:
    inbox = session.inboxes[op.inbox]
    for entry in leases.find(session, "all_messages", inbox):
        leases.bury(session, inbox, entry, "recipient_gone")


def close(session: Session, op: Close) -> None:
    bury_all(session, op)
    inbox = session.inboxes.pop(op.inbox)
    session.write_keys()
    run_each(session.db, "drop_inbox", inbox.id)
    session.changed_inboxes.discard(inbox)


def pending(session: Session, op: Pending) -> dict[str, int]:
    return {name: inbox.normal + inbox.steer for name, inbox in session.inboxes.items()}


def oldest(session: Session, op: Oldest) -> int | None:
    for inbox in list(session.with_recent):
        session.write_messages(inbox)
    firsts = [
        at
        for inbox in session.inboxes.values()
        for steer, count in enumerate((inbox.normal, inbox.steer))
        if count
        for (at,) in session.db.execute(SQL["first_message"], (inbox.id, steer))
    ]
    return min(firsts, default=None)


def unacked(session: Session, op: Unacked | Holds) -> list[int]:
    inbox = session.inboxes.get(op.inbox)
    found = leases.find(session, "messages_by_id", inbox, str(op.ids)) if inbox else []
    return [entry.id for entry in found]


def waiting(session: Session, op: Waiting) -> list[int]:
    if (inbox := session.inboxes.get(op.inbox)) is None:
        return []
    session.write_messages(inbox)
    ids = [
        id
        for steer in (True, False)
        for (id,) in session.db.execute(SQL["waiting_messages"], (inbox.id, steer, op.limit))
    ]
    return sorted(ids)[: op.limit]


def check_holds(session: Session, guard: Holds) -> None:
    if len(unacked(session, guard)) < len(guard.ids):
        raise Refused(Refusal.STALE)


def check_fits(session: Session, guard: Fits) -> None:
    inbox = _recipient(session, guard.inbox, strict=True)
    if not _has_room(session, inbox, guard.normal, guard.steer, guard.size):
        raise Refused(Refusal.INBOX_FULL, inbox.name, [])


def enqueue(session: Session, op: Enqueue) -> None:
    if not op.is_free:
        _check_budget(session.actor)
    inbox = _recipient(session, op.inbox, op.strict)
    if not _has_room(session, inbox, not op.steer, op.steer, len(op.body)):
        raise Refused(Refusal.INBOX_FULL, inbox.name, [])
    _add(session, inbox, _send(session, op.body, op.is_free), op.body, op.steer, op.ttl)


def enqueue_all(session: Session, messages: list[Enqueue]) -> range | None:
    """A shortcut for ordinary messages to one inbox that has room for all. Returns their ids.

    In any other case it changes nothing, and returns None.
    """
    actor, now, name = session.actor, session.now, messages[0].inbox
    inbox = session.inboxes.get(name)
    bodies = [m.body for m in messages if m.inbox == name and not m.steer and m.ttl is None]
    size = sum(map(len, bodies))
    if len(bodies) < len(messages) or actor.budget is not None or inbox is None or inbox.sealed:
        return None
    if not _has_room(session, inbox, len(bodies), 0, size):
        return None
    ids, ready = session.emit_all("message.sent", actor.name, bodies, size), inbox.ready[False]
    for id, body in enumerate(bodies, ids.start):
        ready[id] = CachedMessage(False, id, now, None, body)
    session.with_recent.add(inbox)
    session.count_messages(inbox, False, len(bodies), size)
    session.topics.add(inbox.topic)
    return ids


def broadcast(session: Session, op: Broadcast) -> list[str]:
    _check_budget(session.actor)
    if len(op.body) * (len(session.inboxes) - 1) > limits.BROADCAST_BYTES:
        raise Refused(Refusal.LIMIT)
    id = _send(session, op.body)
    skipped = []
    for inbox in session.inboxes.values():
        if inbox is session.actor:
            continue
        if _has_room(session, inbox, not op.steer, op.steer, len(op.body)):
            _add(session, inbox, id, op.body, op.steer, None)
        else:
            skipped.append(inbox.name)
    return sorted(skipped)


def _check_budget(actor: Inbox) -> None:
    if actor.budget == 0:
        raise Refused(Refusal.BUDGET)


def _send(session: Session, body: bytes, is_free: bool = False) -> int:
    actor = session.actor
    if actor.budget is not None and not is_free:
        actor.budget -= 1
        session.changed_inboxes.add(actor)
    return session.emit("message.sent", actor.name, body)


def _recipient(session: Session, name: str, strict: bool) -> Inbox:
    inbox = session.inboxes.get(name)
    if not strict:
        return inbox or session.inboxes[ORCHESTRATOR]
    if inbox is None:
        raise Refused(Refusal.UNKNOWN_RECIPIENT, name, sorted(session.inboxes))
    if inbox.sealed:
        raise Refused(Refusal.RECIPIENT_GONE, name, [])
    return inbox


def _has_room(session: Session, inbox: Inbox, normal: int, steer: int, size: int) -> bool:
    most_normal, most_steer, largest = session.capacity
    return (
        (not normal or inbox.normal + normal <= most_normal)
        and (not steer or inbox.steer + steer <= most_steer)
        and inbox.size + size <= largest
    )


def _add(
    session: Session, inbox: Inbox, id: int, body: bytes, steer: bool, ttl: int | None
) -> None:
    expires = None
    if ttl is not None:
        expires = session.now + ttl
        session.set_deadline(expires, inbox)
    inbox.ready[steer][id] = CachedMessage(steer, id, session.now, expires, body)
    session.with_recent.add(inbox)
    session.count_messages(inbox, steer, 1, len(body))
    session.topics.add(inbox.topic)

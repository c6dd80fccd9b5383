"""Running steps inside the open transaction."""

import sys
from collections.abc import Callable
from typing import Any, cast

import msgspec

from ... import limits
from .. import steps
from ..steps import EVENTS, EnqueueEach, Outcome, Read, Refusal, Step
from . import inboxes, journal, leases, records
from .database import SQL
from .session import Capacity, Inbox, Refused, Session

_RUN: dict[type, Callable[[Session, Any], Any]] = {
    steps.Version: records.check_version,
    steps.Unchanged: records.check_unchanged,
    steps.Holds: inboxes.check_holds,
    steps.Exists: records.check_exists,
    steps.Below: records.check_below,
    steps.Room: records.check_room,
    steps.Fits: inboxes.check_fits,
    steps.Get: records.get,
    steps.Scan: records.scan,
    steps.Keys: records.keys,
    steps.Since: records.since,
    steps.Count: records.count,
    steps.Events: records.events,
    steps.Used: records.used,
    steps.Put: records.put,
    steps.Delete: records.delete,
    steps.Emit: records.emit,
    steps.Pending: inboxes.pending,
    steps.Oldest: inboxes.oldest,
    steps.Unacked: inboxes.unacked,
    steps.Waiting: inboxes.waiting,
    steps.Budget: inboxes.set_budget,
    steps.Open: inboxes.open_inbox,
    steps.Seal: inboxes.seal,
    steps.Bury: inboxes.bury_all,
    steps.Close: inboxes.close,
    steps.Enqueue: inboxes.enqueue,
    steps.Broadcast: inboxes.broadcast,
    steps.Take: leases.take,
    steps.Ack: leases.ack,
    steps.Nack: leases.nack,
    steps.Extend: leases.extend,
    steps.Release: leases.release,
    steps.Expire: leases.expire,
}


_UNLIMITED = Capacity(sys.maxsize, sys.maxsize, sys.maxsize)


def run_steps(session: Session, batch: list[Step]) -> list[Outcome]:
    """Runs one session's steps, and writes their effects to its journal or to its tables."""
    changes, clock = session.db.total_changes, session.clock
    outcomes: list[Outcome] = []
    effective: list[Step] = []
    fits_journal = True
    for step in batch:
        if step.ops and type(op := step.ops[0]) is EnqueueEach:
            outcomes.append(_enqueue_each(session, step, op, effective))
            continue
        before = session.clock
        outcomes.append(_run_step(session, step))
        for op in step.ops:
            if type(op) not in journal.OPERATIONS:
                fits_journal &= isinstance(op, Read) and session.clock == before
        if session.clock != before:
            effective.append(step)
    if session.events.unsaved and session.events.unsaved[-1].seq > clock:
        session.topics.add(EVENTS)
    if not fits_journal or session.db.total_changes != changes:
        session.save()
    elif effective:
        session.used = session.now
        if session.has_too_many_events() or not session.journal.append(session.now, effective):
            session.save()
    return outcomes


def replay_journal(session: Session) -> None:
    """Runs the journal's steps again. Limits do not apply, as they may have been lowered since."""
    capacity, session.capacity = session.capacity, _UNLIMITED
    for at, batch in session.journal.read():
        session.now = at
        for step in batch:
            _run_step(session, step)
    session.capacity = capacity
    session.save()


def _run_step(session: Session, step: Step) -> Outcome:
    stamp = session.stamp = session.clock + 1
    if step.actor is not None:
        actor = session.inboxes.get(step.actor)
        if actor is None or actor.nonce != step.nonce:
            return Outcome(stamp, session.now, [], Refusal.REVOKED)
        session.actor = actor
    if step.once is not None and (first := _recall(session, step.once)):
        return first
    session.stamp_is_used, results = False, []
    try:
        for guard in step.guards:
            _RUN[type(guard)](session, guard)
        for op in step.ops:
            results.append(_RUN[type(op)](session, op))
    except Refused as refused:
        return Outcome(stamp, session.now, refused.details, refused.refusal)
    if session.stamp_is_used and session.clock < stamp:
        session.clock = stamp
    if step.once is not None:
        _remember(session, step.once, results[0])
    if step.wakes:
        session.topics.update(step.wakes)
    return Outcome(stamp, session.now, results)


def _enqueue_each(session: Session, step: Step, op: EnqueueEach, effective: list[Step]) -> Outcome:
    """Runs a group of sends, and adds those that took effect to `effective`, for the journal."""
    name, nonce = step.actor, step.nonce
    outcome = _run_step(session, Step("", (), (), name, nonce))
    if outcome.refusal:
        return outcome
    singles = [
        Step("", (message,), (), name, nonce, key)
        for message, key in zip(op.messages, op.keys, strict=True)
    ]
    if _are_new(session.actor, op.keys) and (ids := inboxes.enqueue_all(session, op.messages)):
        _remember_all(session, cast(list[str], op.keys), ids)
        effective += singles
        outcome.results = [list(ids)]
        return outcome
    results: list[int | Outcome] = []
    for single in singles:
        before = session.clock
        result = _run_step(session, single)
        results.append(result if result.refusal else result.stamp)
        if session.clock != before:
            effective.append(single)
    outcome.results = [results]
    return outcome


def _are_new(actor: Inbox, keys: list[str | None]) -> bool:
    """Whether the keys rise from the actor's highest, as our client's do. Then none is a repeat."""
    last = (len(actor.top_key), actor.top_key)
    for key in keys:
        if key is None or (len(key), key) <= last:
            return False
        last = (len(key), key)
    return True


def _remember_all(session: Session, keys: list[str], stamps: range) -> None:
    actor, listed = session.actor, msgspec.json.encode(keys).decode()
    session.new_key_runs.append((actor.id, actor.keys + 1, session.now, stamps.start, listed))
    actor.top_key = keys[-1]
    _count_keys(session, len(keys))


def _recall(session: Session, key: str) -> Outcome | None:
    actor = session.actor
    if (len(key), key) > (len(actor.top_key), actor.top_key):  # so counters need no look-up
        actor.top_key = key
        return None
    if session.new_key_runs or (actor.id, key) in session.new_keys:
        session.write_keys()
    oldest = (actor.keys - limits.IDEMPOTENCY_KEYS - 1, session.now - limits.IDEMPOTENCY_MS)
    row = session.db.execute(SQL["find_key"], (actor.id, key, *oldest)).fetchone()
    if row is None:
        return None
    stamp, result = row
    return Outcome(stamp, session.now, [result and msgspec.json.decode(result)])


def _remember(session: Session, key: str, result: object) -> None:
    actor = session.actor
    encoded = None if result is None else msgspec.json.encode(result)
    row = (actor.id, key, actor.keys + 1, session.now, session.stamp, encoded)
    session.new_keys[actor.id, key] = row
    _count_keys(session, 1)


def _count_keys(session: Session, added: int) -> None:
    actor = session.actor
    actor.keys += added
    session.changed_inboxes.add(actor)
    if actor.keys % limits.IDEMPOTENCY_KEYS < added:
        session.db.execute(SQL["forget_keys"], (actor.id, actor.keys - limits.IDEMPOTENCY_KEYS - 1))

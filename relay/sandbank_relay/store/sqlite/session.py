"""A session and its inboxes as they are cached between commits, with their unsaved changes."""

import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec import Struct

from ... import limits
from ...settings import Settings
from ..steps import EVENTS, HISTORY, LETTER, Event, Refusal, Tally, inbox_topic
from .database import SQL
from .events import EventLog
from .journal import Journal


class CachedMessage(Struct, gc=False):
    """A message in memory. Most are acknowledged before they ever get a row."""

    steer: bool
    id: int
    at: int
    expires: int | None
    body: bytes
    attempt: int = 0
    hidden: int | None = None
    owner: str | None = None
    has_row: bool = False
    is_saved: bool = False


@dataclass(eq=False, slots=True)
class Inbox:
    id: int
    name: str
    nonce: str
    sealed: bool = False
    normal: int = 0
    steer: int = 0
    size: int = 0
    keys: int = 0
    top_key: str = ""
    due: int | None = None
    budget: int | None = None

    # The remaining fields are not stored. Pairs are indexed by `steer`: normal first, then steer.
    # `ready` and `leased` are the cached messages, which are newer than all those in the table.
    # In the table, no ready message has an id below `first_ready`, and None means that none is
    # ready. `leases` counts the leases by owner and priority, and is None until that is needed.
    ready: tuple[dict[int, CachedMessage], dict[int, CachedMessage]] = field(
        default_factory=lambda: ({}, {})
    )
    leased: dict[int, CachedMessage] = field(default_factory=dict)
    first_ready: list[int | None] = field(init=False)
    leases: Counter[tuple[str, bool]] | None = None
    topic: str = field(init=False)

    def __post_init__(self) -> None:
        self.topic = inbox_topic(self.name)
        self.first_ready = [0 if count else None for count in (self.normal, self.steer)]
        if not (self.normal or self.steer):
            self.leases = Counter()

    @property
    def recent(self) -> list[CachedMessage]:
        return [*self.leased.values(), *self.ready[False].values(), *self.ready[True].values()]

    @property
    def has_ready(self) -> bool:
        return bool(self.ready[False] or self.ready[True]) or self.first_ready != [None, None]

    def pop_ready(self, id: int) -> CachedMessage | None:
        return self.ready[False].pop(id, None) or self.ready[True].pop(id, None)

    def forget_recent(self) -> None:
        """Drops the cached messages. They must have been written to the table first."""
        self.leased.clear()
        for steer, ready in enumerate(self.ready):
            if ready and self.first_ready[steer] is None:
                self.first_ready[steer] = next(iter(ready))
            ready.clear()

    def free_slot(self, owner: str | None, steer: bool, count: int = 1) -> None:
        if owner is not None and self.leases is not None:
            if (left := self.leases[owner, steer] - count) > 0:
                self.leases[owner, steer] = left
            else:
                self.leases.pop((owner, steer), None)


_RECENT_MS = 1_000
_RECENT_BYTES = 1024 * 1024  # of one inbox


class Refused(Exception):
    """Ends a step, before it has written anything."""

    def __init__(self, refusal: Refusal, *details: Any) -> None:
        self.refusal, self.details = refusal, list(details)


class Capacity(NamedTuple):
    """How many normal and steer messages, and how many bytes, an inbox may hold."""

    normal: int
    steer: int
    size: int


class Session:
    actor: Inbox
    stamp: int
    stamp_is_used: bool

    def __init__(self, db: sqlite3.Connection, settings: Settings, row: tuple[Any, ...]) -> None:
        self.db = db
        self.id: int = row[0]
        self.clock: int = row[1]
        self.used: int = row[2]
        self.due: int | None = row[3]
        self.now = self.used
        self.capacity = Capacity(
            settings.max_inbox_messages, settings.max_inbox_steer, settings.max_inbox_bytes
        )
        self.inboxes = {row[1]: Inbox(*row) for row in db.execute(SQL["load_inboxes"], (self.id,))}
        self.tallies = defaultdict[str, Tally](Tally)
        for kind, *numbers in db.execute(SQL["load_tallies"], (self.id,)):
            self.tallies[kind] = Tally(*numbers)
        self._history = (settings.max_history_events, settings.max_history_bytes)
        self._history_kinds = (*HISTORY, LETTER) if settings.trims_dead_letters else HISTORY
        self._emitted = self.tallies[EVENTS]
        self.events, self.journal = EventLog(db, self.id, self._emitted), Journal(db, self.id)

        self.changed_inboxes: set[Inbox] = set()
        self.changed_tallies: set[str] = set()
        self.changed_due = False
        self.with_recent: set[Inbox] = set()
        self.gone_messages: list[tuple[int, bool, int]] = []
        self.new_keys: dict[tuple[int, str], tuple[Any, ...]] = {}
        self.new_key_runs: list[tuple[Any, ...]] = []  # each has the keys of one group of sends
        self.topics: set[str] = set()
        self.buried = 0

    def emit(self, kind: str, agent: str | None, data: bytes) -> int:
        """Appends an event, and returns its seq."""
        seq = self.clock = self.clock + 1
        self.events.unsaved.append(Event(seq, self.now, kind, agent, data))
        self._emitted.count += 1
        self._emitted.size += len(data)
        return seq

    def emit_all(self, kind: str, agent: str, datas: list[bytes], size: int) -> range:
        """Appends events whose data have this size in all, and returns their seqs."""
        first, now = self.clock + 1, self.now
        self.events.unsaved += [Event(n, now, kind, agent, d) for n, d in enumerate(datas, first)]
        self.clock += len(datas)
        self._emitted.count += len(datas)
        self._emitted.size += size
        return range(first, self.clock + 1)

    def count(self, kind: str, items: int, size: int) -> None:
        tally = self.tallies[kind]
        tally.count += items
        tally.size += size
        self.changed_tallies.add(kind)

    def count_messages(self, inbox: Inbox, steer: bool, items: int, size: int) -> None:
        if steer:
            inbox.steer += items
        else:
            inbox.normal += items
        inbox.size += size
        self.changed_inboxes.add(inbox)

    def set_deadline(self, due: int, inbox: Inbox | None = None) -> None:
        if self.due is None or due < self.due:
            self.due = due
        if inbox and (inbox.due is None or due < inbox.due):
            inbox.due = due
            self.changed_inboxes.add(inbox)

    def wake_if_ready(self, inbox: Inbox) -> None:
        if inbox.has_ready:
            self.topics.add(inbox.topic)

    def write_messages(self, inbox: Inbox) -> None:
        """Moves an inbox's cached messages to the table, so that a query can see them."""
        self._save_messages([inbox])
        inbox.forget_recent()
        self.with_recent.discard(inbox)

    def delete_gone_messages(self) -> None:
        if self.gone_messages:
            self.db.executemany(SQL["delete_message_by_id"], self.gone_messages)
            self.gone_messages.clear()

    def write_keys(self) -> None:
        if self.new_key_runs:
            self.db.executemany(SQL["add_keys"], self.new_key_runs)
            self.new_key_runs.clear()
        if self.new_keys:
            self.db.executemany(SQL["add_key"], self.new_keys.values())
            self.new_keys.clear()

    def free_memory(self, now: int) -> None:
        """Drops cached messages that are old or large. Call it only after `save`."""
        for inbox in list(self.with_recent):
            oldest = min([message.at for message in inbox.recent], default=0)
            if inbox.size > _RECENT_BYTES or oldest < now - _RECENT_MS:
                inbox.forget_recent()
                self.with_recent.remove(inbox)

    def has_too_many_events(self) -> bool:
        return self._is_past_history(self._emitted, percent=10)

    def save(self) -> None:
        """Brings the tables up to date."""
        self.journal.clear()
        self._save_messages(self.changed_inboxes)
        self.write_keys()
        if self.events.unsaved:
            self.events.save()
            self.changed_tallies.add(EVENTS)
        if not (self.changed_inboxes or self.changed_tallies or self.changed_due):
            return
        for kind in self.changed_tallies:
            tally = self.tallies[kind]
            if kind == EVENTS and self._is_past_history(tally, percent=1):
                self.events.trim(*self._history)
            elif kind in self._history_kinds and self._is_past_history(tally, percent=1):
                self._trim(kind, tally)
            row = (self.id, kind, tally.count, tally.size, tally.forgotten)
            self.db.execute(SQL["save_tally"], row)
        rows = [
            (i.nonce, i.sealed, i.normal, i.steer, i.size, i.keys, i.top_key, i.due, i.budget, i.id)
            for i in self.changed_inboxes
        ]
        self.db.executemany(SQL["save_inbox"], rows)
        if self.changed_inboxes or self.changed_tallies:
            self.used = self.now
        self.db.execute(SQL["save_session"], (self.clock, self.used, self.due, self.id))
        self.changed_inboxes.clear()
        self.changed_tallies.clear()
        self.changed_due = False

    def _save_messages(self, inboxes: Iterable[Inbox]) -> None:
        self.delete_gone_messages()
        rows = []
        for inbox in inboxes:
            for m in inbox.recent:
                if not m.is_saved:
                    m.is_saved = m.has_row = True
                    lease = (m.attempt, m.hidden, m.owner)
                    rows.append((inbox.id, m.steer, m.id, m.at, *lease, m.expires, m.body))
        if rows:
            self.db.executemany(SQL["put_message"], rows)

    def _is_past_history(self, tally: Tally, percent: int) -> bool:
        most, largest = self._history
        return (
            tally.count > most + most * percent // 100
            or tally.size > largest + largest * percent // 100
        )

    def _trim(self, kind: str, tally: Tally) -> None:
        """Forgets the oldest records of a history."""
        oldest = self.db.execute(SQL["oldest_records"], (self.id, kind))
        for version, size in oldest:
            if not self._is_past_history(tally, percent=0) and version != tally.forgotten:
                break
            tally.count -= 1
            tally.size -= size
            tally.forgotten = version
        oldest.close()
        self.db.execute(SQL["forget_records"], (self.id, kind, tally.forgotten))


def page(rows: Iterable[tuple[Any, ...]], size: int = limits.PAGE_BYTES) -> list[tuple[Any, ...]]:
    """Returns the first rows, up to the row at which their last columns exceed `size` bytes."""
    kept = []
    for row in rows:
        kept.append(row)
        size -= len(row[-1])
        if size < 0:
            break
    return kept

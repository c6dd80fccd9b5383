"""One session's counters, which are cached between commits and saved with each."""

import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ... import limits
from ...settings import Settings
from ..steps import EVENTS, HISTORY, Refusal, Tally
from .database import SQL


class Refused(Exception):
    """Ends a step, before it has written anything."""

    def __init__(self, refusal: Refusal, *details: Any) -> None:
        self.refusal, self.details = refusal, list(details)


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
    due: int | None = None
    budget: int | None = None

    # The rest is not stored. For each priority, no ready message has an id below `first_ready`,
    # and None means that none is ready. `leases` counts by owner and priority, once it is needed.
    first_ready: list[int | None] = field(default_factory=lambda: [0, 0])
    leases: Counter[tuple[str, bool]] | None = None


class Session:
    """A session, and what the open transaction has yet to write for it."""

    actor: Inbox
    stamp: int
    stamp_is_used: bool

    def __init__(self, db: sqlite3.Connection, settings: Settings, row: tuple[Any, ...]) -> None:
        self.db, self.settings = db, settings
        self.id: int = row[0]
        self.clock: int = row[1]
        self.used: int = row[2]
        self.due: int | None = row[3]
        self.now = self.used
        self.inboxes = {row[1]: Inbox(*row) for row in db.execute(SQL["load_inboxes"], (self.id,))}
        self.tallies = defaultdict[str, Tally](Tally)
        for kind, *numbers in db.execute(SQL["load_tallies"], (self.id,)):
            self.tallies[kind] = Tally(*numbers)

        self.changed_inboxes: set[Inbox] = set()
        self.changed_tallies: set[str] = set()
        self.changed_due = False
        self.new_events: list[tuple[Any, ...]] = []
        self.new_messages: list[tuple[Any, ...]] = []
        self.new_keys: dict[tuple[int, str], tuple[Any, ...]] = {}
        self.topics: set[str] = set()

    def emit(self, kind: str, agent: str | None, data: bytes) -> int:
        """Appends an event, and returns its seq."""
        self.clock += 1
        self.new_events.append((self.id, self.clock, self.now, kind, agent, data))
        return self.clock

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

    def write_messages(self) -> None:
        if self.new_messages:
            self.db.executemany(SQL["add_message"], self.new_messages)
            self.new_messages.clear()

    def write_keys(self) -> None:
        if self.new_keys:
            self.db.executemany(SQL["add_key"], self.new_keys.values())
            self.new_keys.clear()

    def write_events(self) -> None:
        if self.new_events:
            self.db.executemany(SQL["add_event"], self.new_events)
            self.count(EVENTS, len(self.new_events), sum([len(row[-1]) for row in self.new_events]))
            self.new_events.clear()
            self.topics.add(EVENTS)

    def save(self) -> None:
        self.write_messages()
        self.write_keys()
        self.write_events()
        if self.changed_inboxes or self.changed_tallies:
            self.used = self.now
        elif not self.changed_due:
            return
        for kind in self.changed_tallies:
            tally = self.tallies[kind]
            if kind == EVENTS or kind in HISTORY:
                self._trim(kind, tally)
            row = (self.id, kind, tally.count, tally.size, tally.forgotten)
            self.db.execute(SQL["save_tally"], row)
        rows = [
            (i.nonce, i.sealed, i.normal, i.steer, i.size, i.keys, i.due, i.budget, i.id)
            for i in self.changed_inboxes
        ]
        self.db.executemany(SQL["save_inbox"], rows)
        self.db.execute(SQL["save_session"], (self.clock, self.used, self.due, self.id))
        self.changed_inboxes.clear()
        self.changed_tallies.clear()
        self.changed_due = False

    def _trim(self, kind: str, tally: Tally) -> None:
        """Forgets the oldest of a history, once it is a hundredth past its limits."""
        most, largest = self.settings.max_history_events, self.settings.max_history_bytes
        if tally.count <= most + most // 100 and tally.size <= largest + largest // 100:
            return
        table, where = ("events", (self.id,)) if kind == EVENTS else ("records", (self.id, kind))
        oldest = self.db.execute(SQL[f"oldest_{table}"], where)
        for position, size in oldest:
            if tally.count <= most and tally.size <= largest and position != tally.forgotten:
                break
            tally.count -= 1
            tally.size -= size
            tally.forgotten = position
        oldest.close()
        self.db.execute(SQL[f"forget_{table}"], (*where, tally.forgotten))


def page(rows: Iterable[tuple[Any, ...]], size: int = limits.PAGE_BYTES) -> list[tuple[Any, ...]]:
    """The rows up to the one with which their last columns pass `size`."""
    kept = []
    for row in rows:
        kept.append(row)
        size -= len(row[-1])
        if size < 0:
            break
    return kept

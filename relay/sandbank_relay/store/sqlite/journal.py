"""The fast way to commit: one row holds the steps, instead of a row in each table they touch.

A session is its tables plus its journal, which is run again whenever the session is loaded. Saving
the session, a few times a second, moves the journal's effects to the tables and empties it. So the
fields of a `Step` and of these operations, and their meaning, are part of the file's format.
"""

import sqlite3
from collections.abc import Iterator

from msgspec import Raw, msgpack

from ..steps import Ack, Data, Emit, Enqueue, Step, Take
from .database import SQL

OPERATIONS = frozenset((Enqueue, Take, Ack, Emit))

_MOST_BYTES = 4 * 1024 * 1024
_ROW_BYTES = 512 * 1024  # past this, writing the data twice costs more than the journal saves
_ROWS = 2**20  # of one session; queries.sql has the same number


class _Entry(Data):
    """A `Step` that took effect. Its guards are known to hold."""

    session: str
    ops: list[Enqueue | Take | Ack | Emit]
    guards: Raw
    actor: str | None
    nonce: str
    once: str | None


_decode = msgpack.Decoder(list[_Entry]).decode


class Journal:
    def __init__(self, db: sqlite3.Connection, session: int) -> None:
        self._db, self._first = db, session * _ROWS
        self._rows = self._bytes = 0

    def read(self) -> Iterator[tuple[int, list[Step]]]:
        """The time and the steps of each commit. Call it once, before anything else."""
        span = (self._first, self._first + _ROWS)
        for at, entries in self._db.execute(SQL["read_journal"], span).fetchall():
            self._rows, self._bytes = self._rows + 1, self._bytes + len(entries)
            yield at, [Step("", e.ops, (), e.actor, e.nonce, e.once) for e in _decode(entries)]

    def append(self, at: int, steps: list[Step]) -> bool:
        """Returns False if the steps must go to the tables instead."""
        entries = msgpack.encode(steps)
        if len(entries) > _ROW_BYTES or self._bytes + len(entries) > _MOST_BYTES:
            return False
        self._db.execute(SQL["add_journal"], (self._first + self._rows, at, entries))
        self._rows, self._bytes = self._rows + 1, self._bytes + len(entries)
        return True

    def clear(self) -> None:
        if self._rows:
            self._db.execute(SQL["clear_journal"], (self._first, self._first + _ROWS))
            self._rows = self._bytes = 0

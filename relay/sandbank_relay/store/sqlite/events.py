"""A session's log of events. Many share a row, since a row costs more than an event."""

import sqlite3
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import closing
from operator import attrgetter

from msgspec import msgpack

from ... import limits
from ..steps import Event, Tally
from .database import SQL

_BLOCK_EVENTS = 128
_BLOCK_BYTES = 128 * 1024

_decode = msgpack.Decoder(list[Event]).decode
_seq, _data = attrgetter("seq"), attrgetter("data")


def _size(events: list[Event]) -> int:
    return sum(map(len, map(_data, events)))


class EventLog:
    def __init__(self, db: sqlite3.Connection, session: int, tally: Tally) -> None:
        self._db, self._session, self._tally = db, session, tally
        self.unsaved: list[Event] = []

    def read(self, after: int, limit: int) -> list[Event]:
        found, room = [], limits.PAGE_BYTES
        for event in self._after(after):
            found.append(event)
            room -= len(event.data)
            if room < 0 or len(found) == limit:
                break
        return found

    def save(self) -> None:
        for first in range(0, len(self.unsaved), _BLOCK_EVENTS):
            self._write(self.unsaved[first : first + _BLOCK_EVENTS])
        self.unsaved.clear()

    def trim(self, most: int, largest: int) -> None:
        """Deletes the oldest events, until at most `most` events and `largest` bytes remain."""
        tally = self._tally
        with closing(self._db.execute(SQL["oldest_events"], (self._session,))) as blocks:
            for last, count, size in blocks:
                if tally.count - count <= most and tally.size - size <= largest:
                    break
                tally.count, tally.size = tally.count - count, tally.size - size
                tally.forgotten = last
        [(block,)] = self._db.execute(SQL["read_events"], (self._session, last - 1)).fetchmany(1)
        events = _decode(block)
        while tally.count > most or tally.size > largest:
            event = events.pop(0)
            tally.count, tally.size = tally.count - 1, tally.size - len(event.data)
            tally.forgotten = event.seq
        self._db.execute(SQL["forget_events"], (self._session, last))
        if events:
            self._write(events)

    def _after(self, seq: int) -> Iterator[Event]:
        if not self.unsaved or seq + 1 < self.unsaved[0].seq:
            with closing(self._db.execute(SQL["read_events"], (self._session, seq))) as blocks:
                for (block,) in blocks:
                    events = _decode(block)
                    yield from events[bisect_right(events, seq, key=_seq) :]
        yield from self.unsaved[bisect_right(self.unsaved, seq, key=_seq) :]

    def _write(self, events: list[Event]) -> None:
        size, half = _size(events), len(events) // 2
        if half and size > _BLOCK_BYTES:
            self._write(events[:half])
            self._write(events[half:])
        else:
            row = (self._session, events[-1].seq, len(events), size, msgpack.encode(events))
            self._db.execute(SQL["add_events"], row)

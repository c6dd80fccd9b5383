"""Which agents have a socket open or a call in progress, on any node.

Each node keeps a record for each agent that has called it, and rewrites it only on a change. A
record that says "online" counts for as long as its node keeps beating.
"""

import secrets
from collections import Counter
from functools import partial
from typing import NamedTuple

from msgspec import Struct
from msgspec.json import decode, encode

from ..store.steps import Outcome, Put, Record, Refusal
from .committer import Committer
from .scope import Caller

KIND = "presence"
NODE_LIFETIME_MS = 5_000
_OUTAGE_MS = 2_000  # a node beats each second


class _Entry(Struct):
    nonce: str
    online: bool


class Sighting(NamedTuple):
    online: bool = False
    at: int = 0  # never, if 0


def prefix(name: str) -> str:
    return name + "\t"  # no name holds a control character


def name_in(record: Record) -> str:
    return record.key.partition("\t")[0]


class Presence:
    def __init__(self, committer: Committer) -> None:
        self.node = secrets.token_hex(6)
        self._beats: dict[str, int] = {}
        self._committer = committer
        self._present = Counter[Caller]()
        self._changed: set[Caller] = set()

    def enter(self, caller: Caller, *, at_once: bool = False) -> None:
        """Counts a socket or a call in, until `leave`."""
        if caller.nonce:
            key = _identity(caller)
            self._present[key] += 1
            if at_once:
                self._write(key)
            else:
                self._changed.add(key)

    def leave(self, caller: Caller) -> None:
        if caller.nonce:
            key = _identity(caller)
            self._present[key] -= 1
            if not self._present[key]:
                del self._present[key]
            self._changed.add(key)

    def flush(self) -> None:
        changed, self._changed = self._changed, set()
        for caller in changed:
            self._write(caller)

    def note_beats(self, beats: dict[str, int]) -> None:
        """Nodes that lived when the store went out of reach get time to find it again."""
        now = beats[self.node]
        before = self._beats.get(self.node, now)
        for node, at in self._beats.items():
            if node in beats:
                excused = now - before > _OUTAGE_MS and at + NODE_LIFETIME_MS > before
                beats[node] = now if excused else max(at, beats[node])
        self._beats = beats

    def touch_sessions(self) -> None:
        """Keeps a session from expiring while it has a socket that does nothing."""
        self._changed.update({caller.session: caller for caller in self._present}.values())

    def sighting(self, caller: Caller, records: list[Record], now: int) -> Sighting:
        """What this node knows of an agent, together with the records of all nodes."""
        key = _identity(caller)
        sightings = [Sighting(False, now if key in self._changed else 0)]
        if key in self._present:
            sightings.append(Sighting(True, now))
        for record in records:
            entry = decode(record.value, type=_Entry)
            if entry.nonce != caller.nonce:
                continue
            node = record.key.rpartition("\t")[2]
            if entry.online and node != self.node:
                counts_until = max(self._beats.get(node, 0), record.written) + NODE_LIFETIME_MS
                lives = counts_until > self._beats.get(self.node, 0)
                sightings.append(Sighting(lives, now if lives else counts_until))
            else:
                sightings.append(Sighting(False, record.written))
        return max(sightings)

    def _write(self, caller: Caller) -> None:
        entry = _Entry(caller.nonce, caller in self._present)
        put = Put(KIND, prefix(caller.name) + self.node, encode(entry))
        self._committer.submit(caller.step([put]), partial(self._written, caller))

    def _written(self, caller: Caller, outcome: Outcome) -> None:
        if outcome.refusal is Refusal.UNAVAILABLE:
            self._changed.add(caller)


def _identity(caller: Caller) -> Caller:
    """The same for every token that acts as this agent."""
    return Caller(caller.session, caller.name, caller.nonce) if caller.manages else caller

"""Which agents have a socket open or a call in progress on any node, and what they wait for.

Each node keeps a record for each agent that has called it, and rewrites it only on a change. A
record that says "online" counts for as long as its node keeps beating.
"""

import secrets
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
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


_NOTABLE_WAIT_SECONDS = 1


class Awaited(Struct, frozen=True):
    """An `answer`, a `lock` or a `completion`. `name` is the question's type, or the path."""

    kind: str
    agent: str
    name: str | None = None


class Wait:
    """A call that may be waiting for another agent. It goes on from a poll that has just ended."""

    def __init__(self, earlier: "list[Wait]") -> None:
        self._since = self.ended = time.monotonic()
        self._earlier = earlier
        self.awaited: Awaited | None = None
        self.stored: Awaited | None = None

    def is_for(self, awaited: Awaited | None) -> None:
        self.awaited = awaited
        for wait in self._earlier:
            if wait.awaited == awaited:
                self._since = min(self._since, wait._since)
        self._earlier = []

    @property
    def notable(self) -> Awaited | None:
        return self.awaited if time.monotonic() - self._since >= _NOTABLE_WAIT_SECONDS else None


class _Entry(Struct):
    nonce: str
    online: bool
    waits: list[Awaited]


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
        self._waits: dict[Caller, list[Wait]] = {}
        self._timed_out: dict[Caller, dict[Awaited, Wait]] = {}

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

    @contextmanager
    def waiting(self, caller: Caller) -> Iterator[Wait]:
        key = _identity(caller)
        wait = Wait(list(self._timed_out.get(key, {}).values()))
        self._waits.setdefault(key, []).append(wait)
        try:
            yield wait
        finally:
            self._waits[key].remove(wait)
            if not self._waits[key]:
                del self._waits[key]
            if awaited := wait.notable:
                wait.ended = time.monotonic()
                self._timed_out.setdefault(key, {})[awaited] = wait
            if wait.stored:
                self._changed.add(key)

    def flush(self) -> None:
        recently = time.monotonic() - _NOTABLE_WAIT_SECONDS
        self._timed_out = {
            caller: kept
            for caller, waits in self._timed_out.items()
            if (kept := {what: wait for what, wait in waits.items() if wait.ended > recently})
        }
        for caller, waits in self._waits.items():
            for wait in waits:
                if wait.stored != wait.notable:
                    wait.stored = wait.notable
                    self._changed.add(caller)
        changed, self._changed = self._changed, set()
        for caller in changed:
            self._write(caller)

    def note_beats(self, beats: dict[str, int]) -> None:
        """Nodes that lived when the store went out of reach get time to find it again."""
        now = beats[self.node]
        before = self._beats.get(self.node, now)
        for node, stored in beats.items():
            at = max(stored, self._beats.get(node, 0))
            excused = now - before > _OUTAGE_MS and at + NODE_LIFETIME_MS > before
            beats[node] = now if excused else at
        self._beats = beats

    def touch_sessions(self) -> None:
        """Keeps a session from expiring while it has a socket that does nothing."""
        self._changed.update({caller.session: caller for caller in self._present}.values())

    def awaited(self, caller: Caller, records: list[Record]) -> list[Awaited]:
        """What an agent has been waiting for, for a second or more, on any live node."""
        found = self._awaited_here(_identity(caller))
        for record, entry in _entries(caller, records):
            if _node_in(record) != self.node and self._lives(record):
                found += entry.waits
        return list(dict.fromkeys(found))

    def sighting(self, caller: Caller, records: list[Record], now: int) -> Sighting:
        """What this node knows of an agent, together with the records of all nodes."""
        key = _identity(caller)
        sightings = [Sighting(False, now if key in self._changed else 0)]
        if key in self._present:
            sightings.append(Sighting(True, now))
        for record, entry in _entries(caller, records):
            if entry.online and _node_in(record) != self.node:
                lives = self._lives(record)
                sightings.append(Sighting(lives, now if lives else self._counts_until(record)))
            else:
                sightings.append(Sighting(False, record.written))
        return max(sightings)

    def _counts_until(self, record: Record) -> int:
        return max(self._beats.get(_node_in(record), 0), record.written) + NODE_LIFETIME_MS

    def _lives(self, record: Record) -> bool:
        """Whether its node was beating when this one last looked."""
        return self._counts_until(record) > self._beats.get(self.node, 0)

    def _awaited_here(self, caller: Caller) -> list[Awaited]:
        return [awaited for wait in self._waits.get(caller, ()) if (awaited := wait.notable)]

    def _write(self, caller: Caller) -> None:
        entry = _Entry(caller.nonce, caller in self._present, self._awaited_here(caller))
        put = Put(KIND, prefix(caller.name) + self.node, encode(entry))
        self._committer.submit(caller.step([put]), partial(self._written, caller))

    def _written(self, caller: Caller, outcome: Outcome) -> None:
        if outcome.refusal is Refusal.UNAVAILABLE:
            self._changed.add(caller)


def _node_in(record: Record) -> str:
    return record.key.rpartition("\t")[2]


def _entries(caller: Caller, records: list[Record]) -> Iterator[tuple[Record, _Entry]]:
    """Those that are about the agent's present process."""
    for record in records:
        if (entry := decode(record.value, type=_Entry)).nonce == caller.nonce:
            yield record, entry


def _identity(caller: Caller) -> Caller:
    """The same for every token that acts as this agent."""
    return Caller(caller.session, caller.name, caller.nonce) if caller.manages else caller

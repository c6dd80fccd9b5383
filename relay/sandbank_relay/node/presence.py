"""Which agents have a socket open or a call in progress on any node, and what they wait for.

Each node keeps a record for each agent that has called it, and rewrites it only on a change. A
record that says "online" counts for as long as its node keeps beating.
"""

import asyncio
import secrets
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from msgspec import Struct
from msgspec.json import decode, encode

from ..store.protocol import Unavailable
from ..store.steps import UNAVAILABLE, Outcome, Put, Record, Refusal, Step
from .committer import Committer
from .scope import Caller

KIND = "presence"
NODE_LIFETIME_MS = 5_000
_BEAT_MS = 1_000
_OUTAGE_MS = 2 * _BEAT_MS

_NOTABLE_WAIT_SECONDS = 1
STANDSTILL_SECONDS = 3.0
"""A busy team forms circles all the time. Only a wait that stands still this long can deadlock."""


class Awaited(Struct, frozen=True):
    """An agent's `answer`, `lock` or `completion`, or else `mail` or a `job` from anyone.

    `name` is the question's type, or the lock's path.
    """

    kind: str
    agent: str | None = None
    name: str | None = None


class Standstill(Struct, frozen=True):
    """An agent's waits that make no progress, and since when the agent has been idle."""

    waits: tuple[Awaited, ...] = ()
    idle_since: int | None = None  # by the store's clock


class _StillWait(Struct, frozen=True):
    awaited: Awaited
    idle: int
    idle_since: int


class Wait:
    """A call that may be waiting.

    Clients wait by polling, so a call continues the wait of a poll for the same thing that has just
    timed out. If the caller does nothing but wait, `idle` is its number of waits, and otherwise 0.
    """

    def __init__(self, earlier: "list[Wait]", idle: int = 0, now: int = 0) -> None:
        self._since = self.still_since = self.ended = time.monotonic()
        self._earlier = earlier
        self._idle, self._idle_since = idle, now
        self.awaited: Awaited | None = None
        self.is_satisfied = False
        self.stored: tuple[Awaited | None, _StillWait | None] = (None, None)

    def is_for(self, awaited: Awaited | None) -> None:
        """Records what the call waits for. It is called again each time the wait is woken."""
        self.awaited, self.still_since = awaited, time.monotonic()
        for wait in self._earlier:
            if wait.awaited == awaited:
                self._since = min(self._since, wait._since)
                self.still_since = min(self.still_since, wait.still_since)
                if wait._idle:
                    self._idle_since = wait._idle_since
        self._earlier = []

    @property
    def notable(self) -> Awaited | None:
        return self.awaited if time.monotonic() - self._since >= _NOTABLE_WAIT_SECONDS else None

    @property
    def still(self) -> _StillWait | None:
        if self.awaited and time.monotonic() - self.still_since >= STANDSTILL_SECONDS:
            return _StillWait(self.awaited, self._idle, self._idle_since)
        return None


class _Entry(Struct):
    nonce: str
    online: bool
    waits: list[Awaited]
    still: list[_StillWait] = []


class LastSeen(NamedTuple):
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
        """Marks the caller as online until the matching `leave`."""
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
    def waiting(self, caller: Caller, idle: int = 0) -> Iterator[Wait]:
        """Counts a call as waiting. Set `is_satisfied` if it gets what it was waiting for."""
        key = _identity(caller)
        earlier = list(self._timed_out.get(key, {}).values())
        wait = Wait(earlier, idle, self._beats.get(self.node, 0) + _BEAT_MS if idle else 0)
        self._waits.setdefault(key, []).append(wait)
        try:
            yield wait
        finally:
            self._waits[key].remove(wait)
            if not self._waits[key]:
                del self._waits[key]
            if wait.is_satisfied:
                self._note_progress(key, wait.awaited)
            elif awaited := wait.notable:
                wait.ended = time.monotonic()
                self._timed_out.setdefault(key, {})[awaited] = wait
            if any(wait.stored):
                self._changed.add(key)

    @contextmanager
    def waiting_for_anyone(self, caller: Caller, kind: str, idle: int) -> Iterator[Wait]:
        """Counts a call as waiting for `mail` or a `job`, but only if its caller is idle."""
        if not idle:
            yield Wait([])
            return
        with self.waiting(caller, idle) as wait:
            wait.is_for(Awaited(kind))
            yield wait

    def _note_progress(self, caller: Caller, received: Awaited | None) -> None:
        """An agent that answers one question of the caller may yet answer the others."""
        if received:
            for wait in [*self._waits.get(caller, ()), *self._timed_out.get(caller, {}).values()]:
                if wait.awaited and wait.awaited.agent == received.agent:
                    wait.still_since = time.monotonic()

    def flush(self) -> None:
        recently = time.monotonic() - _NOTABLE_WAIT_SECONDS
        self._timed_out = {
            caller: kept
            for caller, waits in self._timed_out.items()
            if (kept := {what: wait for what, wait in waits.items() if wait.ended > recently})
        }
        for caller, waits in self._waits.items():
            for wait in waits:
                if wait.stored != (current := (wait.notable, wait.still)):
                    wait.stored = current
                    self._changed.add(caller)
        changed, self._changed = self._changed, set()
        for caller in changed:
            self._write(caller)

    def note_beats(self, beats: dict[str, int]) -> None:
        """Records each node's last heartbeat.

        After an outage of the store, the nodes that were alive before it get time to reconnect.
        """
        now = beats[self.node]
        before = self._beats.get(self.node, now)
        for node, stored in beats.items():
            at = max(stored, self._beats.get(node, 0))
            excused = now - before > _OUTAGE_MS and at + NODE_LIFETIME_MS > before
            beats[node] = now if excused else at
        self._beats = beats

    async def touch_sessions(self) -> None:
        """Writes to each session that has an open socket, so that the session does not expire."""
        callers = {caller.session: caller for caller in self._present}.values()
        commits = [self._committer.commit(self._step(caller)) for caller in callers]
        if UNAVAILABLE in await asyncio.gather(*commits):
            raise Unavailable

    def awaited(self, caller: Caller, records: list[Record]) -> list[Awaited]:
        """What an agent has been awaiting from others, for a second or more, on any live node."""
        found = (each for entry in self._live_entries(caller, records) for each in entry.waits)
        return list(dict.fromkeys(found))

    def standstill(self, caller: Caller, records: list[Record]) -> Standstill:
        """An agent is idle only while all the waits that it counted are still there."""
        still = [each for entry in self._live_entries(caller, records) for each in entry.still]
        is_idle = still and all(wait.idle == len(still) for wait in still)
        idle_since = max(wait.idle_since for wait in still) if is_idle else None
        return Standstill(tuple(wait.awaited for wait in still), idle_since)

    def last_seen(self, caller: Caller, records: list[Record], now: int) -> LastSeen:
        """What this node knows of an agent, together with the records of all nodes."""
        key = _identity(caller)
        candidates = [LastSeen(False, now if key in self._changed else 0)]
        if key in self._present:
            candidates.append(LastSeen(True, now))
        for record, entry in _entries(caller, records):
            if entry.online and _node_in(record) != self.node:
                lives = self._lives(record)
                candidates.append(LastSeen(lives, now if lives else self._counts_until(record)))
            else:
                candidates.append(LastSeen(False, record.written))
        return max(candidates)

    def _counts_until(self, record: Record) -> int:
        return max(self._beats.get(_node_in(record), 0), record.written) + NODE_LIFETIME_MS

    def _lives(self, record: Record) -> bool:
        """Whether the node that wrote this record was alive at our last heartbeat."""
        return self._counts_until(record) > self._beats.get(self.node, 0)

    def _live_entries(self, caller: Caller, records: list[Record]) -> Iterator[_Entry]:
        yield self._entry_here(_identity(caller))
        for record, entry in _entries(caller, records):
            if _node_in(record) != self.node and self._lives(record):
                yield entry

    def _entry_here(self, caller: Caller) -> _Entry:
        waits = self._waits.get(caller, ())
        for_agents = [awaited for wait in waits if (awaited := wait.notable) and awaited.agent]
        still = [still for wait in waits if (still := wait.still)]
        return _Entry(caller.nonce, caller in self._present, for_agents, still)

    def _step(self, caller: Caller) -> Step:
        entry = self._entry_here(caller)
        return caller.step([Put(KIND, prefix(caller.name) + self.node, encode(entry))])

    def _write(self, caller: Caller) -> None:
        self._committer.submit(self._step(caller), partial(self._written, caller))

    def _written(self, caller: Caller, outcome: Outcome) -> None:
        if outcome.refusal is Refusal.UNAVAILABLE:
            self._changed.add(caller)


def _node_in(record: Record) -> str:
    return record.key.rpartition("\t")[2]


def _entries(caller: Caller, records: list[Record]) -> Iterator[tuple[Record, _Entry]]:
    """Yields the records about the agent's present process, not those from before a restart."""
    for record in records:
        if (entry := decode(record.value, type=_Entry)).nonce == caller.nonce:
            yield record, entry


def _identity(caller: Caller) -> Caller:
    """Returns a key that is the same for every token that acts as this agent."""
    return Caller(caller.session, caller.name, caller.nonce) if caller.manages else caller

"""Transactions, and what concerns more than one session."""

import sqlite3
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from ... import limits
from ...settings import Settings
from ..protocol import Listeners, OutageLog, Unavailable
from ..steps import UNAVAILABLE, Outcome, Refusal, Step
from .database import FORMAT, SQL, open_database, run_each
from .flusher import Flusher
from .session import Session
from .step import replay_journal, run_steps

_CACHED_FOR_MS = 60_000
_PURGED_AT_ONCE = 20
_PAUSE_MS = 1_000  # a running relay uses its store five times a second


def _wall_clock() -> int:
    return time.time_ns() // 1_000_000


class SqliteStore:
    """Runs on the event loop: a commit takes less time than a hop to a thread and back."""

    replicas = None

    def __init__(self, path: Path, settings: Settings, listeners: Listeners) -> None:
        path = path.resolve()
        self.location, self.buried = str(path), 0
        self._settings, self._wake = settings, listeners.wake
        with ExitStack() as resources:
            self._db = open_database(path, settings.sync_or_default, resources)
            self._flusher = resources.enter_context(closing(Flusher(path)))
            self._resources = resources.pop_all()
        self._cache: dict[str, Session] = {}
        self._outages = OutageLog(self.location)
        self._now = _wall_clock()  # the time of the current transaction, or of the last
        self._refuses_writes = False
        self._last_outage = 0.0

    def last_outage(self, session: str) -> float:
        return self._last_outage

    async def commit(self, steps: list[Step]) -> list[Outcome]:
        try:  # as `_transaction`, without the cost of a generator in every commit
            self._begin()
            changes = self._db.total_changes
            outcomes, touched = self._run(steps)
            self._db.execute("COMMIT")
        except BaseException as error:
            self._roll_back(error)
            self._refuses_writes = True
            return self._run_reads(steps)
        if self._db.total_changes != changes:
            self._flusher.note_write()
        for name in touched:
            if session := self._cache.get(name):
                self.buried, session.buried = self.buried + session.buried, 0
                if topics := session.topics:
                    session.topics = set()
                    self._wake(name, topics)
        return outcomes

    async def due(self) -> list[str]:
        with self._transaction():
            self._save_all()
            return [name for (name,) in self._db.execute(SQL["due_sessions"], (self._now,))]

    async def beat(self, node: str) -> dict[str, int]:
        with self._transaction():
            self._db.execute(SQL["list_sessions"], ("", 1))
            if self._refuses_writes:  # only a write shows whether a full disk has room again
                self._db.execute(f"PRAGMA user_version = {FORMAT}")
        self._refuses_writes = False
        return {node: self._now}  # no other node can have the file

    async def sessions(self, after: str, limit: int) -> list[str]:
        return [name for (name,) in self._select("list_sessions", after, limit)]

    async def purge(self) -> None:
        now = _wall_clock()
        cutoff = now - int(self._settings.session_ttl * 1000)
        with self._transaction():
            self._save_all()
        self._cache = {k: s for k, s in self._cache.items() if now - s.now < _CACHED_FOR_MS}
        for id, name in self._select("unused_sessions", cutoff, _PURGED_AT_ONCE):
            with self._transaction():
                self._drop(id, name)

    async def close(self) -> None:
        with self._resources, suppress(Unavailable), self._transaction():
            self._save_all()

    def _run(self, steps: list[Step]) -> tuple[list[Outcome], list[str]]:
        """Returns the steps' outcomes, and the names of their sessions."""
        now = self._now
        outcomes = [UNAVAILABLE] * len(steps)
        batches: defaultdict[str, list[int]] = defaultdict(list)
        for index, step in enumerate(steps):
            batches[step.session].append(index)
        for name, indexes in batches.items():
            session = self._cache.get(name) or self._load(name)
            while indexes and session is None:
                step = steps[indexes[0]]
                if (session := self._add(name, step.max_sessions) if step.create else None) is None:
                    refusal = Refusal.SESSIONS if step.create else Refusal.REVOKED
                    outcomes[indexes.pop(0)] = Outcome(0, now, [], refusal)
            if session:
                session.now = now
                batch = run_steps(session, [steps[index] for index in indexes])
                for index, outcome in zip(indexes, batch, strict=True):
                    outcomes[index] = outcome
        return outcomes, list(batches)

    def _run_reads(self, steps: list[Step]) -> list[Outcome]:
        """Serves the steps that only read, which works even if the disk is full."""
        outcomes = [UNAVAILABLE] * len(steps)
        reads = [index for index, step in enumerate(steps) if step.only_reads]
        with suppress(Unavailable), self._transaction(keep=False):
            for index, outcome in zip(reads, self._run([steps[i] for i in reads])[0], strict=True):
                outcomes[index] = outcome
        return outcomes

    def _load(self, name: str) -> Session | None:
        row = self._db.execute(SQL["find_session"], (name,)).fetchone()
        if row is None:
            return None
        session = self._cache[name] = Session(self._db, self._settings, row)
        replay_journal(session)
        session.buried = 0  # those were counted the first time
        return session

    def _add(self, name: str, max_sessions: int | None) -> Session | None:
        """Creates a session. Returns None if the store has `max_sessions` already."""
        [(count,)] = self._db.execute(SQL["count_sessions"])
        if max_sessions is not None and count >= max_sessions:
            return None
        self._db.execute(SQL["add_session"], (name, self._now))
        return self._load(name)

    def _save_all(self) -> None:
        """Moves the journal into the tables, so that queries see current deadlines and times."""
        for (name,) in self._db.execute(SQL["journalled_sessions"]).fetchall():
            if session := self._cache.get(name) or self._load(name):
                session.save()
        for session in self._cache.values():
            if session.with_recent:
                session.free_memory(self._now)

    def _begin(self) -> None:
        """Begins a transaction, after making up for any pause since the last.

        While the relay is suspended (by Ctrl-Z, SIGSTOP or a laptop's sleep), nobody can renew a
        lock, claim or lease, or retry a call. So their deadlines move by the length of the pause.
        """
        now = _wall_clock()
        if now - self._now > _PAUSE_MS:
            with suppress(sqlite3.OperationalError):  # a full disk must stay readable
                self._postpone_deadlines(now - self._now)
            now = _wall_clock()
        self._now = now
        self._db.execute("BEGIN")

    def _postpone_deadlines(self, length: int) -> None:
        try:
            self._db.execute("BEGIN")
            self._save_all()
            pause = {"start": self._now, "length": length, "keys": limits.IDEMPOTENCY_MS}
            for what in ("records", "leases", "keys", "claim_keys"):
                self._db.execute(SQL[f"postpone_{what}"], pause)
            self._db.execute("COMMIT")
        finally:
            self._cache.clear()
            self._db.rollback()

    def _drop(self, id: int, name: str) -> None:
        run_each(self._db, "drop_session", id)
        self._cache.pop(name, None)
        self._wake(name, None)

    def _select(self, query: str, *arguments: object) -> list[Any]:
        with self._transaction():
            return self._db.execute(SQL[query], arguments).fetchall()

    @contextmanager
    def _transaction(self, keep: bool = True) -> Iterator[None]:
        try:
            self._begin()
            yield
            self._db.execute("COMMIT" if keep else "ROLLBACK")
            if not keep:
                self._cache.clear()
        except BaseException as error:
            self._roll_back(error)
            raise Unavailable from error

    def _roll_back(self, error: BaseException) -> None:
        """Logs an error of the disk, and raises any other error again."""
        self._cache.clear()  # it is ahead of the file
        with suppress(sqlite3.Error):
            self._db.rollback()
        if not isinstance(error, sqlite3.OperationalError):
            raise error
        with suppress(sqlite3.Error):  # on a full disk, this lets the log's space be used again
            self._db.execute("PRAGMA wal_checkpoint")
        self._last_outage = time.monotonic()
        self._outages.log(str(error))

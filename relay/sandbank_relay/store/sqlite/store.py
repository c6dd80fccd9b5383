"""Transactions, and what concerns more than one session."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from ...settings import Settings
from ..complaints import Complaints
from ..protocol import Listeners, Unavailable
from ..steps import UNAVAILABLE, Outcome, Refusal, Step
from .database import SQL, open_database, run_each
from .session import Session
from .step import run_step

_CACHED_FOR_MS = 60_000
_PURGED_AT_ONCE = 20


def _now() -> int:
    return time.time_ns() // 1_000_000


class SqliteStore:
    """Runs on the event loop: a commit takes less time than a hop to a thread and back."""

    def __init__(self, path: Path, settings: Settings, listeners: Listeners) -> None:
        path = path.resolve()
        self.location = str(path)
        self._settings, self._wake = settings, listeners.wake
        with ExitStack() as resources:
            self._db = open_database(path, settings.sync, resources)
            self._resources = resources.pop_all()
        self._cache: dict[str, Session] = {}
        self._complaints = Complaints(self.location)

    async def commit(self, steps: list[Step]) -> list[Outcome]:
        with suppress(Unavailable):
            return self._commit(steps)
        outcomes = [UNAVAILABLE] * len(steps)
        for index, step in enumerate(steps):  # a full disk can still be read
            if step.only_reads:
                with suppress(Unavailable):
                    [outcomes[index]] = self._commit([step])
        return outcomes

    async def due(self) -> list[str]:
        return [name for (name,) in self._select("due_sessions", _now())]

    async def beat(self, node: str) -> dict[str, int]:
        self._select("list_sessions", "", 1)
        return {node: _now()}  # no other node can have the file

    async def sessions(self, after: str, limit: int) -> list[str]:
        return [name for (name,) in self._select("list_sessions", after, limit)]

    async def purge(self) -> None:
        now = _now()
        self._cache = {k: s for k, s in self._cache.items() if now - s.now < _CACHED_FOR_MS}
        cutoff = now - int(self._settings.session_ttl * 1000)
        for id, name in self._select("unused_sessions", cutoff, _PURGED_AT_ONCE):
            with self._transaction():
                self._drop(id, name)

    async def close(self) -> None:
        self._resources.close()

    def _commit(self, steps: list[Step]) -> list[Outcome]:
        now = _now()
        touched: dict[str, Session] = {}
        outcomes = []
        with self._transaction():
            for step in steps:
                session = touched.get(step.session) or self._load(step, now, touched)
                if session:
                    outcomes.append(run_step(session, step))
                else:
                    refusal = Refusal.SESSIONS if step.create else Refusal.REVOKED
                    outcomes.append(Outcome(0, now, [], refusal))
            for session in touched.values():
                session.save()
        for name, session in touched.items():
            if session.topics:
                topics, session.topics = session.topics, set()
                self._wake(name, topics)
        return outcomes

    def _load(self, step: Step, now: int, touched: dict[str, Session]) -> Session | None:
        name = step.session
        session = self._cache.get(name)
        if session is None:
            row = self._db.execute(SQL["find_session"], (name,)).fetchone()
            if row is None:
                if not (step.create and self._make_room(touched)):
                    return None
                row = (self._db.execute(SQL["add_session"], (name, now)).lastrowid, 0, now, None)
            session = self._cache[name] = Session(self._db, self._settings, row)
        session.now = now
        touched[name] = session
        return session

    def _make_room(self, touched: dict[str, Session]) -> bool:
        [(count,)] = self._db.execute(SQL["count_sessions"])
        if count < self._settings.max_sessions:
            return True
        for session in touched.values():
            session.save()
        vacant = self._db.execute(SQL["oldest_session_without_agents"]).fetchone()
        if vacant:
            touched.pop(vacant[1], None)
            self._drop(*vacant)
        return bool(vacant)

    def _drop(self, id: int, name: str) -> None:
        run_each(self._db, "drop_session", id)
        self._cache.pop(name, None)
        self._wake(name, None)

    def _select(self, query: str, *arguments: object) -> list[Any]:
        with self._transaction():
            return self._db.execute(SQL[query], arguments).fetchall()

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        try:
            self._db.execute("BEGIN")
            yield
            self._db.execute("COMMIT")
        except BaseException as error:
            self._cache.clear()  # it is ahead of the file
            with suppress(sqlite3.Error):
                self._db.rollback()
            if not isinstance(error, sqlite3.OperationalError):
                raise
            with suppress(sqlite3.Error):  # on a full disk, this lets the log's space be used again
                self._db.execute("PRAGMA wal_checkpoint")
            self._complaints.log(str(error))
            raise Unavailable from error

"""What the relay needs of a store."""

import logging
import time
from collections.abc import Collection
from typing import Protocol

from .steps import Outcome, Step


class Listeners(Protocol):
    """The calls and pushes on this node that wait for a change in the store."""

    def sessions(self) -> Collection[str]:
        """The sessions in which someone listens."""

    def wake(self, session: str, topics: Collection[str] | None) -> None:
        """A hint that a commit has touched these topics; None means any."""


class Unavailable(Exception):
    """The store is out of reach or full."""


class Store(Protocol):
    """All of a relay's state. Every coroutine but `commit` may raise `Unavailable`."""

    location: str
    """The path or URL of the store, without credentials."""

    buried: int
    """How many messages have become dead letters in this node's commits."""

    @property
    def replicas(self) -> int | None:
        """The fewest replicas connected to any primary, or None if the store is not Redis."""

    def last_outage(self, session: str) -> float:
        """The `time.monotonic()` at which this node last found that it cannot serve the session.

        A failure that affects only other sessions must not count, or it would keep this session's
        locks and claims from expiring for as long as it lasts.
        """

    async def commit(self, steps: list[Step]) -> list[Outcome]:
        """Runs the steps in order, and returns once they are stored.

        A step's refusal does not undo its neighbours. When one step of a session is unavailable,
        so are its later ones that write. A node makes one such call at a time.
        """

    async def due(self) -> list[str]:
        """The sessions in which an `Expire` may have something to do."""

    async def beat(self, node: str) -> dict[str, int]:
        """Records a heartbeat of this node. Returns the time of each recent node's last one."""

    async def sessions(self, after: str, limit: int) -> list[str]:
        """Session ids, in order."""

    async def purge(self) -> None:
        """Removes some of the sessions that have been unused for too long."""

    async def close(self) -> None: ...


logger = logging.getLogger(__name__)

_QUIET_SECONDS = 60


class OutageLog:
    """Logs each problem of the store at most once a minute."""

    def __init__(self, location: str) -> None:
        self._location = location
        self._recent: dict[str, float] = {}  # several shards can each have a problem

    def log(self, problem: str) -> None:
        now = time.monotonic()
        self._recent = {text: at for text, at in self._recent.items() if now - at < _QUIET_SECONDS}
        if problem not in self._recent:
            logger.error("Calls are refused until this is fixed: %s: %s", self._location, problem)
            self._recent[problem] = now

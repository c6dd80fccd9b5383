"""Notices agents that wait for each other in a circle.

A busy team forms circles all the time, for a moment. One counts only if it stays as it is, while
none in it answers the one before it, frees a lock or restarts.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from sandbank_agent import SandbankError

from ..link.link import Link

POLL = 1.0
CONFIRMATION = 2.0
"""Seconds for which a circle must stand still."""

_WORDS = {
    "answer": "{waiter!r} waits for {agent!r} to answer {name!r}",
    "lock": "{waiter!r} waits for {agent!r} to free the lock {name!r}",
    "completion": "{waiter!r} waits for {agent!r} to complete",
}

logger = logging.getLogger("sandbank.supervisor")


class _Wait(NamedTuple):
    waiter: str
    kind: str
    agent: str
    name: str | None

    def may_be_ended_by(self, event: dict[str, Any]) -> bool:
        if event["agent"] != self.agent:
            return False
        match event["kind"]:
            case "message.replied":
                return self.kind == "answer" and event["data"]["to"] == self.waiter
            case "lock.released":
                return self.kind == "lock"
        return bool(event["kind"] == "agent.restarted")


_Circle = tuple[_Wait, ...]


class Deadlocks:
    def __init__(self) -> None:
        self._suspected_since: dict[_Circle, float] = {}

    def take_in(self, event: dict[str, Any]) -> None:
        for circle in list(self._suspected_since):
            if any(wait.may_be_ended_by(event) for wait in circle):
                del self._suspected_since[circle]

    async def watch(self, link: Link, found: Callable[[str], object]) -> None:
        """Tell `found` of each deadlock once, in a sentence, until cancelled."""
        told: set[_Circle] = set()
        while True:
            await asyncio.sleep(POLL)
            asked_at = time.monotonic()
            try:
                circles = list(_circles(await link.waits()))
            except SandbankError as error:
                logger.debug("Who waits for whom could not be read: %s", error)
                circles = []
            now, known = time.monotonic(), self._suspected_since
            self._suspected_since = {circle: known.get(circle, now) for circle in circles}
            told.intersection_update(circles)
            for circle, since in self._suspected_since.items():
                if asked_at - since >= CONFIRMATION and circle not in told:
                    told.add(circle)
                    waits = (_WORDS[wait.kind].format(**wait._asdict()) for wait in circle)
                    found(f"agents wait in a circle: {'; '.join(waits)}")


def _circles(listing: dict[str, Any]) -> Iterator[_Circle]:
    waits_of = {agent["name"]: agent["waitingFor"] for agent in listing["agents"]}
    for names in listing["cycles"]:
        yield tuple(
            _Wait(waiter, wait["kind"], awaited, wait.get("name"))
            for waiter, awaited in zip(names, names[1:] + names[:1], strict=True)
            for wait in waits_of[waiter]
            if wait["agent"] == awaited
        )

"""Notices agents that wait for each other in a circle.

A busy team forms circles all the time, for a moment. One counts only if it stays as it is, while
none in it answers the one before it, frees a lock or restarts.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

from sandbank_agent import SandbankError
from sandbank_relay.circles import circles

from ..lifecycle.place import Wait
from ..lifecycle.tree import Tree
from ..link.link import Link

POLL = 1.0
CONFIRMATION = 2.0
"""Seconds for which a circle must stand still."""

_WORDS = {
    "answer": "{waiter!r} waits for {agent!r} to answer {name!r}",
    "lock": "{waiter!r} waits for {agent!r} to free the lock {name!r}",
    "completion": "{waiter!r} waits for {agent!r} to complete",
    "task": "{waiter!r} waits for its Task {agent!r}",
}

logger = logging.getLogger("sandbank.supervisor")


_Circle = tuple[Wait, ...]


class Deadlocks:
    def __init__(self) -> None:
        self._suspected_since: dict[_Circle, float] = {}

    def take_in(self, event: dict[str, Any]) -> None:
        for circle in list(self._suspected_since):
            if any(_may_end(wait, event) for wait in circle):
                del self._suspected_since[circle]

    async def watch(self, link: Link, tree: Tree, found: Callable[[str], object]) -> None:
        """Tell `found` of each deadlock once, in a sentence, until cancelled."""
        told: set[_Circle] = set()
        while True:
            await asyncio.sleep(POLL)
            asked_at = time.monotonic()
            try:
                standing = list(_circles(tree.take_in_waits(_reported(await link.waits()))))
            except SandbankError as error:
                logger.debug("Who waits for whom could not be read: %s", error)
                standing = []
            now, known = time.monotonic(), self._suspected_since
            self._suspected_since = {circle: known.get(circle, now) for circle in standing}
            told.intersection_update(standing)
            for circle, since in self._suspected_since.items():
                if asked_at - since >= CONFIRMATION and circle not in told:
                    told.add(circle)
                    waits = (_WORDS[wait.kind].format(**wait._asdict()) for wait in circle)
                    found(f"agents wait in a circle: {'; '.join(waits)}")


def _reported(listing: dict[str, Any]) -> list[Wait]:
    return [
        Wait(agent["name"], wait["kind"], wait["agent"], wait.get("name"))
        for agent in listing["agents"]
        for wait in agent["waitingFor"]
    ]


def _circles(waits: list[Wait]) -> Iterator[_Circle]:
    between = defaultdict[str, dict[str, Wait]](dict)
    for wait in waits:
        between[wait.waiter].setdefault(wait.agent, wait)
    for names in circles(between):
        yield tuple(between[name][other] for name, other in pairwise([*names, names[0]]))


def _may_end(wait: Wait, event: dict[str, Any]) -> bool:
    if event["agent"] != wait.agent:
        return False
    match event["kind"]:
        case "message.replied":
            return wait.kind == "answer" and event["data"]["to"] == wait.waiter
        case "lock.released":
            return wait.kind == "lock"
    return bool(event["kind"] == "agent.restarted")

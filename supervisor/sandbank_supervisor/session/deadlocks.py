"""Tells the relay what only the supervisor knows about waits, and announces its deadlocks.

The relay decides what is a deadlock. It cannot see whether a model is thinking, who waits for
which Task, or whether the orchestrator itself is waiting, so the supervisor reports those.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any

from sandbank_agent import SandbankError
from sandbank_agent.wire import TASK_REQUEST

from ..lifecycle.lifecycle import Lifecycle
from ..lifecycle.roster import Roster
from ..lifecycle.tree import Tree
from ..link.link import Link
from ..specs.subagents import DEFAULT_TASK_TIMEOUT

POLL = 1.0
REMEMBERED_FOR = 60.0
"""Seconds for which a deadlock must be gone before it is announced again."""

_HEADLINES = {
    "circle": "agents wait in a circle",
    "stall": "the run has stalled, because every agent waits and nothing is on its way",
}
_WAITS = {
    "answer": "{waiter!r} waits for {agent!r} to answer {name!r}",
    "lock": "{waiter!r} waits for {agent!r} to free the lock {name!r}",
    "completion": "{waiter!r} waits for {agent!r} to complete",
    "task": "{waiter!r} waits for its Task {agent!r}",
    "mail": "{waiter!r} waits for mail",
    "job": "{waiter!r} waits for a job",
}
_MAX_WAITS_NAMED = 20

logger = logging.getLogger("sandbank.supervisor")


class Deadlocks:
    """`is_busy` says whether a listener is running or a person is being asked."""

    def __init__(self, roster: Roster, tree: Tree, is_busy: Callable[[], bool]) -> None:
        self._roster, self._tree, self._is_busy = roster, tree, is_busy
        self._reported: dict[str, Any] | None = None
        self._last_seen: dict[str, float] = {}

    async def watch(self, link: Link, found: Callable[[str], object]) -> None:
        """Call `found` once for each deadlock, with a sentence about it, until cancelled."""
        while True:
            await asyncio.sleep(POLL)
            try:
                if (report := self._report()) != self._reported:
                    self._reported = None  # If the call fails, the relay may have either report.
                    await link.report(report)
                    self._reported = report
                listing = await link.waits()
            except SandbankError as error:
                logger.debug("Who waits for whom could not be read: %s", error)
                continue
            self._tree.take_in_waits(_waiters(listing))
            if self._report() == report:  # Otherwise the relay judged by outdated facts.
                self._announce([_describe(each) for each in listing["deadlocks"]], found)

    def _announce(self, descriptions: list[str], found: Callable[[str], object]) -> None:
        now = time.monotonic()
        known = {text: at for text, at in self._last_seen.items() if now - at < REMEMBERED_FOR}
        self._last_seen = known | dict.fromkeys(descriptions, now)
        for description in descriptions:
            if description not in known:
                found(description)

    def _report(self) -> dict[str, Any]:
        """The parameters of `session.report`."""
        live = [each for each in self._roster.lifecycles.values() if not each.has_ended]
        agents: dict[str, dict[str, Any]] = {}
        for lifecycle in live:
            place = lifecycle.assignment.place
            if place.knows_every_wait:
                agents[lifecycle.agent.name] = {"state": place.state, "wants": place.wants}
        for parent, child in self._tree.awaited_tasks():
            agents.setdefault(parent, {}).setdefault("tasks", []).append(child)
        is_idle = (
            any(lifecycle.unlimited_waiters for lifecycle in live)
            and not any(_moves_by_itself(lifecycle) for lifecycle in live)
            and not self._is_busy()
        )
        return {"idle": is_idle, "agents": agents}


def _moves_by_itself(lifecycle: Lifecycle) -> bool:
    """Whether the supervisor is starting or ending the agent, or will end it at a time limit.

    Every sub-agent has a `timeout`, of an hour by default. Nobody counts on one that long.
    """
    timeout = lifecycle.spec.timeout
    has_time_limit = timeout is not None and timeout < DEFAULT_TASK_TIMEOUT
    return has_time_limit or lifecycle.is_over or lifecycle.agent.state != "running"


def _waiters(listing: dict[str, Any]) -> set[str]:
    """The agents that wait at the relay for anything but a Task, which the supervisor serves."""
    return {
        agent["name"]
        for agent in listing["agents"]
        for wait in agent["waitingFor"]
        if (wait["agent"], wait["name"]) != ("orchestrator", TASK_REQUEST)
    }


def _describe(deadlock: dict[str, Any]) -> str:
    waits = [_WAITS[wait["kind"]].format(**wait) for wait in deadlock["waits"]]
    if len(waits) > _MAX_WAITS_NAMED:
        waits[_MAX_WAITS_NAMED:] = [f"and {len(waits) - _MAX_WAITS_NAMED} more"]
    return f"{_HEADLINES[deadlock['kind']]}: {'; '.join(waits)}"

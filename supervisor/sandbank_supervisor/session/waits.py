"""Tells the relay what only the supervisor knows about waits, and reads back who waits for whom.

The relay decides what is a deadlock. It cannot see whether a model is thinking, who waits for
which Task, or whether the orchestrator itself is waiting, so the supervisor reports those.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from typing import Any, NamedTuple

from sandbank_agent import SandbankError
from sandbank_agent.wire import TASK_REQUEST

from ..specs.subagents import DEFAULT_TASK_TIMEOUT
from .lifecycle import Lifecycle
from .link import Link
from .team import Team

POLL = 1.0
REMEMBERED_FOR = 60.0
"""Seconds for which a deadlock must be gone before it counts as new again."""
MAX_WAITS_NAMED = 20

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

logger = logging.getLogger("sandbank.supervisor")


class Waits(NamedTuple):
    waiters: set[str]
    """The agents that wait at the relay for anything but a Task."""
    new_deadlocks: list[str]
    """A sentence about each deadlock that has not been reported yet."""


class Orchestrator(NamedTuple):
    """What the orchestrator may still do."""

    is_busy: bool
    """Whether it may act although no agent asks it to, as while a listener is running."""
    answers: bool
    """Whether any code or person is there to answer a question to the orchestrator."""


async def poll_waits(
    link: Link, team: Team, orchestrator: Callable[[], Orchestrator]
) -> AsyncIterator[Waits]:
    reported, last_seen, suspected = None, dict[str, float](), list[str]()
    while True:
        await asyncio.sleep(POLL)
        try:
            if (report := _report(team, orchestrator())) != reported:
                reported = None  # If the call fails, the relay may have either report.
                await link.report_waits(report)
                reported = report
            listing = await link.waits()
        except SandbankError as error:
            logger.debug("Who waits for whom could not be read: %s", error)
            continue
        is_outdated = _report(team, orchestrator()) != report
        listed = [] if is_outdated else [_describe(each) for each in listing["deadlocks"]]
        # The relay reads the waits first and the locks and jobs afterwards. A wait that ends in
        # between can look like a deadlock, so a deadlock counts only when two polls list it.
        deadlocks, suspected = [text for text in listed if text in suspected], listed
        now = time.monotonic()
        known = {text: at for text, at in last_seen.items() if now - at < REMEMBERED_FOR}
        last_seen = known | dict.fromkeys(deadlocks, now)
        yield Waits(_waiters(listing), [text for text in deadlocks if text not in known])


def way_out(deadlock: str) -> str:
    """What the user can do about a deadlock that `poll_waits` has described."""
    advice = "The run keeps waiting. To stop it, press Ctrl-C or use `sandbank cancel`."
    if "waits for mail" in deadlock:
        advice += " If an agent should end when the others have ended, give it `daemon = true`."
    return advice


def _report(team: Team, orchestrator: Orchestrator) -> dict[str, Any]:
    """The parameters of `session.report`."""
    live = [lifecycle for lifecycle in team.live.values() if not lifecycle.has_ended]
    agents: dict[str, dict[str, Any]] = {}
    for lifecycle in live:
        slot = lifecycle.waits
        if slot.sees_every_wait:
            agents[lifecycle.name] = {"state": slot.state, "wants": slot.wants}
        if lifecycle.prerequisites:
            after = [agent.name for agent in lifecycle.prerequisites]
            agents[lifecycle.name] = {"state": "idle", "after": after}
        awaited = [task.child.name for task in lifecycle.tasks if not task.is_background]
        if slot.is_waiting and awaited:
            agents.setdefault(lifecycle.name, {})["tasks"] = sorted(awaited)
    is_idle = (
        any(lifecycle.unlimited_waiters for lifecycle in live)
        and not any(map(_moves_by_itself, live))
        and not orchestrator.is_busy
    )
    return {"idle": is_idle, "answers": orchestrator.answers, "agents": agents}


def _moves_by_itself(lifecycle: Lifecycle) -> bool:
    """Whether the supervisor is starting or ending the agent, or will end it at a time limit.

    A `timeout` of an hour or more does not count, because every sub-agent has that by default.
    """
    if lifecycle.prerequisites and not lifecycle.is_over:
        return False
    timeout = lifecycle.spec.timeout
    has_time_limit = timeout is not None and timeout < DEFAULT_TASK_TIMEOUT
    is_ending = lifecycle.is_over or lifecycle.has_proposed
    return has_time_limit or is_ending or lifecycle.agent.state != "running"


def _waiters(listing: dict[str, Any]) -> set[str]:
    return {
        agent["name"]
        for agent in listing["agents"]
        for wait in agent["waitingFor"]
        if (wait["agent"], wait["name"]) != ("orchestrator", TASK_REQUEST)
    }


def _describe(deadlock: dict[str, Any]) -> str:
    waits = [_WAITS[wait["kind"]].format(**wait) for wait in deadlock["waits"]]
    if len(waits) > MAX_WAITS_NAMED:
        waits[MAX_WAITS_NAMED:] = [f"and {len(waits) - MAX_WAITS_NAMED} more"]
    return f"{_HEADLINES[deadlock['kind']]}: {'; '.join(waits)}"

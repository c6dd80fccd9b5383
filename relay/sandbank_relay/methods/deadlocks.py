"""Decides which agents are deadlocked. Supervisors and user interfaces only show the result.

There are two kinds of deadlock. In a *circle*, each agent waits for the next one. In a *stall*,
the orchestrator and every running agent do nothing but wait, without a time limit, and nothing is
on its way to any of them.

The relay sees waiting calls, but not what else a caller is doing. A client says that with the
`idle` parameter of a waiting call, and the orchestrator says what it knows with `session.report`.
"""

from collections.abc import Iterable, Mapping
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct
from msgspec.json import decode, encode

from .. import limits
from ..node import presence
from ..node.connection import Call, Plan
from ..node.presence import Awaited, Standstill
from ..node.scope import Scope
from ..rpc.params import Name, Params
from ..rpc.table import Access, method
from ..store.steps import ABANDONED, ORCHESTRATOR, QUESTION, Get, Put, Scan
from .questions import Question
from .records import HOLDING, JOB, JOB_READY, LOCK, REPORT, Agent

TASK_REQUEST = "sandbank.task"
"""The type of a question that the supervisor answers by running a sub-agent. No person sees it."""


class AgentReport(Params):
    """What the orchestrator knows about one agent, and the relay cannot see."""

    state: Literal["working", "waiting", "idle"] | None = None
    tasks: Annotated[list[Name], Meta(max_length=limits.AGENTS)] = []  # noqa: RUF012
    after: Annotated[list[Name], Meta(max_length=limits.AGENTS)] = []  # noqa: RUF012
    wants: Annotated[list[Literal["mail", "job"]], Meta(max_length=2)] = []  # noqa: RUF012


class Report(Params):
    idle: bool = False
    answers: bool = True
    agents: Annotated[dict[Name, AgentReport], Meta(max_length=limits.AGENTS)] = {}  # noqa: RUF012


@method("session.report", Access.MANAGE)
def report(call: Call, params: Report) -> Plan:
    """Says what the orchestrator and the agents that it runs are doing, until the next report."""
    return call.plan(Put(REPORT, "", encode(params)))


class Wait(Struct):
    waiter: str
    kind: str
    agent: str | None
    name: str | None


class Deadlock(Struct):
    kind: Literal["circle", "stall"]
    waits: list[Wait]


class Observation(NamedTuple):
    """What the relay itself sees of a running agent."""

    is_waiting: bool
    standstill: Standstill
    pending: int
    waits_for_person: bool


class Diagnosis(NamedTuple):
    deadlocks: list[Deadlock]
    conditions: dict[str, str]
    """For each running agent: running, waiting, deadlocked or stalled."""


async def diagnose(
    scope: Scope, roster: list[Agent], observed: Mapping[str, Observation]
) -> Diagnosis:
    """Finds the circles among the agents in `observed`, or else a stall."""
    [stored] = await scope.read(Get(REPORT, ""))
    report = decode(stored.value, type=Report) if stored else Report()
    waits, conditions, idle = {}, {}, set()
    for name, seen in observed.items():
        reported = report.agents.get(name) or AgentReport()
        if reported.state == "working":
            waits[name] = list[Wait]()
            conditions[name] = "waiting" if seen.waits_for_person else "running"
            continue
        waits[name] = _waits_of(name, seen.standstill, reported)
        is_waiting = seen.is_waiting or reported.tasks or reported.after
        conditions[name] = "waiting" if is_waiting else "running"
        if waits[name] and (reported.state == "idle" or seen.standstill.idle_since is not None):
            idle.add(name)

    deadlocks = _circles(waits)
    if not deadlocks and stored and report.idle and idle and idle == observed.keys():
        # An agent that has just started, restarted or ended may yet set the others going.
        last_change = max(stored.written, *(agent.changed for agent in roster))
        is_quiet = scope.now - last_change >= presence.STANDSTILL_SECONDS * 1000
        all_waits = [wait for name in observed for wait in waits[name]]
        if is_quiet and not await _is_anything_in_flight(scope, report, all_waits, observed):
            deadlocks = [Deadlock("stall", all_waits)]

    for deadlock in deadlocks:
        word = "deadlocked" if deadlock.kind == "circle" else "stalled"
        conditions |= {wait.waiter: word for wait in deadlock.waits}
    return Diagnosis(deadlocks, conditions)


def _waits_of(name: str, standstill: Standstill, reported: AgentReport) -> list[Wait]:
    awaited = [
        *standstill.waits,
        *(Awaited("task", child) for child in reported.tasks),
        *(Awaited("completion", other) for other in reported.after),
        *(Awaited(kind) for kind in reported.wants),
    ]
    if reported.tasks:  # The report names the sub-agent behind such a question.
        task_request = Awaited("answer", ORCHESTRATOR, TASK_REQUEST)
        awaited = [each for each in awaited if each != task_request]
    return [Wait(name, each.kind, each.agent, each.name) for each in dict.fromkeys(awaited)]


async def _is_anything_in_flight(
    scope: Scope, report: Report, waits: list[Wait], running: Mapping[str, Observation]
) -> bool:
    """Whether one of these waits may end although no agent does anything."""
    for wait in waits:
        if wait.kind == "mail" and running[wait.waiter].pending:
            return True  # It is being delivered, or comes again after a delay or a lease.
        if wait.agent not in (None, ORCHESTRATOR) and wait.agent not in running:
            return True  # The agent has just ended.
        if wait.agent == ORCHESTRATOR and (report.answers or wait.kind != "answer"):
            return True  # The orchestrator may answer, or free its lock.
    if any(wait.kind == "job" for wait in waits):
        [ready] = await scope.read(Scan(JOB_READY, limit=1))
        if ready:
            return True
    if await _may_lapse(scope, {LOCK, JOB} & {wait.kind for wait in waits}, running):
        return True
    return report.answers and await _is_orchestrator_asked(scope, running)


async def _is_orchestrator_asked(scope: Scope, running: Mapping[str, Observation]) -> bool:
    """Whether a running agent has a question open that a person may yet answer."""
    keys = []
    for stored in await scope.scan(QUESTION):
        asked = decode(stored.value, type=Question)
        if asked.to == ORCHESTRATOR and asked.type != TASK_REQUEST and asked.waiter in running:
            keys.append(stored.key)
    abandoned = await scope.read_all([Get(ABANDONED, key) for key in keys])
    return not all(abandoned)


async def _may_lapse(scope: Scope, kinds: set[str], running: Mapping[str, Observation]) -> bool:
    """Whether a lock or claim may run out, because its holder has not renewed it while idle.

    The process that took it may have been killed, while another process of that agent waits.
    """
    if not kinds:
        return False
    holdings = [holding.key.split("\t") for holding in await scope.scan(HOLDING)]
    holdings = [[holder, kind, key] for holder, kind, key in holdings if kind in kinds]
    records = await scope.read_all([Get(kind, key) for _, kind, key in holdings])
    return any(
        record is None
        or holder not in running
        or record.written < (running[holder].standstill.idle_since or 0)
        for (holder, _, _), record in zip(holdings, records, strict=True)
    )


def _circles(waits: Mapping[str, list[Wait]]) -> list[Deadlock]:
    first_wait_for = {
        name: {wait.agent: wait for wait in reversed(own) if wait.agent}
        for name, own in waits.items()
    }
    return [
        Deadlock("circle", [first_wait_for[a][b] for a, b in pairwise([*names, names[0]])])
        for names in circles(first_wait_for)
    ]


def circles(waiting_on: Mapping[str, Iterable[str]]) -> list[list[str]]:
    """Lists of names, each of which waits for the next, and the last for the first."""
    graph = {name: sorted(set(others)) for name, others in waiting_on.items()}
    found: list[list[str]] = []
    while len(found) < limits.CIRCLES:
        try:
            TopologicalSorter(graph).prepare()
            break
        except CycleError as error:
            circle = error.args[1][:0:-1]
        graph[circle[-1]].remove(circle[0])
        first = circle.index(min(circle))
        found.append(circle[first:] + circle[:first])
    return found

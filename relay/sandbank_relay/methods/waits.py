"""Who waits for whom."""

from collections import defaultdict
from graphlib import CycleError, TopologicalSorter

from msgspec.json import decode

from .. import limits
from ..node.presence import Awaited
from ..node.scope import Scope
from ..store.steps import QUESTION
from .questions import Question
from .records import Agent


async def unanswered(scope: Scope, roster: list[Agent]) -> dict[str, list[Awaited]]:
    """For each agent, its oldest open question to each recipient."""
    since = {agent.name: agent.record.order for agent in roster}
    oldest = defaultdict[str, dict[str, Awaited]](dict)
    for stored in await scope.scan(QUESTION):
        question = decode(stored.value, type=Question)
        if int(stored.key) >= since.get(question.asker, 0):
            awaited = Awaited("answer", question.to, question.type)
            oldest[question.asker].setdefault(question.to, awaited)
    return {asker: list(questions.values()) for asker, questions in oldest.items()}


def circles(waiting_on: dict[str, list[str]]) -> list[list[str]]:
    """Lists of names, each of which waits for the next, and the last for the first."""
    graph = {name: list(others) for name, others in waiting_on.items() if others}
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

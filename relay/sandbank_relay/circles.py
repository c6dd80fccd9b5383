"""Finding those who wait for each other."""

from collections.abc import Iterable, Mapping
from graphlib import CycleError, TopologicalSorter

from . import limits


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

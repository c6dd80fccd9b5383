"""The order in which agents start, as their `after` options give it."""

from collections.abc import Collection, Iterator, Sequence
from graphlib import CycleError, TopologicalSorter

from .agent import AgentSpec, members


def prerequisites(specs: Sequence[AgentSpec]) -> dict[str, list[str]]:
    """For each agent, the agents that it comes after. A name with replicas means all of them."""
    groups = {spec.name: list(members(spec)) for spec in specs}
    return {
        name: [member for other in spec.after for member in groups.get(other, [other])]
        for spec in specs
        for name in groups[spec.name]
    }


def mistakes_in_order(
    specs: Sequence[AgentSpec], earlier: Collection[str] = ()
) -> Iterator[tuple[str, str]]:
    """Each spec whose `after` cannot be met, and why. It may also name `earlier` agents."""
    graph = prerequisites(specs)
    spec_of = {name: spec for spec in specs for name in members(spec)}
    for spec in specs:
        for other in graph[next(iter(members(spec)))]:
            if other not in spec_of and other not in earlier:
                yield spec.name, f"there is no agent {other!r}"
            elif other in spec_of and spec_of[other].daemon:
                yield spec.name, f"{other!r} is a daemon, which is not expected to end"
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        circle = error.args[1][::-1]
        yield (
            spec_of[circle[0]].name,
            f"these agents form a circle, so none of them could start: {' after '.join(circle)}",
        )

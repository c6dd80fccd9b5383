"""Jobs that name each other by title, and the order in which they can go on the board."""

import difflib
import heapq
from collections.abc import Collection, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

from sandbank_agent import InvalidPayload
from sandbank_agent.wire import dumps
from sandbank_relay import limits

from .agent import NAME_RULE, is_count, is_name

_TITLES_SHOWN = 10
_TITLES_FOR_ADVICE = 200
"""Past this many, no mistyped title is guessed: each guess looks at all of them."""


@dataclass(frozen=True)
class JobSpec:
    """A job for the board. `after` has the titles of the jobs that must succeed first.

    A value that cannot work raises ValueError here.
    """

    title: str
    payload: Any = None
    _: KW_ONLY
    after: Sequence[str] = ()
    max_attempts: int = 3

    def __post_init__(self) -> None:
        if problem := self._problem():
            raise ValueError(f"job {self.title!r}: {problem}")

    def _problem(self) -> str | None:
        if not is_name(self.title):
            return f"a title has {NAME_RULE}"
        if isinstance(self.after, str):
            return f"`after` must be a list, such as [{self.after!r}]"
        if not isinstance(self.after, Sequence) or not all(isinstance(t, str) for t in self.after):
            return "`after` must be a list of titles"
        if len(self.after) > limits.JOB_DEPENDENCIES:
            return f"`after` has at most {limits.JOB_DEPENDENCIES:,} titles"
        if not is_count(self.max_attempts, least=1) or self.max_attempts > limits.JOB_ATTEMPTS:
            return (
                f"`max_attempts` must be a whole number from 1 to {limits.JOB_ATTEMPTS:,}, "
                f"not {self.max_attempts!r}"
            )
        try:
            dumps(self.payload)
        except InvalidPayload as error:
            return str(error)
        return None


class Fault(NamedTuple):
    """`place` leads from the list of jobs to the value, as in (2, "after", 0)."""

    place: tuple[int, str] | tuple[int, str, int]
    why: str


def faults(specs: Sequence[JobSpec], earlier: Collection[str] = ()) -> Iterator[Fault]:
    """What keeps these jobs off a board that has the `earlier` titles."""
    titles = set(earlier)
    for index, spec in enumerate(specs):
        if spec.title in titles:
            yield Fault((index, "title"), f"the title {spec.title!r} is taken; choose another")
        titles.add(spec.title)
    for index, spec in enumerate(specs):
        for position, title in enumerate(spec.after):
            if title not in titles:
                why = f"no job has the title {title!r}{_advice(title, titles, spec.title)}"
                yield Fault((index, "after", position), why)
    try:
        _graph(specs).prepare()
    except CycleError as error:
        yield _circle(specs, error.args[1][:0:-1])


def in_order(specs: Sequence[JobSpec]) -> Iterator[JobSpec]:
    """Each job after those that it needs, and otherwise as given: workers take the oldest first."""
    graph = _graph(specs)
    graph.prepare()
    ready: list[int] = []
    while graph.is_active():
        for index in graph.get_ready():
            heapq.heappush(ready, index)
        graph.done(first := heapq.heappop(ready))
        yield specs[first]


def _graph(specs: Sequence[JobSpec]) -> TopologicalSorter[int]:
    index_of = {spec.title: index for index, spec in enumerate(specs)}
    needs = ([index_of[title] for title in spec.after if title in index_of] for spec in specs)
    return TopologicalSorter(dict(enumerate(needs)))


def _circle(specs: Sequence[JobSpec], circle: list[int]) -> Fault:
    start = circle.index(first := min(circle))
    titles = [specs[index].title for index in circle[start:] + circle[: start + 1]]
    shown = [repr(title) for title in titles]
    if len(shown) > _TITLES_SHOWN:
        shown[_TITLES_SHOWN - 1 : -1] = ["..."]
    why = f"these jobs form a circle, so none could start: {' after '.join(shown)}"
    return Fault((first, "after", specs[first].after.index(titles[1])), why)


def _advice(title: str, titles: Collection[str], own: str) -> str:
    if len(titles) > _TITLES_FOR_ADVICE:
        return ""
    by_lower_case = {each.lower(): each for each in titles if each != own}
    nearest = difflib.get_close_matches(title.lower(), by_lower_case, n=1)
    return f". Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""

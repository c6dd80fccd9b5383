"""Jobs that name each other by title, and the order in which they can go on the board."""

import difflib
import heapq
import json
from collections.abc import Collection, Iterator, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Any

from pydantic import AfterValidator, Field, ValidationInfo

from sandbank_agent import InvalidPayload
from sandbank_agent.wire import dumps
from sandbank_relay import limits

from .base import NAME_RULE, Mistake, Spec, is_name, team_folder

_TITLES_SHOWN = 10
_TITLES_FOR_ADVICE = 200
"""With more titles than this, no correction is suggested, because each one reads all titles."""


def _title(title: str) -> str:
    if not is_name(title):
        raise ValueError(f"a title has {NAME_RULE}")
    return title


def _payload(value: object, info: ValidationInfo) -> Any:
    if team_folder(info):
        # TOML has dates and times, which JSON lacks.
        try:
            text = json.dumps(value, default=lambda moment: moment.isoformat(), allow_nan=False)
        except ValueError:
            raise ValueError("this is sent as JSON, which has no nan or inf") from None
        return json.loads(text)
    try:
        dumps(value)
    except InvalidPayload as error:
        raise ValueError(str(error)) from None
    return value


Payload = Annotated[Any, AfterValidator(_payload)]
"""Any value that can be sent to the relay."""


class JobSpec(Spec):
    """A job for the board, which any agent may claim."""

    title: Annotated[str, AfterValidator(_title)]
    """The job's name: 1 to 500 characters, unique on the board."""
    payload: Payload = None
    """Any value, for the worker. Dates and times in a team file become ISO 8601 text."""
    after: Sequence[str] = Field(default=(), max_length=limits.JOB_DEPENDENCIES)
    """The titles of jobs that must succeed first. If one does not, this job is cancelled."""
    max_attempts: int = Field(default=3, ge=1, le=limits.JOB_ATTEMPTS)
    """How often the job is offered, if its workers die or raise."""

    def __init__(self, title: str, payload: Any = None, **options: Any) -> None:
        super().__init__(f"job {title!r}", title=title, payload=payload, **options)


def mistakes_in(specs: Sequence[JobSpec], earlier: Collection[str] = ()) -> Iterator[Mistake]:
    """Why these jobs cannot be added to a board that has the `earlier` titles.

    Each mistake's key starts with the job's position in `specs`.
    """
    titles = set(earlier)
    for index, spec in enumerate(specs):
        if spec.title in titles:
            yield Mistake((index, "title"), f"the title {spec.title!r} is taken by another job")
        titles.add(spec.title)
    for index, spec in enumerate(specs):
        for position, title in enumerate(spec.after):
            if title not in titles:
                why = f"no job has the title {title!r}{_advice(title, titles, spec.title)}"
                yield Mistake((index, "after", position), why)
    try:
        _graph(specs).prepare()
    except CycleError as error:
        yield _circle(specs, error.args[1][:0:-1])


def check_jobs(specs: Sequence[JobSpec], earlier: Collection[str] = ()) -> None:
    """Raise ValueError for the first of `mistakes_in`."""
    for key, message in mistakes_in(specs, earlier):
        raise ValueError(f"job {specs[int(key[0])].title!r}: {message}")


def in_order(specs: Sequence[JobSpec]) -> Iterator[JobSpec]:
    """The jobs in the given order, except that each job follows the jobs that it depends on."""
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


def _circle(specs: Sequence[JobSpec], circle: list[int]) -> Mistake:
    start = circle.index(first := min(circle))
    titles = [specs[index].title for index in circle[start:] + circle[: start + 1]]
    shown = [repr(title) for title in titles]
    if len(shown) > _TITLES_SHOWN:
        shown[_TITLES_SHOWN - 1 : -1] = ["..."]
    why = f"these jobs form a circle, so none of them could start: {' after '.join(shown)}"
    return Mistake((first, "after", specs[first].after.index(titles[1])), why)


def _advice(title: str, titles: Collection[str], own: str) -> str:
    if len(titles) > _TITLES_FOR_ADVICE:
        return ""
    by_lower_case = {each.lower(): each for each in titles if each != own}
    nearest = difflib.get_close_matches(title.lower(), by_lower_case, n=1)
    return f". Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""

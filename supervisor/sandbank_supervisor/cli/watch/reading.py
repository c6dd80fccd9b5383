"""Reading what the relay gives out in pages: lists, and a session's events."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ...events import Event, events_of

if TYPE_CHECKING:
    from sandbank_agent import Client

PAGE = 1000


def read_all(
    client: "Client", method: str, field: str, *, key: str = "id", **params: Any
) -> Iterator[dict[str, Any]]:
    """Yields the rows under `field` of every page. Each page begins after the last row's `key`."""
    after = None
    while rows := client.call(method, after=after, **params)[field]:
        yield from rows
        after = rows[-1][key]


def clock(client: "Client") -> int:
    """Returns a number that is at least the `seq` of every past event, and below any future one."""
    return int(client.call("session.overview")["clock"])


class History:
    """A position in a session's events."""

    def __init__(self) -> None:
        self.cursor = 0

    def page(self, client: "Client", wait: float = 0) -> list[Event]:
        after = self.cursor
        page = client.call("events.read", after=after, limit=PAGE, wait=round(wait * 1000))
        self.cursor = page["cursor"]
        return events_of(page, after)

    def so_far(self, client: "Client") -> Iterator[Event]:
        """Yields the events up to now, and ends even if new ones come faster than they are read."""
        now = clock(client)
        while self.cursor < now and (events := self.page(client)):
            yield from events

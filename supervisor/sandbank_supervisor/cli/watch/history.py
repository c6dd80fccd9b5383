"""Reading a session's events."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ...events import Event, events_of

if TYPE_CHECKING:
    from sandbank_agent import Client

PAGE = 1000


class History:
    def __init__(self, cursor: int = 0) -> None:
        self.cursor = cursor

    def page(self, client: "Client", wait: float = 0) -> list[Event]:
        after = self.cursor
        page = client.call("events.read", after=after, limit=PAGE, wait=round(wait * 1000))
        self.cursor = page["cursor"]
        return events_of(page, after)

    def so_far(self, client: "Client") -> Iterator[Event]:
        """Ends even where events come faster than they are read."""
        last = newest_seq(client)
        while self.cursor < last and (events := self.page(client)):
            yield from events


def newest_seq(client: "Client") -> int:
    """By bisection, since the protocol has no call for it."""

    def first_after(seq: int) -> int:
        events = client.call("events.read", after=seq, limit=1)["events"]
        return events[0]["seq"] if events else 0

    low, high = 0, 0
    while seq := first_after(high):
        low, high = seq, seq * 2
    while low < high:
        if seq := first_after(middle := (low + high) // 2):
            low = seq
        else:
            high = middle
    return low

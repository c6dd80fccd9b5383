"""An inbox's counters, and its newest messages, which are held in memory."""

from collections import Counter
from dataclasses import dataclass, field

from msgspec import Struct

from ..steps import inbox_topic


class Recent(Struct, gc=False):
    """A message in memory. Most are acknowledged before they ever get a row."""

    steer: bool
    id: int
    at: int
    expires: int | None
    body: bytes
    attempt: int = 0
    hidden: int | None = None
    owner: str | None = None
    has_row: bool = False
    is_saved: bool = False


@dataclass(eq=False, slots=True)
class Inbox:
    id: int
    name: str
    nonce: str
    sealed: bool = False
    normal: int = 0
    steer: int = 0
    size: int = 0
    keys: int = 0
    top_key: str = ""
    due: int | None = None
    budget: int | None = None

    # The rest is not stored. The recent messages are newer than all others, and go by priority
    # while they are `ready`. Of the others, no ready one has an id below `first_ready`, and None
    # means that none is ready. `leases` counts by owner and priority, once it is needed.
    ready: tuple[dict[int, Recent], dict[int, Recent]] = field(default_factory=lambda: ({}, {}))
    leased: dict[int, Recent] = field(default_factory=dict)
    first_ready: list[int | None] = field(init=False)
    leases: Counter[tuple[str, bool]] | None = None
    topic: str = field(init=False)

    def __post_init__(self) -> None:
        self.topic = inbox_topic(self.name)
        self.first_ready = [0 if count else None for count in (self.normal, self.steer)]
        if not (self.normal or self.steer):
            self.leases = Counter()

    @property
    def recent(self) -> list[Recent]:
        return [*self.leased.values(), *self.ready[False].values(), *self.ready[True].values()]

    @property
    def has_ready(self) -> bool:
        return bool(self.ready[False] or self.ready[True]) or self.first_ready != [None, None]

    def pop_ready(self, id: int) -> Recent | None:
        return self.ready[False].pop(id, None) or self.ready[True].pop(id, None)

    def forget_recent(self) -> None:
        """From now on only their rows stand for them."""
        self.leased.clear()
        for steer, ready in enumerate(self.ready):
            if ready and self.first_ready[steer] is None:
                self.first_ready[steer] = next(iter(ready))
            ready.clear()

    def free_place(self, owner: str | None, steer: bool, count: int = 1) -> None:
        if owner is not None and self.leases is not None:
            if (left := self.leases[owner, steer] - count) > 0:
                self.leases[owner, steer] = left
            else:
                self.leases.pop((owner, steer), None)

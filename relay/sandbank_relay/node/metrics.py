"""What this node has done, in plain numbers that are cheap to raise. `/metrics` reads them."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from time import monotonic

from ..rpc.errors import RpcError
from ..rpc.frames import Request
from ..store.steps import Taken

BOUNDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0)
UNKNOWN = "unknown"  # stands for every name that is no method's


class Durations:
    """A histogram. `counts` has a bucket for each of `BOUNDS`, and one for longer times."""

    __slots__ = ("counts", "seconds", "untimed")

    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS) + 1)
        self.seconds = 0.0
        self.untimed = 0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(BOUNDS, seconds)] += 1
        self.seconds += seconds


class Metrics:
    def __init__(self, methods: Iterable[str]) -> None:
        self.calls = {name: Durations() for name in (*methods, UNKNOWN)}
        self.errors = Counter[tuple[str, str]]()  # by method and cause
        self.rejections = Counter[str]()  # of whole requests, by cause
        self.deliveries = self.redeliveries = 0

    def note_frame(self, requests: list[Request | None], began: float | None) -> None:
        """Counts a frame's calls, each with the duration of the whole frame.

        `began` is None if one of them has waited. The calls are then counted but not timed.
        """
        calls = self.calls
        if began is None:
            for request in requests:
                calls[self.method_of(request)].untimed += 1
            return
        seconds = monotonic() - began
        place = bisect_left(BOUNDS, seconds)
        for request in requests:
            durations = (request and calls.get(request.method)) or calls[UNKNOWN]
            durations.counts[place] += 1
            durations.seconds += seconds

    def note_error(self, request: Request | None, error: RpcError) -> None:
        self.errors[self.method_of(request), error.cause] += 1

    def note_rejection(self, error: RpcError) -> None:
        self.rejections[error.cause] += 1

    def note_taken(self, taken: Taken) -> None:
        if not taken.again:
            self.deliveries += len(taken.messages)
            for message in taken.messages:
                if message.attempt > 1:
                    self.redeliveries += 1

    def method_of(self, request: Request | None) -> str:
        return request.method if request and request.method in self.calls else UNKNOWN

"""How long the client waits, and how it says so on the wire."""

from __future__ import annotations

import math
import time

from .errors import ConfigError

#: The longest that the client asks the relay to wait. Over HTTP, silence shows only after it.
POLL = 10.0
#: How long a client that is failing anyway tries to settle its mail.
FAREWELL = 3.0
#: Time for the relay to see that a poll has hung up, lest the poll take what is given back.
HANG_UP = 0.25


def milliseconds(seconds: float) -> int:
    if not math.isfinite(seconds):
        raise ConfigError(f"expected a number of seconds, got {seconds!r}")
    return math.ceil(seconds * 1000)


class Deadline:
    """Cuts a wait of `timeout` seconds, or without end, into polls."""

    def __init__(self, timeout: float | None) -> None:
        if timeout is not None and math.isnan(timeout):
            raise ConfigError("timeout must be a number of seconds or None, not nan")
        self._end = math.inf if timeout is None else time.monotonic() + timeout

    def left(self) -> float:
        return max(0, self._end - time.monotonic())

    def poll(self) -> float:
        return min(POLL, self.left())

    def passed(self) -> bool:
        return time.monotonic() >= self._end

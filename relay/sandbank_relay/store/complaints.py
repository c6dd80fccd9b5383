"""Saying why a store is unavailable, without flooding the log."""

import logging
import time

logger = logging.getLogger(__name__)

_QUIET_SECONDS = 60


class Complaints:
    def __init__(self, location: str) -> None:
        self._location = location
        self._last = ("", 0.0)

    def log(self, problem: str) -> None:
        last, when = self._last
        if problem != last or time.monotonic() - when > _QUIET_SECONDS:
            logger.error("Calls are refused until this is mended: %s: %s", self._location, problem)
            self._last = (problem, time.monotonic())

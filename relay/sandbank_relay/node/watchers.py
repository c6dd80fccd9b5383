"""The consoles that are watching a session, so that a relay can let them finish reading."""

import time

_FORGET_AFTER_SECONDS = 30  # even a console in a hidden tab calls more often than this
_MOST_WATCHERS = 1_000


class Watchers:
    def __init__(self) -> None:
        self._last_calls: dict[tuple[str, str], float] = {}

    def note(self, session: str, watcher: str, *, is_done: bool) -> None:
        self._last_calls.pop((session, watcher), None)
        if not is_done:
            self._last_calls[session, watcher] = time.monotonic()
        if len(self._last_calls) > _MOST_WATCHERS:
            del self._last_calls[next(iter(self._last_calls))]

    def sessions(self) -> set[str]:
        """The sessions that a console is still reading."""
        oldest = time.monotonic() - _FORGET_AFTER_SECONDS
        return {session for (session, _), at in self._last_calls.items() if at > oldest}

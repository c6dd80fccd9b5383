"""Tells the relay that the agents are alive, however silent they are."""

import contextlib
import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from sandbank_agent import Client, SandbankError

logger = logging.getLogger(__name__)

LOST_AFTER = 60.0
"""Seconds without a sign of an agent after which the relay fails it."""
PINGS = 4
"""In each `LOST_AFTER`, so that a few may go astray."""
AT_ONCE = 32
"""Pings in flight. One by one, a large team's round to a distant relay would take too long."""


class Presence:
    """Pings as each agent in `names`, from a thread, since the user may block the event loop.

    The supervisor knows whether a process lives, so the relay loses an agent only with it.
    """

    def __init__(self, client_for: Callable[[str], Client]) -> None:
        self.names: set[str] = set()
        self._client_for = client_for
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="sandbank-presence", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Blocks until the pings in flight have ended."""
        self._stopped.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._stopped.wait(LOST_AFTER / PINGS):
            try:
                with ThreadPoolExecutor(AT_ONCE, "sandbank-ping") as pool:
                    pings = [pool.submit(self._ping, name) for name in self.names.copy()]
                for ping in pings:
                    ping.result()
            except Exception:  # Such as a limit on threads. The next round may still be in time.
                logger.exception("Could not tell the relay that the agents are alive")

    def _ping(self, name: str) -> None:
        if self._stopped.is_set():
            return
        # A client for each ping: kept ones would cost every agent a thread and a socket.
        with contextlib.suppress(SandbankError), self._client_for(name) as client:
            client.call("session.ping")

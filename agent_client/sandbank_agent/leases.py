"""What locks and claims share: a lease that the background thread renews."""

from __future__ import annotations

import threading
import time
from contextlib import suppress
from functools import partial

from .errors import ClientClosed, Unavailable
from .waiting import DISCONNECT_DELAY, Pending, milliseconds

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .transport.core import Call
    from .transport.driver import Driver


class Lease:
    """A lock or a claim. The caller of its methods holds the mutex of its `Leases`."""

    def __init__(self, leases: Leases) -> None:
        self.leases = leases
        self._renewed_at: float | None = None  # None while the lease is not being renewed
        self._renewal: Call | None = None
        self._why_lost: str | None = None

    def renewal_call(self) -> tuple[str, dict[str, Any]]:
        """The method and the parameters that renew the lease."""
        raise NotImplementedError

    def end(self, error: object = None) -> None:
        """Gives the lease up, without waiting for the relay's answer."""
        raise NotImplementedError

    def on_renewed(self, result: Any) -> None:
        """Called with the result of each renewal."""

    def start_renewing(self) -> None:
        self._renewed_at = time.monotonic()

    def stop_renewing(self) -> None:
        self._renewed_at = None
        if self._renewal:
            self.leases.driver.abandon(self._renewal)

    def mark_lost(self, cause: str) -> None:
        self._why_lost = cause
        self.stop_renewing()

    def why_lost(self) -> str | None:
        """Why the lease is lost, or None if it still holds.

        An overdue lease counts as lost, because a shared relay may be running but out of reach.
        If the relay was down instead, the next renewal shows that the lease has held.
        """
        with self.leases.mutex:
            if self.leases.driver.config.own_relay:
                return self._why_lost
            lease = self.leases.duration
            if self._renewed_at is not None and time.monotonic() >= self._renewed_at + lease:
                return f"it could not be renewed within the lease of {lease:g} s"
            return self._why_lost

    def tick(self, now: float) -> None:
        if self._renewed_at is None or self._renewal:
            return
        if now >= self._renewed_at + self.leases.duration / 4:
            self._renewal = call = self.leases.driver.start(*self.renewal_call())
            call.on_done(partial(self._on_renewal_answered, call, now))

    def _on_renewal_answered(self, call: Call, sent: float) -> None:
        with self.leases.mutex:
            self._renewal = None
            if self._renewed_at is None or isinstance(call.error, Unavailable):
                return
            if call.error:
                self.mark_lost(str(call.error))
            else:
                self._renewed_at = sent
                self.on_renewed(call.value)


class Leases:
    """All the locks and claims of one client."""

    def __init__(self, driver: Driver) -> None:
        self.driver, self.duration = driver, driver.config.lease
        self.duration_ms = milliseconds(self.duration)
        self.mutex = threading.RLock()
        self.active: list[Lease] = []
        #: The calls of `job.claim` whose answers no loop has taken yet.
        self.untaken_claims: set[Call] = set()
        self.is_closed = False
        self._requests: set[Call] = set()
        driver.on_tick.append(self._tick)

    def request(self, method: str, params: dict[str, Any], wait: float, idle: int | None) -> Call:
        """Asks for a lock or a job. A wait goes over HTTP, where disconnecting cancels it."""
        params = {**params, "wait": milliseconds(wait), "idle": idle}
        with self.mutex:
            if self.is_closed:
                raise ClientClosed(f"cannot call {method}: the client is closed")
            call = self.driver.start(method, params, over_http=wait > 0)
            self._requests.add(call)
        call.on_done(partial(self._requests.discard, call))
        return call

    def withdraw(self, claim: Call) -> None:
        """Returns any job that this `job.claim` got or will get, without using up an attempt."""
        with self.mutex:
            if claim in self.untaken_claims:
                self.untaken_claims.remove(claim)
                self.driver.abandon(claim)
                self.driver.send("job.release", {"idempotencyKey": claim.key})

    def end_all(self, error: object) -> None:
        with self.mutex:
            for lease in self.active.copy():
                lease.end(error)

    async def close(self, error: object) -> None:
        with self.mutex:
            self.is_closed = True
            for claim in self.untaken_claims.copy():
                self.withdraw(claim)
            waits = [call for call in self._requests.copy() if call.waits and not call.abandoned]
        for call in waits:
            self.driver.abandon(call)
        if waits and self.active:  # Otherwise a wait could take what is given back.
            await self.driver.wait(Pending(), DISCONNECT_DELAY)
        self.end_all(error)

    def _tick(self, now: float) -> None:
        with self.mutex, suppress(ClientClosed):
            for lease in self.active.copy():
                lease.tick(now)

"""What locks and claims share: a lease that the I/O thread renews, and a wait to obtain it."""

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


class Hold:
    """A lock or a claim. Its methods run under the mutex of its `Holds`."""

    def __init__(self, holds: Holds) -> None:
        self.holds = holds
        self._renewed: float | None = None  # None unless it is being kept
        self._renewal: Call | None = None
        self._loss: str | None = None

    def renewal(self) -> tuple[str, dict[str, Any]]:
        """The call that renews it."""
        raise NotImplementedError

    def end(self, error: object = None) -> None:
        """Gives it up, without waiting."""
        raise NotImplementedError

    def renewed(self, result: Any) -> None:
        """Sees the answer to a renewal."""

    def keep(self) -> None:
        self._renewed = time.monotonic()

    def stop_renewing(self) -> None:
        self._renewed = None
        if self._renewal:
            self.holds.driver.abandon(self._renewal)

    def lose(self, cause: str) -> None:
        self._loss = cause
        self.stop_renewing()

    def loss(self) -> str | None:
        """Why it is lost, if it is.

        The clock decides too, because a shared relay may be running but out of reach.
        """
        with self.holds.mutex:
            if self.holds.driver.config.own_relay:
                return self._loss
            lease = self.holds.lease
            if self._renewed is not None and time.monotonic() >= self._renewed + lease:
                self.lose(f"it could not be renewed within the lease of {lease:g} s")
            return self._loss

    def tick(self, now: float) -> None:
        if self.loss() or self._renewed is None or self._renewal:
            return
        if now >= self._renewed + self.holds.lease / 4:
            self._renewal = call = self.holds.driver.start(*self.renewal())
            call.on_done(partial(self._answered, call, now))

    def _answered(self, call: Call, sent: float) -> None:
        with self.holds.mutex:
            self._renewal = None
            if self._renewed is None or isinstance(call.error, Unavailable):
                return
            if call.error:
                self.lose(str(call.error))
            else:
                self._renewed = sent
                self.renewed(call.value)


class Holds:
    """All the locks and claims of one client."""

    def __init__(self, driver: Driver) -> None:
        self.driver, self.lease = driver, driver.config.lease
        self.lease_ms = milliseconds(self.lease)
        self.mutex = threading.RLock()
        self.all: list[Hold] = []
        #: The calls of `job.claim` whose answers no loop has taken yet.
        self.unseen: set[Call] = set()
        self.is_closed = False
        self._requests: set[Call] = set()
        driver.on_tick.append(self._tick)

    def request(self, method: str, params: dict[str, Any], wait: float, idle: int | None) -> Call:
        """A wait goes over HTTP, where hanging up ends it before it takes anything."""
        params = {**params, "wait": milliseconds(wait), "idle": idle}
        with self.mutex:
            if self.is_closed:
                raise ClientClosed(f"cannot call {method}: the client is closed")
            call = self.driver.start(method, params, over_http=wait > 0)
            self._requests.add(call)
        call.on_done(partial(self._requests.discard, call))
        return call

    def withdraw(self, claim: Call) -> None:
        """Whatever that call got, or is about to get, goes back without costing an attempt."""
        with self.mutex:
            if claim in self.unseen:
                self.unseen.remove(claim)
                self.driver.abandon(claim)
                self.driver.send("job.release", {"idempotencyKey": claim.key})

    def end_all(self, error: object) -> None:
        with self.mutex:
            for hold in self.all.copy():
                hold.end(error)

    async def close(self, error: object) -> None:
        with self.mutex:
            self.is_closed = True
            for claim in self.unseen.copy():
                self.withdraw(claim)
            waits = [call for call in self._requests.copy() if call.waits and not call.abandoned]
        for call in waits:
            self.driver.abandon(call)
        if waits and self.all:  # lest one of them take what is given back
            await self.driver.wait(Pending(), DISCONNECT_DELAY)
        self.end_all(error)

    def _tick(self, now: float) -> None:
        with self.mutex, suppress(ClientClosed):
            for hold in self.all.copy():
                hold.tick(now)

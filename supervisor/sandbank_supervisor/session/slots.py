"""Which sub-agents may work now. A waiting sub-agent does not count towards `max_concurrent`."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from typing import Literal

PATIENCE = 1.0
"""Seconds for which a waiting agent keeps its slot, because most waits are over by then."""

Wanted = Literal["mail", "job"]


class Slot:
    """Whether one agent may work, and what it waits for. Only a slot from `Slots` ever queues."""

    def __init__(self, depth: int = 0, reschedule: Callable[[], None] | None = None) -> None:
        self.depth = depth
        self.turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Done while the agent need not queue."""
        self.has_begun = False
        self.sees_every_wait = False
        """Whether each wait passes through `waiting`. If not, the relay reports the waits."""
        self.waits_at_the_relay = False
        self._reschedule = reschedule
        self._waits: list[Wanted | None] = []
        self._waits_changed = 0.0
        self._finite_calls = 0
        self._has_stepped_aside = False
        if not reschedule:
            self.turn.set_result(None)

    @property
    def is_taken(self) -> bool:
        return self.turn.done() and not (self._has_stepped_aside or self.waits_at_the_relay)

    @property
    def is_waiting(self) -> bool:
        return bool(self._waits)

    @property
    def wants(self) -> list[Wanted]:
        """Whether the agent waits for mail or a job. The relay can see its other waits."""
        return sorted({wanted for wanted in self._waits if wanted})

    @property
    def state(self) -> Literal["working", "waiting", "idle"]:
        """An agent is idle if it does nothing but wait without a time limit.

        A new wait does not count yet, because a question in the inbox may still interrupt it.
        """
        if not self._waits or time.monotonic() - self._waits_changed < 1.5 * PATIENCE:
            return "working"
        return "waiting" if self._finite_calls else "idle"

    def step_aside(self) -> None:
        """If the agent is waiting, let another agent work in its place."""
        if self._reschedule and self.is_waiting:
            self._has_stepped_aside = True
            self._reschedule()

    def stop_queueing(self) -> None:
        """The agent has ended, so it need not queue for what it still has to clean up."""
        self._reschedule = None
        if not self.turn.done():
            self.turn.set_result(None)

    @contextlib.contextmanager
    def finite_call(self) -> Iterator[None]:
        self._finite_calls += 1
        try:
            yield
        finally:
            self._finite_calls -= 1

    @contextlib.asynccontextmanager
    async def waiting(self, wanted: Wanted | None = None) -> AsyncIterator[None]:
        """Mark a wait. An agent that has stepped aside queues again when its last wait ends."""
        loop = asyncio.get_running_loop()
        self._waits.append(wanted)
        self._waits_changed = time.monotonic()
        patience = loop.call_later(PATIENCE, self.step_aside)
        try:
            yield
        finally:
            patience.cancel()
            self._waits.remove(wanted)
            self._waits_changed = time.monotonic()
            if self._reschedule and self._has_stepped_aside and not self.is_waiting:
                self._has_stepped_aside = False
                if self.turn.done():
                    self.turn = loop.create_future()
                self._reschedule()
        await asyncio.shield(self.turn)


class Slots:
    """Hands out turns to the sub-agents of a session, so that at most `capacity` work at once."""

    def __init__(self, capacity: int | None) -> None:
        self._capacity = capacity or math.inf
        self._slots: dict[str, Slot] = {}

    def add(self, name: str, depth: int) -> Slot:
        self._slots[name] = slot = Slot(depth, self._hand_out_turns)
        self._hand_out_turns()
        return slot

    def remove(self, name: str) -> None:
        self._slots.pop(name).stop_queueing()
        self._hand_out_turns()

    def note_waits_at_the_relay(self, waiters: Collection[str]) -> None:
        for name, slot in self._slots.items():
            slot.waits_at_the_relay = name in waiters and not slot.sees_every_wait
        self._hand_out_turns()

    def _hand_out_turns(self) -> None:
        room = self._capacity - sum(slot.is_taken for slot in self._slots.values())
        queued = [slot for slot in self._slots.values() if not slot.turn.done()]
        # Agents that have begun go first, and then the deepest. That keeps few sandboxes alive.
        for slot in sorted(queued, key=lambda slot: (not slot.has_begun, -slot.depth)):
            if room > 0:
                slot.has_begun = True
                slot.turn.set_result(None)
                room -= slot.is_taken

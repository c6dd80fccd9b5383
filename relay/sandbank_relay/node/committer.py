"""Group commit: the steps that arrive in one turn of the event loop share a commit."""

import asyncio
import time
from collections.abc import Callable

from .. import logs
from ..store.protocol import Store
from ..store.steps import UNAVAILABLE, Outcome, Step
from .meters import Durations

logger = logs.logger_for(__name__)

_FROZEN_SECONDS = 3

Then = Callable[[Outcome], object]


class Committer:
    """Steps take effect, and their callbacks run, in the order of submission."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.durations = Durations()
        self.steps_committed = 0
        self._steps: list[Step] = []
        self._callbacks: list[Then | None] = []
        self._latecomers: list[Callable[[], None]] = []
        self._wanted = asyncio.Event()
        self._troubled = time.monotonic()
        self._last_beat = time.time()  # unlike the monotonic clock, this runs on in a suspend

    @property
    def steady_for(self) -> int:
        """Milliseconds since this node began to serve, regained the store or woke from a freeze."""
        if time.time() - self._last_beat > _FROZEN_SECONDS:
            return 0
        return int((time.monotonic() - self._troubled) * 1000)

    def note_beat(self) -> None:
        """A node that was suspended, as by Ctrl-Z or a laptop's lid, could hear nobody."""
        if not self.steady_for:
            self.note_trouble()
        self._last_beat = time.time()

    def note_trouble(self) -> None:
        self._troubled = time.monotonic()

    def submit(self, step: Step, then: Then | None = None) -> None:
        if not self._steps:
            self._wanted.set()
        self._steps.append(step)
        self._callbacks.append(then)

    def before_commit(self, submit: Callable[[], None]) -> None:
        """Calls `submit` at the last moment, so that its step follows all the others."""
        self._latecomers.append(submit)
        self._wanted.set()

    def commit(self, step: Step) -> asyncio.Future[Outcome]:
        """Cancelling the future does not take the step back."""
        future: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()

        def resolve(outcome: Outcome) -> None:
            if not future.done():
                future.set_result(outcome)

        self.submit(step, resolve)
        return future

    async def run(self) -> None:
        while True:
            await self._wanted.wait()
            await asyncio.sleep(0)  # sockets get a turn, and what they bring shares this commit
            latecomers, self._latecomers = self._latecomers, []
            for submit in latecomers:
                submit()
            self._wanted.clear()
            steps, callbacks = self._steps, self._callbacks
            self._steps, self._callbacks = [], []
            for then, outcome in zip(callbacks, await self._commit(steps), strict=True):
                if outcome is UNAVAILABLE:
                    self.note_trouble()
                try:
                    if then:
                        then(outcome)
                except Exception:
                    logger.exception("An outcome was not handled")

    async def _commit(self, steps: list[Step]) -> list[Outcome]:
        began = time.monotonic()
        try:
            return await self._store.commit(steps)
        except Exception:
            logger.exception("A commit failed")
            return [UNAVAILABLE] * len(steps)
        finally:
            self.durations.add(time.monotonic() - began)
            self.steps_committed += len(steps)

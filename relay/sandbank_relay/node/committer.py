"""Group commit: the steps that arrive in one turn of the event loop share a commit.

A session gets only a share of each commit, and the rest of its steps wait for the next. After it
has used up a share, it also gives way for a moment if other sessions have steps. So a quiet
session's call, and the call that follows from its answer, wait for at most one share of a flood.
"""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Callable
from itertools import zip_longest

from .. import limits, logs
from ..store.protocol import Store
from ..store.steps import UNAVAILABLE, Broadcast, Enqueue, EnqueueEach, Outcome, Put, Step
from .metrics import Durations

logger = logs.logger_for(__name__)

_FROZEN_SECONDS = 3
_GIVE_WAY_SECONDS = 0.004
_GROUPED_SENDS_LIKE_A_STEP = 3
_BYTES_LIKE_A_STEP = 2 * 1024
_STEPS_LIKE_A_BROADCAST = 250

OnOutcome = Callable[[Outcome], object]


class _Queue(deque[tuple[Step, OnOutcome | None, int]]):
    """A session's steps, each with its callback and weight."""

    weight = 0


class Committer:
    """A session's steps take effect, and their callbacks run, in the order of submission."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.durations = Durations()
        self.steps_committed = 0
        self._queues = defaultdict[str, _Queue](_Queue)
        self._flooding: set[str] = set()  # the sessions that used up their share
        self._give_way_until = 0.0
        self._before_commit: list[Callable[[], None]] = []
        self._wanted = asyncio.Event()
        self._last_outage = time.monotonic()
        self._last_beat = time.time()  # unlike the monotonic clock, this runs on in a suspend

    @property
    def ms_since_outage(self) -> int:
        """Milliseconds since this node began to serve, regained the store or woke from a freeze."""
        if time.time() - self._last_beat > _FROZEN_SECONDS:
            return 0
        return int((time.monotonic() - self._last_outage) * 1000)

    def note_beat(self) -> None:
        """Records a heartbeat. A long gap means that this process was suspended: an outage."""
        if not self.ms_since_outage:
            self.note_outage()
        self._last_beat = time.time()

    def note_outage(self) -> None:
        """Records an outage of the whole node. The store records those of single sessions."""
        self._last_outage = time.monotonic()

    def submit(self, step: Step, then: OnOutcome | None = None) -> None:
        if not self._queues:
            self._wanted.set()
        queue, weight = self._queues[step.session], _weight(step)
        queue.append((step, then, weight))
        queue.weight += weight

    def is_overloaded(self, session: str) -> bool:
        return session in self._queues and self._queues[session].weight > limits.WAITING_STEPS

    def before_commit(self, submit: Callable[[], None]) -> None:
        """Calls `submit` just before the next commit, so that its step follows the others."""
        self._before_commit.append(submit)
        self._wanted.set()

    def commit(self, step: Step) -> asyncio.Future[Outcome]:
        """Submits a step and returns its future outcome. Cancelling does not undo the step."""
        future: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()

        def resolve(outcome: Outcome) -> None:
            if not future.done():
                future.set_result(outcome)

        self.submit(step, resolve)
        return future

    async def commit_next(self) -> None:
        """Waits for steps, and commits a share of them.

        If this raises, every step that was submitted has been answered, so no call hangs.
        """
        await self._wanted.wait()
        await asyncio.sleep(0)  # sockets get a turn, and what they bring shares this commit
        before_commit, self._before_commit = self._before_commit, []
        callbacks: list[OnOutcome | None] = []
        outcomes: list[Outcome] = []
        try:
            for submit in before_commit:
                submit()
            steps = self._take_shares(callbacks)
            unfinished = set(self._queues)
            if not unfinished:
                self._wanted.clear()
            elif not steps:  # only floods are left, and they are giving way
                await asyncio.sleep(_GIVE_WAY_SECONDS / 4)
                return
            outcomes = await self._commit(steps)
            for step, outcome in zip(steps, outcomes, strict=True):
                if outcome is UNAVAILABLE and step.session in unfinished:
                    callbacks += self._drop_queue(step.session)  # these would overtake the retry
        except BaseException:
            self.note_outage()
            self._wanted.set()
            outcomes = []
            for session in list(self._queues):
                callbacks += self._drop_queue(session)
            raise
        finally:
            for then, outcome in zip_longest(callbacks, outcomes):
                try:
                    if then:
                        then(outcome or UNAVAILABLE)
                except Exception:
                    logger.exception("Handling the outcome of a commit failed")

    def _drop_queue(self, session: str) -> list[OnOutcome | None]:
        return [then for _, then, _ in self._queues.pop(session, ())]

    def _sessions_to_serve(self) -> list[str]:
        if self._flooding:
            quiet = [session for session in self._queues if session not in self._flooding]
            now = time.monotonic()
            if quiet and not self._give_way_until:
                self._give_way_until = now + _GIVE_WAY_SECONDS
            if now < self._give_way_until:
                return quiet
            self._flooding, self._give_way_until = set(), 0
        return list(self._queues)

    def _take_shares(self, callbacks: list[OnOutcome | None]) -> list[Step]:
        steps = []
        for session in self._sessions_to_serve():
            queue, share = self._queues[session], 0
            while queue and share < limits.STEPS_OF_SESSION:
                step, then, weight = queue.popleft()
                steps.append(step)
                callbacks.append(then)
                share += weight
            queue.weight -= share
            if share >= limits.STEPS_OF_SESSION:
                self._flooding.add(session)
            if not queue:
                del self._queues[session]
        return steps

    async def _commit(self, steps: list[Step]) -> list[Outcome]:
        began = time.monotonic()
        try:
            return await self._store.commit(steps)
        finally:
            self.durations.add(time.monotonic() - began)
            self.steps_committed += len(steps)


def _weight(step: Step) -> int:
    """Estimates the cost of a step, as a number of small steps."""
    weight = 1
    for op in step.ops:
        if type(op) is Enqueue:
            weight += len(op.body) // _BYTES_LIKE_A_STEP
        elif type(op) is EnqueueEach:
            size = sum([len(message.body) for message in op.messages])
            weight += len(op.messages) // _GROUPED_SENDS_LIKE_A_STEP + size // _BYTES_LIKE_A_STEP
        elif type(op) is Put:
            weight += len(op.value) // _BYTES_LIKE_A_STEP
        elif type(op) is Broadcast:
            weight += _STEPS_LIKE_A_BROADCAST * (1 + len(op.body) // _BYTES_LIKE_A_STEP)
    return weight

"""What the store holds, added up over all sessions without holding up their calls."""

import asyncio
import time
from dataclasses import dataclass

from .methods.records import AGENT
from .node.node import Node
from .store.protocol import Unavailable
from .store.steps import LETTER, Count, Oldest, Outcome, Pending, Refusal, Step

_READS = (Count(AGENT), Count(LETTER), Pending(), Oldest())
_SESSIONS_IN_COMMIT = 25
_LONGEST_PAUSE_SECONDS = 0.003  # after each commit, agents get about as long to themselves
_PATIENCE_SECONDS = 5  # half of what Prometheus gives a scrape


@dataclass
class Totals:
    taken_at: float
    sessions: int = 0
    agents: int = 0
    dead_letters: int = 0
    pending: int = 0
    deepest_inbox: int = 0
    oldest_seconds: float = 0

    def add(self, outcome: Outcome) -> None:
        roster, letters, depths, oldest = outcome.results
        self.sessions += 1
        self.agents += roster.count
        self.dead_letters += letters.count
        self.pending += sum(depths.values())
        self.deepest_inbox = max([self.deepest_inbox, *depths.values()])
        if oldest is not None:
            self.oldest_seconds = max(self.oldest_seconds, (outcome.now - oldest) / 1000)


class Census:
    """One count runs at a time, however many ask."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._counting: asyncio.Task[None] | None = None
        self._latest: Totals | None = None

    async def totals(self) -> Totals | None:
        """Fresh totals, or the last if counting takes long. None if the store cannot be read."""
        if self._counting is None or self._counting.done():
            self._counting = self._node.spawn(self._refresh())
        await asyncio.wait([self._counting], timeout=_PATIENCE_SECONDS)
        return self._latest

    async def _refresh(self) -> None:
        try:
            self._latest = await self._count()
        except Unavailable:
            self._latest = None

    async def _count(self) -> Totals:
        node, totals, after = self._node, Totals(time.time()), ""
        while ids := await node.store.sessions(after, _SESSIONS_IN_COMMIT):
            began = time.monotonic()
            for future in [node.committer.commit(Step(id, _READS)) for id in ids]:
                outcome = await future
                if outcome.refusal is Refusal.UNAVAILABLE:
                    raise Unavailable
                if outcome.refusal is None:  # else the session has just been removed
                    totals.add(outcome)
            after = ids[-1]
            await asyncio.sleep(min(time.monotonic() - began, _LONGEST_PAUSE_SECONDS))
        return totals

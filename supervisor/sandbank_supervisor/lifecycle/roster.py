"""A session's agents: who may join, and what the relay's events say about them."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from sandbank_agent import Completion, SandbankError

from ..errors import SessionEnded, SupervisorError
from ..link.link import Link
from ..specs.agent import AgentSpec, members, needs_of
from .assignment import Surroundings
from .lifecycle import Lifecycle

POLL = 30.0

logger = logging.getLogger("sandbank.supervisor")


class Roster:
    def __init__(
        self,
        max_agents: int,
        on_event: Callable[[dict[str, Any]], None],
        on_gap: Callable[[], None],
    ) -> None:
        self.lifecycles: dict[str, Lifecycle] = {}
        self._max_agents = max_agents
        self._on_event = on_event
        self._on_gap = on_gap
        self.cursor = 0
        self._ending = False

    def __getitem__(self, name: str) -> Lifecycle:
        if name not in self.lifecycles:
            known = ", ".join(self.lifecycles) or "none"
            raise SupervisorError(f"there is no agent {name!r}; the session has: {known}")
        return self.lifecycles[name]

    def start(self, specs: Sequence[AgentSpec], around: Surroundings) -> list[Lifecycle]:
        """Admit all of the team or none. It never yields, so concurrent spawns cannot overbook."""
        self._admit(specs, around)
        team = [
            Lifecycle(name, spec, variables, around)
            for spec in specs
            for name, variables in members(spec).items()
        ]
        registered = asyncio.create_task(_register(team))
        for lifecycle in team:
            self.lifecycles[lifecycle.agent.name] = lifecycle
            lifecycle.start(registered)
        return team

    def add_child(
        self, name: str, spec: AgentSpec, around: Surroundings, parent: Lifecycle | None, depth: int
    ) -> Lifecycle:
        """Admit a sub-agent, which the caller must start before it yields."""
        spec = spec.replace(name=name)
        self._admit([spec], around)
        needs = needs_of(spec, isolated=bool(parent and parent.assignment.isolated))
        around.scheduler.check(needs)
        self.lifecycles[name] = child = Lifecycle(name, spec, {}, around)
        child.assignment.needs = needs
        child.agent.parent, child.agent.depth = parent.agent.name if parent else None, depth
        return child

    def recall(self, around: Surroundings) -> None:
        """List the sub-agents of earlier supervisors. They have their results, and never run."""
        past = around.past
        for child in reversed(past.children):
            if child.name in past.results:
                ended = Lifecycle(child.name, AgentSpec(child.name, "true"), {}, around)
                ended.agent.parent, ended.agent.depth = child.parent, child.depth
                ended.agent.sync_error = child.merge_error
                self.lifecycles[child.name] = ended
                ended.start(asyncio.create_task(ended.register()))

    def _admit(self, specs: Sequence[AgentSpec], around: Surroundings) -> None:
        if self._ending:
            raise SessionEnded("the session has closed, and starts no more agents")
        earlier = {child.name for child in around.past.children} - self.lifecycles.keys()
        total = len(self.lifecycles) + len(earlier) + sum(spec.replicas or 1 for spec in specs)
        if total > self._max_agents:
            raise SupervisorError(
                f"that would make {total} agents in this session, "
                f"and max_agents allows {self._max_agents}"
            )
        names = Counter(
            [*self.lifecycles, *earlier, *(name for spec in specs for name in members(spec))]
        )
        if taken := [name for name, uses in names.items() if uses > 1]:
            raise SupervisorError(f"the name {taken[0]!r} is taken; each agent needs its own")

    def stop_all(self, status: str, cause: str) -> None:
        self._ending = True
        for lifecycle in self.lifecycles.values():
            lifecycle.session_ends(status, cause)

    async def all_ended(self) -> None:
        ends = [lifecycle.ended() for lifecycle in self.lifecycles.values()]
        await asyncio.gather(*ends, return_exceptions=True)
        recordings = [each.recording for each in self.lifecycles.values() if each.recording]
        await asyncio.gather(*recordings, return_exceptions=True)

    async def announce_failure(self, link: Link, failed: Lifecycle, completion: Completion) -> None:
        """Fellow replicas and sub-agents are spared: they wait for work, or do their own."""
        if self._ending:
            return
        others = [
            name
            for name, other in self.lifecycles.items()
            if other.spec is not failed.spec and not (other.agent.completion or other.agent.depth)
        ]
        try:
            await link.announce_failure(completion, others)
        except SandbankError as error:
            logger.warning("Not every agent was told that %r failed: %s", completion.name, error)

    async def follow(self, link: Link, mail_arrived: Callable[[], None]) -> None:
        """Keep up with the relay until cancelled. One waiting call serves any number of agents."""
        while True:
            try:
                if await self.read_events(link, POLL):
                    mail_arrived()
            except SandbankError as error:
                logger.warning("The session's events could not be read: %s", error)
                await asyncio.sleep(1)

    async def catch_up(self, link: Link) -> None:
        while await self.read_events(link, wait=0):
            pass

    async def read_events(self, link: Link, wait: float) -> bool:
        """Take in one page of events, and say whether it held any."""
        page = await link.events(self.cursor, wait)
        if page.get("gap"):
            for name in self.lifecycles.keys() & await link.completed_names():
                self.lifecycles[name].completed()
            self._on_gap()
        for event in page["events"]:
            if event["seq"] > self.cursor:  # Another reader may have been quicker.
                self.cursor = event["seq"]
                self._take_in(event)
                self._on_event(event)
        self.cursor = max(self.cursor, page["cursor"])
        return bool(page["events"])

    def _take_in(self, event: dict[str, Any]) -> None:
        if lifecycle := self.lifecycles.get(event["agent"]):
            match event["kind"]:
                case "agent.completed":
                    lifecycle.completed()
                case "message.sent":
                    lifecycle.agent.sent += 1
                case "message.delivered":
                    lifecycle.agent.received += len(event["data"]["ids"])


async def _register(team: list[Lifecycle]) -> None:
    for lifecycle in team:
        await lifecycle.register()

"""The sub-agents of a session: who may start one, and how many work at once."""

import asyncio
import itertools
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import SupervisorError, TaskRefused
from ..sandboxes import SandboxError
from ..specs.agent import tools_of
from ..specs.budget import DEFAULT_SUBAGENTS, Usage
from ..specs.subagents import UNNAMED, SubagentType, child_spec, type_for
from ..specs.task import TaskRequest
from ..workspace import Folder
from ..workspace.store.objects import Store
from .assignment import Surroundings
from .child import Child
from .lifecycle import Lifecycle
from .roster import Roster


class Tree:
    def __init__(self, roster: Roster, types: Mapping[str, SubagentType]) -> None:
        self.types = types
        self._roster = roster
        self._live: dict[str, Child] = {}
        self._folders: dict[Path, Folder] = {}
        self._ever_started = 0

    async def open(self, around: Surroundings) -> None:
        self._around = around
        self._objects = around.run.folder / "objects.git"
        self._store = Store(self._objects)
        self._ever_started = len(around.past.children)
        workspace = around.commons.workspace if around.commons else None
        await around.past.end_tasks(around.link, around.run.folder, self._store, workspace)
        self._roster.recall(around)

    async def close(self) -> None:
        await asyncio.gather(*(c.finished for c in self._live.values()), return_exceptions=True)
        await asyncio.to_thread(shutil.rmtree, self._objects, ignore_errors=True)

    def start(
        self,
        parent_name: str | None,
        request: TaskRequest,
        *,
        background: bool = False,
        merge_into: Path | None = None,
        **own: Any,
    ) -> Child:
        """Start a child or raise TaskRefused. It never yields, so Tasks cannot overbook."""
        parent = None if parent_name is None else self._roster[parent_name]
        depth = parent.agent.depth + 1 if parent else 1
        kind = type_for(request, self.types)
        try:
            self._admit(parent, depth)
            spec = child_spec(request, kind, parent.spec if parent else None, **own)
            name = self._free_name(request.subagent_type or UNNAMED)
            lifecycle = self._roster.add_child(name, spec, self._around, parent, depth)
        except (SupervisorError, SandboxError) as error:
            raise TaskRefused(str(error)) from None
        self._ever_started += 1
        origin = self._folders.setdefault(merge_into, Folder(merge_into)) if merge_into else None
        child = Child(lifecycle, parent, request.description, self._around, self._store, origin)
        self._live[name] = child
        child.place.queue(self._fill_places)
        child.start(background, self._left)
        if parent:
            parent.adopt(lifecycle, child.finished)
            if not background:
                parent.assignment.place.step_aside()
        return child

    def take_in_waits(self, waiters: set[str]) -> None:
        """Free the places of the programs that wait at the relay."""
        for name, child in self._live.items():
            child.place.waits_at_the_relay = name in waiters and not child.place.knows_every_wait
        self._fill_places()

    def awaited_tasks(self) -> list[tuple[str, str]]:
        """The names of each parent and child, where the parent waits for the child to end."""
        return [
            (child.parent.agent.name, name)
            for name, child in self._live.items()
            if child.parent and child.is_awaited
        ]

    def _admit(self, parent: Lifecycle | None, depth: int) -> None:
        budget = self._around.budget
        budget.check()
        if parent and parent.is_over:
            raise TaskRefused(f"agent {parent.agent.name!r} has ended")
        if parent and "Task" not in tools_of(parent.spec):
            raise TaskRefused(f"agent {parent.agent.name!r} does not have the tool Task")
        if depth > budget.limits.max_depth:
            raise TaskRefused(
                f"that would be depth {depth}, and max_depth allows {budget.limits.max_depth}"
            )
        if budget.limits.max_agents is None and self._ever_started >= DEFAULT_SUBAGENTS:
            raise TaskRefused(
                f"{DEFAULT_SUBAGENTS} sub-agents have been started, "
                "which is the limit unless max_agents is set"
            )

    def _free_name(self, type: str) -> str:
        names = (f"{type}-{number}" for number in itertools.count(1))
        taken = self._roster.lifecycles.keys() | self._around.past.journals.keys()
        return next(name for name in names if name not in taken)

    def _left(self, child: Child, usage: Usage) -> None:
        del self._live[child.name]
        child.place.leave()
        if child.parent and (above := self._live.get(child.parent.agent.name)):
            above.usage_below += usage
        self._fill_places()

    def _fill_places(self) -> None:
        children = self._live.values()
        room = self._around.budget.limits.max_concurrent - sum(c.place.is_taken for c in children)
        queued = [child for child in children if not child.place.turn.done()]
        # Those that have begun go first, and then the deepest, which keeps few sandboxes alive.
        queued.sort(key=lambda child: (child.lifecycle.work is None, -child.lifecycle.agent.depth))
        for child in queued:
            if room > 0:
                child.place.turn.set_result(None)
                room -= child.place.is_taken

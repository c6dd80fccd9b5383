"""A session's workspace, and one agent's share of it: files out, edits back, and a record."""

import contextlib
import math
from collections.abc import AsyncIterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from sandbank_agent.wire import dumps

from ..errors import SupervisorError
from ..runs import LiveRun
from ..specs.session import WorkspaceSpec
from ..workspace import Checkout, Merged, Workspace, WorkspaceError, open_workspace
from ..workspace.sync.private_copy import project_folder
from .past import Past

if TYPE_CHECKING:
    from .assignment import Assignment

RECORD_FORMAT = 1


@dataclass(frozen=True)
class Commons:
    spec: WorkspaceSpec
    workspace: Workspace
    run_id: str
    taken: Merged | None
    checkpoint: int


@contextlib.asynccontextmanager
async def open_commons(
    spec: WorkspaceSpec, run: LiveRun, past: Past, home: Path
) -> AsyncIterator[Commons]:
    """Takes in the user's edits, and marks the state from which the run begins."""
    async with await open_workspace(spec.name, home=home) as workspace:
        label = f"before-{run.id}"
        marked = await workspace.query("checkpoints", label, limit=1) if run.is_resumed else []
        if past.journals and not marked:
            raise SupervisorError(
                f"run {run.id} did not begin in this workspace {spec.name!r}: "
                "set SANDBANK_WORKSPACE_URL as it was then, and resume again"
            )
        taken = None
        if spec.files is not None:
            taken = await workspace.take(await project_folder(Path(spec.files), data_folder=home))
        checkpoint = marked[0]["id"] if marked else (await workspace.checkpoint(label)).id
        yield Commons(spec, workspace, run.id, taken, checkpoint)


class Share:
    def __init__(self, commons: Commons, assignment: "Assignment") -> None:
        self._commons = commons
        self._assignment = assignment
        self._agent, self._journal = assignment.agent, assignment.journal
        self._checkout: Checkout | None = None

    async def open(self) -> None:
        """Fill the agent's place, or take it over as an earlier supervisor left it."""
        spec, workspace = self._commons.spec, self._commons.workspace
        if spec.consistency == "exclusive-lock":  # Spawning does not wait for its turn.
            self._assignment.has_had_sandbox.set()
        self._journal.is_synced = False
        if self._journal.checkout:
            await self._attached(wait=math.inf)
        else:
            self._checkout = await workspace.materialize(
                self._assignment.files,
                label=self._assignment.folder.name,
                consistency=spec.consistency,
                on_conflict=spec.on_conflict,
                conflict_root=spec.conflict_root,
                lock_ttl=spec.lock_ttl,
                wait=math.inf,
            )
            self._journal.checkout = self._checkout.id
        await self._record()

    async def sync(self) -> None:
        """A failure is the user's to know of, but no part of the agent's result."""
        try:
            merged = await (await self._attached(wait=0)).sync()
        except (WorkspaceError, OSError) as error:
            where = self._agent.files
            self._agent.sync_error = f"its files were not synced, and stay in {where}: {error}"
            self._assignment.log.note(self._agent.sync_error)
            return
        self._agent.sync_error = None
        self._agent.changes = self._journal.changes = _together(self._journal.changes, merged)
        self._assignment.save_progress()

    async def close(self) -> None:
        """Once nothing writes to its files any more."""
        if not self._journal.awaits_sync:
            return
        await self.sync()
        try:
            if self._checkout:
                await self._checkout.close()
            await self._record()
        except (WorkspaceError, OSError) as error:
            self._assignment.log.note(f"its record in the workspace is not complete: {error}")
        if not self._agent.sync_error:
            self._journal.is_synced = True
            self._assignment.save_progress()

    async def _attached(self, wait: float) -> Checkout:
        self._checkout = self._checkout or await self._commons.workspace.reattach(
            self._assignment.files, str(self._journal.checkout), wait=wait
        )
        return self._checkout

    async def _record(self) -> None:
        agent, spec, commons = self._agent, self._assignment.spec, self._commons
        given = ("command", "runner", "model", "prompt", "system_prompt")
        record = {
            "format": RECORD_FORMAT,
            "agent": agent.name,
            "checkpoint": commons.checkpoint,
            "input": {key: value for key in given if (value := getattr(spec, key))},
            "state": "completed" if agent.completion else "running",
            "attempt": agent.attempt,
            "usage": asdict(agent.usage),
            "result": agent.completion and asdict(agent.completion),
        }
        path = f"/.runs/{commons.run_id}/{self._assignment.folder.name}.json"
        await commons.workspace.write(path, dumps(record) + b"\n")


def _together(earlier: Merged | None, now: Merged) -> Merged:
    """A conflict under `fail` settled nothing, so the later sync has met it again or got past."""
    if not earlier:
        return now
    settled = [conflict for conflict in earlier.conflicts if conflict.resolution != "fail"]
    changed = tuple(sorted({*earlier.changed, *now.changed}))
    return Merged(changed, (*settled, *now.conflicts), now.left_out)

"""One Task, from the copy of its parent's files to the result that the parent gets."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import replace

from sandbank_agent import Completion, SandbankError
from sandbank_agent.wire import dumps

from ..sandboxes import SandboxError
from ..specs.budget import Usage
from ..specs.task import PREVIEW, RESULT_MESSAGE, TaskResult
from ..waiting import uninterrupted
from ..workspace import Folder, WorkspaceError
from ..workspace.store.objects import Store
from ..workspace.sync.forks import Fork, fork
from .assignment import Surroundings
from .lifecycle import Lifecycle

MAX_CONFLICTS = 20
RESULTS = ".sandbank/results"

logger = logging.getLogger("sandbank.supervisor")


class Child:
    def __init__(
        self,
        lifecycle: Lifecycle,
        parent: Lifecycle | None,
        description: str,
        around: Surroundings,
        store: Store,
        origin: Folder | None,
    ) -> None:
        self.lifecycle = lifecycle
        self.name = lifecycle.agent.name
        self.parent = parent
        self.place = lifecycle.assignment.place
        self.usage_below = Usage()
        self._description = description
        self._link = around.link
        self._store = store
        self._origin = parent.assignment.files if parent else origin
        self._fork: Fork | None = None
        self._began = time.monotonic()
        lifecycle.assignment.labels = {"subagent": self.name, "description": description}
        if self._origin:
            lifecycle.assignment.share = None

    def start(self, background: bool, left: Callable[["Child", Usage], None]) -> None:
        if background and self.parent:
            self.parent.assignment.background_tasks.add(self.name)
            self.lifecycle.assignment.journal.owed = self._description
        registered = asyncio.create_task(self._register())
        self.prepared = asyncio.create_task(self._prepare(registered))
        self.lifecycle.assignment.filling = self.prepared
        self.lifecycle.start(asyncio.create_task(self._admitted(registered)))
        self.finished = asyncio.create_task(self._finish(background, left))

    @property
    def is_awaited(self) -> bool:
        """Whether its parent stands still until it ends."""
        above = self.parent and self.parent.assignment
        return bool(above and above.place.is_waiting and self.name not in above.background_tasks)

    async def result(self) -> TaskResult:
        """Cancelling cancels the child, and takes effect once nothing of it is left."""
        try:
            return await asyncio.shield(self.finished)
        except asyncio.CancelledError:
            self.lifecycle.stop("cancelled", "its Task was cancelled")
            await uninterrupted(self.finished)
            raise

    async def _register(self) -> None:
        await self.lifecycle.register()
        await self._emit("start", parent=self.lifecycle.agent.parent)

    async def _prepare(self, registered: asyncio.Task[None]) -> None:
        """Runs while its sandbox starts."""
        await registered
        if self._origin:
            self._fork = await fork(self._store, self._origin, self.lifecycle.assignment.files)
            self.lifecycle.assignment.journal.fork = (str(self._origin.path), self._fork.base.id)
            await self.lifecycle.assignment.save()

    async def _admitted(self, registered: asyncio.Task[None]) -> None:
        await registered
        await self.lifecycle.unless_over(self.place.turn)

    async def _finish(self, background: bool, left: Callable[["Child", Usage], None]) -> TaskResult:
        try:
            completion = await self.lifecycle.ended()
            await asyncio.gather(self.prepared, return_exceptions=True)
            result = await self._merged(self._outcome(completion))
            result = await self._bounded(result)
            result = replace(result, duration_ms=round(1000 * (time.monotonic() - self._began)))
            ending = {"status": completion.status, "error": result.error and result.error[:PREVIEW]}
            await self._emit("done", **ending)
            transcript = self.lifecycle.assignment.transcript
            await self._emit("complete", **ending, messages=transcript and str(transcript))
            if background and self.parent and not self.parent.is_over:
                await self._deliver(self.parent, result)
            return result
        finally:
            assignment = self.lifecycle.assignment
            assignment.journal.fork = assignment.journal.owed = None
            assignment.save_progress()
            if self.parent:
                self.parent.assignment.background_tasks.discard(self.name)
            left(self, self._usage())

    def _usage(self) -> Usage:
        return self.lifecycle.agent.usage + self.usage_below

    def _outcome(self, completion: Completion) -> TaskResult:
        lifecycle = self.lifecycle
        text = lifecycle.work.output() if lifecycle.work else ""
        error = completion.summary
        if lifecycle.verdict == (completion.status, completion.summary):
            cause, _, tail = error.partition("\n")
            if text.rstrip().endswith(tail.removeprefix("…")):  # No need to say it twice.
                error = cause
        elif (given := completion.result) is not None:
            text = given if isinstance(given, str) else dumps(given).decode()
        elif completion.status == "success":
            text = completion.summary or text
        return TaskResult(
            subagent=self.name,
            description=self._description,
            result=text,
            error=None if completion.status == "success" else error or completion.status,
            usage=self._usage(),
            duration_ms=0,
        )

    async def _merged(self, result: TaskResult) -> TaskResult:
        if not self._fork:
            return result
        try:
            merged = await self._fork.merge(label=self.name)
        except (WorkspaceError, OSError) as error:
            where = self.lifecycle.agent.files
            problem = f"its files were not merged, and stay in {where}: {error}"
            self.lifecycle.agent.sync_error = problem
            self.lifecycle.assignment.journal.merge_error = problem
            return replace(result, error="\n".join(filter(None, (result.error, problem))))
        return replace(result, changes=merged.summary(), conflicts=merged.conflicts[:MAX_CONFLICTS])

    async def _bounded(self, result: TaskResult) -> TaskResult:
        """The orchestrator's code gets all of it. A parent gets a preview, and a file."""
        if result.error and self.parent:
            result = replace(result, error=result.error[:PREVIEW])
        text = result.result
        if len(text) <= PREVIEW:
            return result
        whole = text.encode(errors="replace")
        with contextlib.suppress(OSError):
            (self.lifecycle.assignment.folder / "result.txt").write_bytes(whole)
        if not self.parent:
            return result
        path = await self._hand_over(self.parent, whole)
        rest = f"all of it is in the file {path}" if path else "the rest could not be handed over"
        cut = f"\n[{len(text) - PREVIEW:,} characters left out: {rest}]\n"
        tail = PREVIEW // 4
        return replace(result, result=text[: PREVIEW - tail] + cut + text[-tail:], result_file=path)

    async def _hand_over(self, parent: Lifecycle, whole: bytes) -> str | None:
        """Written from inside the parent's sandbox, where its links lead nowhere else."""
        if sandbox := parent.assignment.current_sandbox:
            with contextlib.suppress(SandboxError, OSError):
                await sandbox.write_file(f"{RESULTS}/.gitignore", "*\n")
                await sandbox.write_file(path := f"{RESULTS}/{self.name}.txt", whole)
                return path
        return None

    async def _deliver(self, parent: Lifecycle, result: TaskResult) -> None:
        try:
            await self._link.tell(parent.agent.name, RESULT_MESSAGE, result.as_dict())
        except SandbankError as error:
            logger.warning("The result of %r did not reach its parent: %s", self.name, error)

    async def _emit(self, type: str, **data: object) -> None:
        """As the orchestrator, since the child can no longer speak when it has ended."""
        try:
            await self._link.emit(type, {**data, **self.lifecycle.assignment.labels})
        except SandbankError as error:
            logger.warning("The %s of Task %r was not recorded: %s", type, self.name, error)

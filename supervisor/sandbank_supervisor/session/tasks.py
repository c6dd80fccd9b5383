"""One Task: its sub-agent's start and end, and the result that the parent gets."""

import asyncio
import contextlib
import logging
import time
from dataclasses import replace

from sandbank_agent import Completion, SandbankError
from sandbank_agent.quoting import cut
from sandbank_agent.wire import dumps

from ..events import Report, TaskComplete, TaskDone, TaskStarted
from ..sandboxes import SandboxError
from ..specs.task import PREVIEW, RESULT_MESSAGE, TaskResult
from ..waiting import uninterrupted
from .agent import Lifecycle, Verdict
from .link import Link

MAX_CONFLICTS = 20
RESULTS = ".sandbank/results"

logger = logging.getLogger("sandbank.supervisor")


class Task:
    """Registers a sub-agent, waits for its end, and turns that into a `TaskResult`."""

    def __init__(
        self, child: Lifecycle, parent: Lifecycle | None, link: Link, *, is_background: bool
    ) -> None:
        self.child, self.is_background = child, is_background
        self._parent, self._link = parent, link
        self._began = time.monotonic()
        self.registered = asyncio.create_task(self._register())
        self.finished = asyncio.create_task(self._finish())

    async def result(self) -> TaskResult:
        """Cancelling cancels the child, and takes effect once nothing of the child is left."""
        try:
            return await asyncio.shield(self.finished)
        except asyncio.CancelledError:
            self.child.stop(Verdict("cancelled", "its Task was cancelled", "cancelled"))
            await uninterrupted(self.finished)
            raise

    async def _register(self) -> None:
        await self.child.register()
        await self._emit(TaskStarted(self.child.agent.parent))

    async def _finish(self) -> TaskResult:
        completion = await self.child.ended()
        result = await self._bounded(self._result_of(completion))
        result = replace(result, duration_ms=round(1000 * (time.monotonic() - self._began)))
        error = result.error and result.error[:PREVIEW]
        transcript = self.child.runner.transcript if self.child.runner else None
        await self._emit(TaskDone(completion.status, error))
        messages = str(transcript) if transcript else None
        await self._emit(TaskComplete(completion.status, error, messages))
        if self.is_background:
            await self._mail_to_parent(result)
        return result

    def _result_of(self, completion: Completion) -> TaskResult:
        child = self.child
        text, error = child.runner.output() if child.runner else "", completion.summary
        if completion.status == "success" and child.spec.schema_of_result is not None:
            text = completion.result
        elif completion.reason:  # The summary is the supervisor's: a cause, then the output's end.
            cause, _, tail = error.partition("\n")
            if text.rstrip().endswith(tail.removeprefix("…")):
                error = cause
        elif (given := completion.result) is not None:
            text = given if isinstance(given, str) else dumps(given).decode()
        elif completion.status == "success":
            text = completion.summary or text
        errors = [] if completion.status == "success" else [error or completion.status]
        errors += filter(None, [child.agent.sync_error])
        if child.folder.state.is_held_back:
            errors.append(f"its edits were not merged, and stay in {child.agent.files}")
        merged = child.folder.merged
        return TaskResult(
            subagent=child.name,
            description=child.labels["description"],
            result=text,
            error="\n".join(errors) or None,
            usage=child.usage + child.usage_of_descendants,
            duration_ms=0,
            changes=merged.summary() if merged else "",
            conflicts=merged.conflicts[:MAX_CONFLICTS] if merged else (),
        )

    async def _bounded(self, result: TaskResult) -> TaskResult:
        """The orchestrator's code gets a long result whole. A parent gets a preview and a file."""
        if result.error and self._parent:
            result = replace(result, error=cut(result.error, PREVIEW))
        text = result.result
        if not isinstance(text, str) or len(text) <= PREVIEW:
            return result
        whole = text.encode(errors="replace")
        with contextlib.suppress(OSError):
            (self.child.directory / "result.txt").write_bytes(whole)
        if not self._parent:
            return result
        path = await self._write_for(self._parent, whole)
        rest = f"all of it is in the file {path}" if path else "the rest could not be handed over"
        gap = f"\n[{len(text) - PREVIEW:,} characters left out: {rest}]\n"
        tail = PREVIEW // 4
        return replace(result, result=text[: PREVIEW - tail] + gap + text[-tail:], result_file=path)

    async def _write_for(self, parent: Lifecycle, whole: bytes) -> str | None:
        """The file is written from inside the parent's sandbox, so its links lead nowhere else."""
        if sandbox := parent.sandbox:
            with contextlib.suppress(SandboxError, OSError):
                await sandbox.write_file(f"{RESULTS}/.gitignore", "*\n")
                await sandbox.write_file(path := f"{RESULTS}/{self.child.name}.txt", whole)
                return path
        return None

    async def _mail_to_parent(self, result: TaskResult) -> None:
        try:
            if self._parent and not self._parent.is_over:
                await self._link.notify(self._parent.name, RESULT_MESSAGE, result.as_dict())
        except SandbankError as error:
            logger.warning("The result of %r did not reach its parent: %s", self.child.name, error)
        else:
            await self.child.note_result_delivered()

    async def _emit(self, report: Report) -> None:
        """As the orchestrator, because a child that has ended can no longer emit."""
        try:
            await self._link.emit(report.type, {**report.as_data(), **self.child.labels})
        except SandbankError as error:
            logger.warning("An activity of Task %r was not recorded: %s", self.child.name, error)

"""One Task: its sub-agent's start and end, and the result that the parent gets."""

import asyncio
import contextlib
import hashlib
import logging
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from sandbank_agent import Completion, SandbankError
from sandbank_agent.quoting import cut
from sandbank_agent.wire import dumps, loads

from ..disk import write_durably
from ..errors import SupervisorError
from ..events import Report, TaskComplete, TaskDone, TaskStarted
from ..sandboxes import SandboxError
from ..specs.budget import Usage
from ..specs.task import PREVIEW, RESULT_MESSAGE, TaskRequest, TaskResult
from ..state import AgentState, StateFile, note_delivered
from ..waiting import uninterrupted
from .agent import KnownAs, Lifecycle, Verdict, was_interrupted
from .link import Link

MAX_CONFLICTS = 20
RESULTS = ".sandbank/results"

logger = logging.getLogger("sandbank.supervisor")


class KeyedTask(NamedTuple):
    subagent: str
    prompt_digest: str
    result: TaskResult | None


class TaskKeys:
    """For each key, which sub-agent has that Task, and once the Task is final, its result."""

    def __init__(self, run_folder: Path) -> None:
        self._folder = run_folder / "keys"

    def find(self, parent: str | None, key: str) -> KeyedTask | None:
        try:
            stored = loads(self._path(parent, key).read_text())
        except FileNotFoundError:
            return None
        result = stored["result"] and TaskResult.from_dict(stored["result"])
        return KeyedTask(stored["subagent"], stored["prompt_digest"], result)

    async def save(self, child: AgentState, result: TaskResult | None = None) -> None:
        if child.task and child.task.key is not None:
            stored = {"subagent": child.name, "prompt_digest": digest(child.task.prompt)}
            text = dumps({**stored, "result": result and result.as_dict()}).decode()
            self._folder.mkdir(exist_ok=True)
            await asyncio.to_thread(write_durably, self._path(child.parent, child.task.key), text)

    def _path(self, parent: str | None, key: str) -> Path:
        return self._folder / f"{digest([parent, key])}.json"


def digest(value: object) -> str:
    return hashlib.sha256(dumps(value)).hexdigest()


class Task:
    """Registers a sub-agent, waits for its end, and turns that into a `TaskResult`."""

    def __init__(
        self,
        child: Lifecycle,
        file: StateFile,
        parent: Lifecycle | None,
        request: TaskRequest,
        *,
        link: Link,
        keys: TaskKeys,
        known_as: KnownAs | None,
        is_background: bool,
        keeps_folder: bool,
    ) -> None:
        self.child, self.parent, self.request = child, parent, request
        self.is_background = is_background
        """Whether the result goes to the parent as mail."""
        self.is_unclaimed = False
        """Whether the Task goes on although the process that asked for it is gone."""
        self._file, self._link, self._keys, self._keeps_folder = file, link, keys, keeps_folder
        self._began = time.monotonic()
        self._callers = 0
        self._is_follow_up = bool(file.state.task and file.state.task.is_follow_up)
        self._earlier_usage = child.usage if self._is_follow_up else Usage()
        self.registered = asyncio.create_task(self._register(known_as))
        self.finished = asyncio.create_task(self._finish(), name=child.name)

    def detach(self) -> None:
        """The caller's process is gone. A Task with a key goes on, for the next to claim."""
        self.is_unclaimed = self.request.key is not None

    async def result(self) -> TaskResult:
        """When its last caller is cancelled, so is the child. That waits until nothing is left."""
        self.is_unclaimed = self.is_background = False
        self._callers += 1
        try:
            result = await asyncio.shield(self.finished)
        except asyncio.CancelledError:
            if self._callers == 1 and not self.is_unclaimed:
                self._callers = 0
                self.child.stop(Verdict("cancelled", "its Task was cancelled", "cancelled"))
                await uninterrupted(self.finished)
                await self._note_returned()
            raise
        finally:
            self._callers = max(0, self._callers - 1)
        if self.parent and self.parent.was_stopped:
            # The parent is about to be cancelled too. It must not take this for the real result.
            await asyncio.Future()
        await self._note_returned()
        return result

    async def _register(self, known_as: KnownAs | None) -> None:
        folder = self.child.folder
        is_elsewhere = folder.state.closed_fork or folder.state.is_synced
        is_outdated = self._is_follow_up and is_elsewhere and not folder.state.has_unmerged_edits
        if known_as and (is_outdated or (folder.fills_at_once and not folder.state.has_files)):
            await folder.discard()
        await self.child.register(known_as)
        await self._keys.save(self._file.state)
        await self._emit(TaskStarted(self.child.agent.parent))

    async def _finish(self) -> TaskResult:
        completion = await self.child.ended()
        result = await self._bounded(self._result_of(completion))
        result = replace(result, duration_ms=round(1000 * (time.monotonic() - self._began)))
        if is_final(completion, self.request.key):
            await self._store(result)
        elif self.parent and not was_interrupted(completion):
            await note_delivered(self._file)  # It goes on only if its key is given again.
        error = result.error and result.error[:PREVIEW]
        transcript = self.child.runner.transcript if self.child.runner else None
        await self._emit(TaskDone(completion.status, error))
        messages = str(transcript) if transcript else None
        await self._emit(TaskComplete(completion.status, error, messages))
        if self.is_background and self.parent and not self.parent.is_over:
            await mail_result(self._link, self._file, result.as_dict())
        return result

    async def _store(self, result: TaskResult) -> None:
        """Keep a final result where a caller that is started again will find it."""
        state, folder = self._file.state, self.child.folder
        try:
            if self.request.key is not None:
                await self._keys.save(state, result)
                await note_delivered(self._file)
            elif state.task and self.parent:
                await self._file.save(task=replace(state.task, result=result.as_dict()))
            if not (self._keeps_folder or folder.state.has_unmerged_edits):
                await folder.discard()
        except (OSError, SupervisorError) as error:
            logger.warning("The result of Task %r was not stored: %s", state.name, error)

    async def _note_returned(self) -> None:
        parent, task = self.parent, self._file.state.task
        if not (parent and task and task.result) or parent.is_over:
            return
        if parent.runner and parent.runner.saves_conversation:
            parent.unconfirmed.append(self._file)
        else:
            await note_delivered(self._file)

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
            usage=child.usage - self._earlier_usage + child.usage_of_descendants,
            duration_ms=0,
            changes=merged.summary() if merged else "",
            conflicts=merged.conflicts[:MAX_CONFLICTS] if merged else (),
        )

    async def _bounded(self, result: TaskResult) -> TaskResult:
        """The orchestrator's code gets a long result whole. A parent gets a preview and a file."""
        if result.error and self.parent:
            result = replace(result, error=cut(result.error, PREVIEW))
        text = result.result
        if not isinstance(text, str) or len(text) <= PREVIEW:
            return result
        whole = text.encode(errors="replace")
        with contextlib.suppress(OSError):
            (self.child.directory / "result.txt").write_bytes(whole)
        if not self.parent:
            return result
        path = await self._write_for(self.parent, whole)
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

    async def _emit(self, report: Report) -> None:
        """As the orchestrator, because a child that has ended can no longer emit."""
        try:
            await self._link.emit(report.type, {**report.as_data(), **self.child.labels})
        except SandbankError as error:
            logger.warning("An activity of Task %r was not recorded: %s", self.child.name, error)


def is_final(completion: Completion, key: str | None) -> bool:
    """Whether a Task is over for good. One with a key can go on even after a cancellation."""
    return not (
        was_interrupted(completion) or (key is not None and completion.status == "cancelled")
    )


async def mail_result(link: Link, file: StateFile, result: Mapping[str, Any]) -> None:
    try:
        await link.notify(str(file.state.parent), RESULT_MESSAGE, result)
    except SandbankError as error:
        logger.warning("The result of %r did not reach its parent: %s", file.state.name, error)
    else:
        await note_delivered(file)

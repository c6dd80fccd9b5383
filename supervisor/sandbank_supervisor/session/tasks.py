"""Tasks: starting a sub-agent or finding an earlier one, and making the result for its caller."""

import asyncio
import contextlib
import hashlib
import logging
import os
import time
from collections import defaultdict
from collections.abc import Coroutine, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from sandbank_agent import Completion, SandbankError
from sandbank_agent.quoting import cut
from sandbank_agent.wire import dumps, loads

from ..disk import write_durably
from ..errors import SupervisorError, TaskRefused
from ..events import Report, TaskComplete, TaskDone, TaskStarted
from ..sandboxes import SandboxError, Scheduler
from ..specs.agent import AgentSpec, needs_of, tools_of
from ..specs.budget import Budget, Usage
from ..specs.subagents import SubagentType, child_spec, type_for
from ..specs.task import PREVIEW, RESULT_MESSAGE, TaskRequest, TaskResult
from ..state import AgentState, StateFile, TaskState, note_delivered
from ..waiting import uninterrupted
from .agent import Verdict, was_interrupted
from .lifecycle import KnownAs, Lifecycle, RunningTask
from .link import Link
from .slots import Slot, Slots

MAX_CONFLICTS = 20
RESULTS = ".sandbank/results"
ORPHANED = "the supervisor died"
STORED = ("model", "files", "merge_into")
"""The orchestrator's options for a Task that a follow-up need not give again."""

logger = logging.getLogger("sandbank.supervisor")


class KeyedTask(NamedTuple):
    subagent: str
    prompt_digest: str
    result: TaskResult | None


class TaskKeys:
    """A file for each key, with the name of the Task's sub-agent and later its final result."""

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
        """Whether the Task keeps running although the process that asked for it is gone."""
        self._file, self._link, self._keys, self._keeps_folder = file, link, keys, keeps_folder
        self._began = time.monotonic()
        self._callers = 0
        self._is_follow_up = bool(file.state.task and file.state.task.is_follow_up)
        self._earlier_usage = child.usage if self._is_follow_up else Usage()
        self.registered = asyncio.create_task(self._register(known_as))
        self.finished = asyncio.create_task(self._finish(), name=child.name)

    def detach(self) -> None:
        """The caller is being restarted. A Task with a key keeps running for the new process."""
        self.is_unclaimed = self.request.key is not None

    async def result(self) -> TaskResult:
        """Wait for the result. Cancelling the last caller cancels the child, and waits for it."""
        self.is_unclaimed = self.is_background = False
        self._callers += 1
        try:
            result = await asyncio.shield(self.finished)
        except asyncio.CancelledError:
            if self._callers == 1 and not self.is_unclaimed:
                self._callers = 0
                self.child.stop(Verdict("cancelled", "the Task was cancelled", "cancelled"))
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
            await note_delivered(self._file)  # Only a new call with its key will continue it.
        error = result.error and result.error[:PREVIEW]
        transcript = self.child.runner.transcript if self.child.runner else None
        await self._emit(TaskDone(completion.status, error))
        messages = str(transcript) if transcript else None
        await self._emit(TaskComplete(completion.status, error, messages))
        if self.is_background and self.parent and not self.parent.is_over:
            await mail_result(self._link, self._file, result.as_dict())
        return result

    async def _store(self, result: TaskResult) -> None:
        """Store a final result, so that the caller can still get it after a restart."""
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
            errors.append(f"the sub-agent's edits were not merged, and stay in {child.agent.files}")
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
        rest = f"all of it is in the file {path}" if path else "the rest could not be saved"
        gap = f"\n[{len(text) - PREVIEW:,} characters left out: {rest}]\n"
        tail = PREVIEW // 4
        return replace(result, result=text[: PREVIEW - tail] + gap + text[-tail:], result_file=path)

    async def _write_for(self, parent: Lifecycle, whole: bytes) -> str | None:
        """Write from inside the parent's sandbox, so that no link can lead to the host's files."""
        if sandbox := parent.sandbox.current:
            with contextlib.suppress(SandboxError, OSError):
                await sandbox.write_ignored(path := f"{RESULTS}/{self.child.name}.txt", whole)
                return path
        return None

    async def _emit(self, report: Report) -> None:
        """Emit as the orchestrator, because a child that has ended can no longer emit."""
        try:
            await self._link.emit(report.type, {**report.as_data(), **self.child.labels})
        except SandbankError as error:
            logger.warning("An activity of Task %r was not recorded: %s", self.child.name, error)


class Team(Protocol):
    """What starting a sub-agent needs from the session's team. `team.Team` implements this."""

    def check_room(self, count: int, *, is_new: bool = True) -> None: ...

    def free_name(self, type: str | None) -> str: ...

    def known_file(self, name: str) -> StateFile | None: ...

    def file_for(self, state: AgentState) -> StateFile: ...

    def add(
        self,
        file: StateFile,
        spec: AgentSpec,
        slot: Slot,
        *,
        labels: Mapping[str, str],
        parent: Lifecycle | None,
        merge_into: Path | None,
        budget: Budget,
    ) -> Lifecycle: ...

    def run(self, lifecycle: Lifecycle, life: Coroutine[Any, Any, None]) -> None: ...

    def watch(self, job: asyncio.Task[Any]) -> None: ...


class Tasks:
    """The Tasks of one session. Decides whether a request starts a new Task or gets an old one."""

    def __init__(
        self,
        team: Team,
        *,
        link: Link,
        scheduler: Scheduler,
        keys: TaskKeys,
        types: Mapping[str, SubagentType],
        budget: Budget,
        keeps_folders: bool,
        earlier: Sequence[StateFile],
        earlier_results: Mapping[str, Completion],
    ) -> None:
        """In a resumed run, `earlier` has the sub-agents that were started before."""
        self.slots = Slots(budget.limits.max_concurrent)
        self.started = sum(not file.state.is_final_check for file in earlier)
        """How many sub-agents the run has started."""
        self._team, self._link, self._scheduler, self._keys = team, link, scheduler, keys
        self._types, self._budget, self._keeps_folders = types, budget, keeps_folders
        self._earlier_results = earlier_results
        self._running: dict[str, Task] = {}
        self._undelivered = defaultdict[str | None, list[StateFile]](list)
        """By parent, the Tasks of earlier supervisors whose caller has not got the result."""
        for file in earlier:
            if file.state.task and not file.state.task.is_delivered:
                self._undelivered[file.state.parent].append(file)
        self._unclaimed = defaultdict[str, list[StateFile]](list)
        """By parent, the undelivered Tasks without a key, which the parent may ask for again."""

    async def run(
        self, parent: Lifecycle | None, request: TaskRequest, **options: Any
    ) -> TaskResult:
        """Wait for the Task that this request started earlier, or else for a new Task."""
        interrupted = self._claim(parent, request) if parent and request.key is None else None
        while (task := self._running_task(parent, request, interrupted)) and task.child.was_stopped:
            await asyncio.wait([task.finished])
        if not task and interrupted and (before := interrupted.state.task) and before.result:
            await note_delivered(interrupted)
            return TaskResult.from_dict(before.result)
        if task and request.key is not None:
            _check_same_prompt(request, digest(task.request.prompt))
        elif request.key is not None and (keyed := self._keys.find(_name_of(parent), request.key)):
            _check_same_prompt(request, keyed.prompt_digest)
            if keyed.result:
                return keyed.result
            file = self._team.known_file(keyed.subagent)
            if file and file.state.task and file.state.task.key == request.key:
                interrupted = file
        task = task or self.start(parent, request, interrupted=interrupted, **options)
        if parent:
            parent.waits.step_aside()
        return await task.result()

    def _claim(self, parent: Lifecycle, request: TaskRequest) -> StateFile | None:
        """Find a Task without a key, for a resumed caller that makes the same request again."""
        for file in (files := self._unclaimed.get(parent.name, [])):
            if (before := file.state.task) and before.prompt == request.prompt:
                is_same_type = before.subagent_type == request.subagent_type
                if request.resume == file.state.name or (is_same_type and not request.resume):
                    files.remove(file)
                    return file
        return None

    def _running_task(
        self, parent: Lifecycle | None, request: TaskRequest, claimed: StateFile | None
    ) -> Task | None:
        if request.key is None:
            return self._running.get(claimed.state.name) if claimed else None
        tasks = (task for task in self._running.values() if task.parent is parent)
        return next((task for task in tasks if task.request.key == request.key), None)

    def start(
        self,
        parent: Lifecycle | None,
        request: TaskRequest,
        *,
        is_background: bool = False,
        interrupted: StateFile | None = None,
        budget: Budget | None = None,
        **options: Any,
    ) -> Task:
        """Start a sub-agent, or continue an `interrupted` sub-agent. Raises TaskRefused.

        Only the orchestrator has further `options`: fields of the child's spec, and `merge_into`.
        """
        depth, budget = parent.agent.depth + 1 if parent else 1, budget or self._budget
        try:
            earlier = interrupted or self._followed_up(parent, request.resume)
            if earlier and (before := earlier.state.task):
                request = _as_first_asked(request, before)
                options = {**before.options, **options}
            if not interrupted:
                (parent.budget if parent else budget).check()
            self._check_limits(parent, depth, is_new=not earlier)
            name = earlier.state.name if earlier else self._team.free_name(request.subagent_type)
            stored = {key: os.fspath(options[key]) for key in STORED if _is_text(options.get(key))}
            merge_into = options.pop("merge_into", None)
            kind = type_for(request, self._types)
            spec = child_spec(request, kind, parent.spec if parent else None, name=name, **options)
            self._scheduler.check(parent.sandbox.needs_of_child(spec) if parent else needs_of(spec))
        except (SupervisorError, SandboxError) as error:
            raise TaskRefused(str(error)) from None

        file = earlier or self._team.file_for(AgentState(name, _name_of(parent), depth))
        can_go_on = parent is not None or request.key is not None
        is_follow_up = bool(earlier and earlier.state.task and earlier.state.task.is_follow_up)
        state = TaskState(
            request.description,
            request.prompt if can_go_on else None,
            request.subagent_type,
            request.system_prompt,
            request.tools and [tool for tool in request.tools if isinstance(tool, str)],
            request.key,
            stored,
            is_background=is_background and not interrupted,
            is_follow_up=is_follow_up if interrupted else bool(earlier),
            is_delivered=not can_go_on,
        )
        file.change(task=state, has_check=bool(spec.check))
        if not interrupted:
            file.change(steps=0)
        elif budget is not self._budget:
            budget.note_earlier(file.state.usage)
        self.started += not earlier
        child = self._team.add(
            file,
            spec,
            self.slots.add(name, depth),
            labels={"subagent": name, "description": request.description},
            parent=parent,
            merge_into=Path(merge_into) if merge_into else None,
            budget=parent.budget if parent else budget,
        )
        self._running[name] = task = Task(
            child,
            file,
            parent,
            request,
            link=self._link,
            keys=self._keys,
            known_as="ended" if earlier else None,
            is_background=is_background,
            keeps_folder=self._keeps_folders,
        )

        def forget(_: object) -> None:
            del self._running[name]
            self.slots.remove(name)

        task.finished.add_done_callback(forget)
        if parent:
            parent.adopt(task)
        self._team.watch(task.finished)
        self._team.run(child, child.live(task.registered))
        return task

    async def continue_for(self, parent: Lifecycle) -> list[RunningTask]:
        """Continue a resumed agent's Tasks, and return those that the agent was waiting for.

        A model gets their results as mail. A command has to ask for them again.
        """
        awaited: list[RunningTask] = []
        is_model = parent.spec.command is None
        for file in self._undelivered.pop(parent.name, ()):
            before = file.state.task
            assert before
            result, by_mail = before.result, is_model and before.key is None
            if before.key is None:
                self._unclaimed[parent.name].append(file)
            if result is None and before.prompt is not None:
                request = TaskRequest(before.prompt, description=before.description, key=before.key)
                try:
                    task = self.start(parent, request, is_background=by_mail, interrupted=file)
                except TaskRefused as error:
                    parent.log.note(f"the Task {file.state.name!r} cannot continue: {error}")
                else:
                    task.is_unclaimed = True
                    awaited += [] if before.is_background else [task]
                    continue
            if is_model:
                completion = self._earlier_results.get(file.state.name)
                result = result or result_on_record(file.state, completion).as_dict()
                await mail_result(self._link, file, result)
        return awaited

    def forget_caller(self, name: str) -> None:
        """The agent has ended, so it will not ask for any of its earlier Tasks again."""
        self._unclaimed.pop(name, None)

    def _followed_up(self, parent: Lifecycle | None, name: str | None) -> StateFile | None:
        if name is None:
            return None
        file = self._team.known_file(name)
        if not (file and file.state.task and file.state.parent == _name_of(parent)):
            raise TaskRefused(
                f"cannot resume {name[:100]!r}: you started no sub-agent of that name"
            )
        if name in self._running:
            raise TaskRefused(f"{name!r} is still working: send it a message, or wait for it")
        return file

    def _check_limits(self, parent: Lifecycle | None, depth: int, *, is_new: bool) -> None:
        limits = self._budget.limits
        if parent and parent.is_over:
            raise TaskRefused(f"agent {parent.name!r} has ended")
        if parent and "Task" not in tools_of(parent.spec):
            raise TaskRefused(f"agent {parent.name!r} does not have the tool Task")
        if limits.max_depth is not None and depth > limits.max_depth:
            raise TaskRefused(
                f"the sub-agent would be at depth {depth}, and max_depth allows {limits.max_depth}"
            )
        if is_new and (most := limits.max_subagents) and self.started >= most:
            raise TaskRefused(
                f"{most} sub-agents have been started, which is the limit unless max_agents is set"
            )
        self._team.check_room(1, is_new=is_new)


def is_final(completion: Completion, key: str | None) -> bool:
    """Whether a Task can never be continued. A cancelled Task can be, if it has a key."""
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


def result_on_record(child: AgentState, completion: Completion | None) -> TaskResult:
    """Rebuild the result of an earlier supervisor's Task from what was stored."""
    text = (completion.summary if completion else ORPHANED)[:PREVIEW]
    has_succeeded = completion is not None and completion.status == "success"
    value = completion.result if completion and completion.result is not None else text
    return TaskResult(
        subagent=child.name,
        description=child.task.description if child.task else "",
        result=value if has_succeeded else "",
        error=child.folder.merge_error if has_succeeded else text or ORPHANED,
        usage=child.usage,
        duration_ms=0,
    )


def _check_same_prompt(request: TaskRequest, first_digest: str) -> None:
    """Without this check, the caller could get the answer to a different prompt."""
    if digest(request.prompt) != first_digest:
        raise TaskRefused(
            f"the key {request.key!r} belongs to a Task with another prompt: "
            "repeat that prompt, or use a new key"
        )


def _as_first_asked(request: TaskRequest, before: TaskState) -> TaskRequest:
    """A sub-agent keeps its type and tools. Python tools are not stored, so the call has them."""
    own = [tool for tool in request.tools or () if not isinstance(tool, str)]
    return replace(
        request,
        subagent_type=before.subagent_type,
        system_prompt=before.system_prompt,
        tools=None if before.tools is None else [*before.tools, *own],
    )


def _name_of(parent: Lifecycle | None) -> str | None:
    return parent.name if parent else None


def _is_text(value: object) -> bool:
    return isinstance(value, str | os.PathLike)

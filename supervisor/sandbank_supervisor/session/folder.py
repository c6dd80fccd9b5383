"""An agent's working folder: where its files come from, and where its edits go."""

import asyncio
import contextlib
import functools
import logging
import math
import os
import shutil
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sandbank_agent.wire import dumps

from ..disk import flush_file_system, remove_tree
from ..errors import SupervisorError
from ..log import Log
from ..redaction import Redactor
from ..runs import LiveRun
from ..sandboxes import Mount, Provider
from ..specs.session import SessionOptions, WorkspaceSpec
from ..state import FolderState, StateFile, state_files
from ..workspace import (
    Checkout,
    Folder,
    Merged,
    NotFound,
    Workspace,
    WorkspaceError,
    open_workspace,
)
from ..workspace.store.objects import FOLDER, Entry, Store
from ..workspace.sync.forks import Fork, fork
from ..workspace.sync.mirror import Mirror
from ..workspace.sync.snapshot import LeftOut
from ..workspace.sync.user_folder import UserFolder
from ..workspace.team.origin import why_history_is_private
from ..workspace.team.results import patch_between, redacted_changes
from ..workspace.team.work import OBJECTS, TeamWork, WorkspaceView
from ..workspace.threads import in_thread

RECORD_FORMAT = 1
HISTORY_IN_SANDBOX = "/run/sandbank-history"

logger = logging.getLogger("sandbank.supervisor")


@dataclass(frozen=True)
class InPlace:
    """As an agent's `files`: the agent works in this very folder, and gets no copy."""

    folder: str | os.PathLike[str]

    def __fspath__(self) -> str:
        return os.fspath(self.folder)


@dataclass(frozen=True)
class Source:
    """A user's folder that agents get a copy of, and the team's work on that folder."""

    folder: UserFolder
    work: TeamWork
    history: bool | None

    async def read(self) -> None:
        await self.work.read_folder(self.folder, self.history)


class WorkingFolder:
    """A folder that starts empty, and whose edits stay in it. The subclasses do more."""

    fills_at_once = False
    """Whether the folder is filled as soon as the agent is registered, while its sandbox starts."""
    may_queue = False
    """Whether filling the folder may have to wait until another agent has ended."""
    starts_from_merged_work = False
    """Set this before `fill` to give the agent the work of the agents that have ended."""
    merged: Merged | None = None
    """What `close` has merged into the parent's files."""

    def __init__(
        self, file: StateFile, log: Log, work: TeamWork | None = None, path: Path | None = None
    ) -> None:
        self.files = Mirror(path or file.directory / "files", author=file.state.name)
        self.work = work
        """The team's work that its files descend from, if they come from a folder or workspace."""
        self._file, self._log, self._is_in_place = file, log, path is not None
        if work and work.has_begun:
            work.reattach(self.files, file.state.name)

    @property
    def left_out(self) -> tuple[LeftOut, ...]:
        """What a Task's parent has, and its copy of the parent's files lacks."""
        return ()

    @property
    def state(self) -> FolderState:
        return self._file.state.folder

    def sandbox_options(self, provider: Provider, options: dict[str, Any]) -> dict[str, Any]:
        """`options`, plus those that show the folder and its git history to the sandbox."""
        if not (provider.shares_files or (self._is_in_place and "workdir" in provider.honours)):
            return options
        options = {**options, "workdir": self.files.path}
        if (history := self.files.rules.history) and _needs_mount(provider):
            mount = Mount(history.objects, HISTORY_IN_SANDBOX)
            options["mounts"] = [*(options.get("mounts") or ()), mount]
        return options

    @contextlib.asynccontextmanager
    async def used_by(self, provider: Provider) -> AsyncIterator[None]:
        """While a sandbox of `provider` uses the folder, git looks for the history where it is."""
        if not ((history := self.files.rules.history) and _needs_mount(provider)):
            yield
            return
        await self.files.borrow_history_from(HISTORY_IN_SANDBOX)
        try:
            yield
        finally:
            await self.files.borrow_history_from(history.objects)

    async def fill(self, about: dict[str, Any]) -> None:
        """Put the files in, unless an earlier supervisor has. `about` describes the agent."""
        if not (self.state.has_files or self.fills_at_once):
            await self._set_aside_half_a_copy()
        self.files.path.mkdir(parents=True, exist_ok=True)
        await self._fill(about)
        if self.work and not self.state.has_files:
            origin = self.work.directory.name, self.files.last_tree.id
            self._file.change(folder=replace(self.state, origin=origin))
        await self._file.save(folder=replace(self.state, has_files=True, diff=None))

    async def sync(self) -> None:
        """Pass on the edits so far, between two attempts. A failure is noted, and not raised."""

    async def close(self, about: dict[str, Any] | None) -> None:
        """Pass on the last edits, once nothing writes to the folder any more."""

    async def keep_diff(self) -> None:
        """After `close`, store the agent's diff without secrets, while those are still known."""
        work, state = self.work, self.state
        if not (work and state.origin) or state.diff:
            return
        given = Entry(FOLDER, state.origin[1])
        try:
            if state.merge_error or not (self.merged or state.changes):  # No merge has read it.
                await self.files.snapshot(work.store, [given])
            old, new = await in_thread(
                redacted_changes, work, given, self.files.last_tree, self._log.redactor
            )
        except WorkspaceError as error:
            self._log.note(f"the agent's diff was not stored: {error}")
        else:
            await self._update(diff=(old.id, new.id))

    async def flush(self) -> None:
        """After `close`, put the agent's work on the disk, and record that it is there."""
        if self._file.state.durability == "flushed":
            return
        path = self.files.path
        try:
            if path.exists() and any(path.iterdir()):
                await asyncio.to_thread(flush_file_system, path)
            await self._file.save(durability="flushed")
        except OSError as error:
            self._log.note(f"the agent's files were not flushed to the disk: {error}")

    async def discard(self) -> None:
        """Delete the files, so that the next `fill` makes them anew."""
        empty = FolderState(changes=self.state.changes)
        await self._file.save(folder=empty, is_set_up=False, prepared=None)
        for name in ("files", "overlays"):
            await asyncio.to_thread(remove_tree, self._file.directory / name)

    async def hold_back(self) -> None:
        """The agent has not passed its check. If it is a Task, its edits stay where they are."""

    async def _fill(self, about: dict[str, Any]) -> None:
        """Copy the files into the folder, which exists."""

    async def _set_aside_half_a_copy(self) -> None:
        """Rename a folder that was not completely filled. It may hold work, so it is kept."""
        own = self._file.directory / "files"
        if self.state.checkout:
            await self._update(checkout=None)
        if own.exists() and any(own.iterdir()):
            kept = own.rename(own.with_name(f"files-{os.urandom(4).hex()}"))
            self._log.note(
                note := f"the folder is being filled again, and the old files are now in {kept}"
            )
            logger.warning("Agent %r: %s", self._file.state.name, note)

    async def _update(self, **changes: Any) -> None:
        await self._file.save_progress(folder=replace(self.state, **changes))

    async def _note_failure(self, verb: str, error: Exception) -> None:
        problem = f"the agent's files were not {verb}, and stay in {self.files.path}: {error}"
        self._log.note(problem)
        await self._update(merge_error=problem)


class CopiedFolder(WorkingFolder):
    """A private copy of a user's folder. The agent's edits are merged into the team's work."""

    def __init__(self, file: StateFile, log: Log, source: Source) -> None:
        super().__init__(file, log, source.work)
        self._source = source

    async def _fill(self, about: dict[str, Any]) -> None:
        work, state = self._source.work, self._file.state
        if self.state.has_files:
            await work.expect_more(state.name)
            return
        if not (self.starts_from_merged_work and work.has_begun):
            await self._source.read()
        tree = work.merged if self.starts_from_merged_work else work.given
        # The edits of a Task without `merge` stay in its folder.
        await work.fill(self.files, None if state.depth else state.name, tree)

    async def sync(self) -> None:
        await self._merge(has_ended=False)

    async def close(self, about: dict[str, Any] | None) -> None:
        await self._merge(has_ended=True)

    async def _merge(self, *, has_ended: bool) -> None:
        work, name = self._source.work, self._file.state.name
        if not (self.state.has_files and work.has_begun and work.awaits(name)):
            return
        try:
            merged = await work.merge(self.files, name, has_ended=has_ended)
        except (WorkspaceError, OSError) as error:
            await self._note_failure("merged", error)
        else:
            await self._update(changes=_combined(self.state.changes, merged), merge_error=None)


class MergedWork(WorkingFolder):
    """Everyone's merged work, for a check. Nothing is merged back from it."""

    async def _fill(self, about: dict[str, Any]) -> None:
        if self.work and self.work.has_begun:
            await self.work.fill(self.files)


class ForkedFolder(WorkingFolder):
    """A Task's copy of its parent's or the user's files, into which it is merged at the end."""

    def __init__(
        self,
        file: StateFile,
        log: Log,
        work: TeamWork | None,
        store: Store,
        target: Folder,
        source: Source | None = None,
    ) -> None:
        """With a `source`, the `target` of the merge is that folder of the user's."""
        super().__init__(file, log, work)
        self.files.is_fork = True
        self.fills_at_once = not source  # The history must be known before the sandbox starts.
        # A folder remembers its unchanged files only for the `Store` object that filled it.
        self._store = work.store if work else store
        self._target, self._source = target, source
        self._fork = self.state.fork and self._forked_at(Entry(FOLDER, self.state.fork[1]))

    async def _fill(self, about: dict[str, Any]) -> None:
        if self.state.has_files and (earlier := self.state.fork or self.state.closed_fork):
            self._fork = self._forked_at(Entry(FOLDER, earlier[1]))
        elif source := self._source:
            await source.read()
            self._fork = self._forked_at(await source.work.fill(self.files, tree=source.work.given))
        else:
            self._fork = await fork(self._store, self._target, self.files)
        await self._update(fork=self._where(self._fork), is_held_back=False, merge_error=None)

    def _where(self, fork: Fork) -> tuple[str, str]:
        return str(self._target.path), fork.base.id

    @property
    def left_out(self) -> tuple[LeftOut, ...]:
        return self._fork.left_out if self._fork else ()

    def _forked_at(self, base: Entry) -> Fork:
        fork = Fork(self._store, self._target, self.files, base)
        if self._target.only_tracked:  # The user's folder, where nobody confirms the merge.
            fork.keeps_branches = True
            fork.keeps_files = self.work.record.irreplaceable if self.work else ()
        return fork

    async def hold_back(self) -> None:
        if self._fork:
            await self._update(fork=None, closed_fork=self._where(self._fork), is_held_back=True)
            self._fork = None

    async def close(self, about: dict[str, Any] | None) -> None:
        if not self._fork:
            return
        try:
            self.merged = await self._fork.merge(label=self._file.state.name)
            task, is_users = self._file.state.task, self._target.only_tracked
            if task and task.key is not None and is_users and self.merged.changed:
                # A resumed run will return the stored result, and not make these edits again.
                await asyncio.to_thread(flush_file_system, self._target.path)
        except (WorkspaceError, OSError) as error:
            await self._note_failure("merged", error)
        await self._update(fork=None, closed_fork=self._where(self._fork))


@dataclass(frozen=True)
class RunWorkspace:
    """The workspace of one run, and the checkpoint at which the run began."""

    spec: WorkspaceSpec
    workspace: Workspace
    run_id: str
    work: TeamWork
    taken: Merged | None
    checkpoint: int


class WorkspaceFolder(WorkingFolder):
    """A checkout of the run's workspace, which also keeps a record of the agent."""

    def __init__(self, file: StateFile, log: Log, shared: RunWorkspace) -> None:
        super().__init__(file, log, shared.work)
        self._view = WorkspaceView(shared.work, self.files, file.state.name)
        self.may_queue = shared.spec.consistency == "exclusive-lock"
        self._shared = shared
        self._checkout: Checkout | None = None

    async def _fill(self, about: dict[str, Any]) -> None:
        spec = self._shared.spec
        if self.state.checkout:
            checkout = await self._reattach(wait=math.inf)
        else:
            self._checkout = checkout = await self._shared.workspace.materialize(
                self._view,
                label=self._file.directory.name,
                consistency=spec.consistency,
                on_conflict=spec.on_conflict,
                conflict_root=spec.conflict_root,
                lock_ttl=spec.lock_ttl,
                wait=math.inf,
            )
        await self._shared.work.expect_more(self._file.state.name)
        await self._update(checkout=checkout.id, is_synced=False)
        await self._record(about)

    async def sync(self, *, has_ended: bool = False) -> None:
        shared, name = self._shared, self._file.state.name
        try:
            merged = await (await self._reattach(wait=0)).sync()
            synced = None if merged.is_refused else self._view.latest
            await shared.work.note_sync(shared.workspace, name, synced, has_ended=has_ended)
        except (WorkspaceError, OSError) as error:
            await self._note_failure("synced", error)
        else:
            await self._update(changes=_combined(self.state.changes, merged), merge_error=None)

    async def close(self, about: dict[str, Any] | None) -> None:
        if not self.state.awaits_sync:
            return
        await self.sync(has_ended=True)
        try:
            if self._checkout:
                await self._checkout.close()
            if about:
                await self._record(about)
        except (WorkspaceError, OSError) as error:
            self._log.note(f"the agent's record in the workspace is not complete: {error}")
        await self._update(is_synced=not self.state.merge_error)

    async def _reattach(self, wait: float) -> Checkout:
        self._checkout = self._checkout or await self._shared.workspace.reattach(
            self._view, str(self.state.checkout), wait=wait
        )
        return self._checkout

    async def _record(self, about: dict[str, Any]) -> None:
        record = {"format": RECORD_FORMAT, "checkpoint": self._shared.checkpoint, **about}
        path = f"/.runs/{self._shared.run_id}/{self._file.directory.name}.json"
        await self._shared.workspace.write(path, dumps(record) + b"\n")


def _combined(earlier: Merged | None, latest: Merged) -> Merged:
    """An earlier conflict under `fail` is dropped, because `latest` has it if it still exists."""
    if not earlier:
        return latest
    settled = [conflict for conflict in earlier.conflicts if conflict.resolution != "fail"]
    changed = tuple(sorted({*earlier.changed, *latest.changed}))
    return Merged(changed, (*settled, *latest.conflicts), latest.left_out)


def _needs_mount(provider: Provider) -> bool:
    """A remote sandbox gets a copy of the history, and a local one reads it where it is."""
    return provider.isolates and {"workdir", "mounts"} <= provider.honours


def stored_work(file: StateFile) -> TeamWork | None:
    """The team's work that an earlier supervisor filled the agent's folder from."""
    origin = file.state.folder.origin
    return TeamWork(file.directory.parent.parent / "work" / origin[0]) if origin else None


def stored_folder(file: StateFile) -> Mirror:
    """The agent's working folder, as an earlier supervisor left it."""
    files = Mirror(file.directory / "files")
    if work := stored_work(file):
        work.reattach(files, file.state.name)
    return files


def agent_patch(run_folder: Path, name: str, redactor: Redactor | None) -> bytes | None:
    """What one agent or Task has changed so far, as a patch without secrets. This blocks.

    Any process may call this. Without the run's own `redactor`, the result is None for an agent
    that never ended.
    """
    file = state_files(run_folder).get(name)
    if not (file and (origin := file.state.folder.origin) and (work := stored_work(file))):
        raise NotFound(f"agent {name!r} was given no files to compare with")
    if kept := file.state.folder.diff:
        return patch_between(work, *(Entry(FOLDER, id_) for id_ in kept))
    if not redactor:
        return None
    given, folder = Entry(FOLDER, origin[1]), file.directory / "files"
    tree = Folder(folder, rules=work.record.rules).scan(work.store, [given]).tree
    return patch_between(work, *redacted_changes(work, given, tree, redactor))


class Folders:
    """Decides which kind of working folder each agent of a run gets."""

    def __init__(self, run_folder: Path, options: SessionOptions, works: list[TeamWork]) -> None:
        self.shared: RunWorkspace | None = None
        self.works = works
        """The team's work on each folder that agents were given, in the order of first use."""
        self._run_folder, self._options = run_folder, options
        self._store = Store(run_folder / OBJECTS)
        self._sources: dict[Path, Source] = {}

    def for_agent(
        self,
        file: StateFile,
        log: Log,
        files: str | os.PathLike[str] | None,
        parent: WorkingFolder | None = None,
        merge_into: Path | None = None,
    ) -> WorkingFolder:
        """`files` is the option of that name. A Task merges into its `parent`, or `merge_into`."""
        if file.state.is_final_check:
            return MergedWork(file, log, next(iter(self.works), None))
        if (stored := file.state.folder.fork) and not (parent or merge_into):
            work, path = stored_work(file), Path(stored[0])
            target = Folder(path, only_tracked=True)
            if path.is_relative_to(self._run_folder):
                target = Folder(path, rules=work.record.rules if work else None)
            return ForkedFolder(file, log, work, self._store, target)
        if parent:
            return ForkedFolder(file, log, parent.work, self._store, parent.files)
        if merge_into:
            source = self.source(merge_into)
            target = Folder(merge_into, only_tracked=True)
            target.lock = source.folder.lock  # No Task may copy half of another's merge.
            return ForkedFolder(file, log, source.work, self._store, target, source)
        if isinstance(files, InPlace):
            return WorkingFolder(file, log, path=Path(files).resolve())
        if files is not None:
            return CopiedFolder(file, log, self.source(Path(files)))
        return WorkspaceFolder(file, log, self.shared) if self.shared else WorkingFolder(file, log)

    async def work_for(self, files: str | os.PathLike[str] | None) -> TeamWork | None:
        """The work that an agent with these `files` would join, with the user's latest edits."""
        if files is None:
            return self.shared.work if self.shared else None
        await (source := self.source(Path(files))).read()
        return source.work

    def source(self, path: Path) -> Source:
        """Agents that are given the same folder share one `Source`."""
        path = path.resolve()
        if path not in self._sources:
            work = self._work_on(str(path), workspace=None)
            self._sources[path] = Source(self._user_folder(path), work, self._options.history)
        return self._sources[path]

    async def open_workspace(self, run: LiveRun, workspace: Workspace, had_agents: bool) -> None:
        """Import the user's edits, and make a checkpoint for the beginning of the run."""
        spec, label = self._options.workspace, f"before-{run.id}"
        assert spec
        marked = await workspace.query("checkpoints", label, limit=1) if run.is_resumed else []
        if had_agents and not marked:
            raise SupervisorError(
                f"run {run.id} did not begin in this workspace {spec.name!r}: "
                "set SANDBANK_WORKSPACE_URL as it was then, and resume again"
            )
        user = None if spec.files is None else self._user_folder(Path(spec.files))
        work = self._work_on(str(user.path) if user else None, spec.name)
        taken = await work.follow(workspace, user, self._options.history)
        checkpoint = marked[0]["id"] if marked else (await workspace.checkpoint(label)).id
        self.shared = RunWorkspace(spec, workspace, run.id, work, taken, checkpoint)

    async def discard_forks(self) -> None:
        """Once all Tasks have ended, delete their snapshots, unless the team's work needs them."""
        if not self.works:
            await asyncio.to_thread(shutil.rmtree, self._store.path, ignore_errors=True)

    def _work_on(self, source: str | None, workspace: str | None) -> TeamWork:
        for work in self.works:
            record = work.record if work.has_begun else None
            if record and (record.source, record.workspace) == (source, workspace):
                return work
        number = max((int(work.directory.name) for work in self.works), default=0) + 1
        self.works.append(work := TeamWork(self._run_folder / "work" / str(number)))
        return work

    def _user_folder(self, path: Path) -> UserFolder:
        options = self._options

        @functools.cache
        def shares_history(prefix: str) -> bool:
            if options.history is None:
                return not why_history_is_private(path.resolve() / prefix)
            return options.history

        return UserFolder(
            path, home=options.home, include=options.include, shares_history=shares_history
        )


@contextlib.asynccontextmanager
async def open_folders(
    run: LiveRun, options: SessionOptions, *, had_agents: bool
) -> AsyncIterator[Folders]:
    folders = Folders(run.folder, options, await asyncio.to_thread(TeamWork.of_run, run.folder))
    async with contextlib.AsyncExitStack() as stack:
        if spec := options.workspace:
            workspace = await open_workspace(spec.name, home=options.home)
            await folders.open_workspace(
                run, await stack.enter_async_context(workspace), had_agents
            )
        yield folders

"""The team's merged work on one folder of the user's, with or without a workspace.

    runs/ID/objects.git/          every snapshot of the run
    runs/ID/work/N/work.json      which snapshots are the start, the merged work and each base
    runs/ID/work/N/history.git/   the history that the agents' repositories borrow

An agent's edits and the base of its next merge are recorded in one write, so a supervisor that is
killed never makes the next one merge an edit twice. The snapshots and folders that such a record
names are flushed to the disk before the record is written.
"""

import asyncio
import json
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from pathspec import GitIgnoreSpec
from pydantic import TypeAdapter

from ...disk import flush_file_system, too_new, write_durably
from ...errors import listed
from ...waiting import uninterrupted
from ..errors import WorkspaceError
from ..store import git
from ..store.objects import FOLDER, Entry, Store
from ..store.trees import changed_files, copy_tree, diff, find, is_under, with_entries
from ..sync.folder import Folder
from ..sync.forks import Merged
from ..sync.ignore import Rules, exact_pattern, withheld
from ..sync.merge import CONFLICT_ROOT, Conflict, add_copies, merge
from ..sync.repositories import can_be_tracked, repository_of
from ..sync.resets import find_resets
from ..sync.snapshot import LeftOut, Snapshot
from ..sync.user_folder import UserFolder
from ..threads import in_thread
from ..workspace import Workspace
from .origin import (
    Origin,
    StartingPoint,
    check_out_files,
    check_out_history,
    read_origin,
    why_history_is_private,
)

FORMAT = 1
OBJECTS = "objects.git"
_RECORD = "work.json"


@dataclass
class AgentRecord:
    folder: str
    given: str
    """The snapshot that its folder was filled with."""
    base: str
    """The snapshot of its folder that was last merged, or that it was given."""
    has_ended: bool = False


@dataclass
class Record:
    source: str | None
    """The user's folder, or None for a workspace that imports no folder."""
    workspace: str | None
    start: str
    """The snapshot of the user's folder."""
    given: str
    """What an agent starts with: the same files, and a `.git`."""
    merged: str
    """Everyone's merged work, with a `.git` that has everyone's commits."""
    rules: Rules
    origin: Origin | None
    first_commit: str | None
    """The commit on which the agents' commits build."""
    private: list[str]
    """The files that travel only because of `include`, and those with edits that git overlooks.
    No commit or patch may have them."""
    notices: list[str]
    edited_later: list[str] = field(default_factory=list)
    """The files that the user has edited between the start of one agent and that of the next."""
    prepare_inputs: list[str] = field(default_factory=list)
    """The `inputs` of `[prepare]`, once the agents have been given its result."""
    checked: str | None = None
    """The snapshot from which `[prepare]` last ran for a check, with the agents' inputs."""
    agents: dict[str, AgentRecord] = field(default_factory=dict)

    @property
    def uncommitted(self) -> set[str]:
        """The paths at which `start` may differ from the user's commit."""
        return {*self.edited_later, *(self.origin.edited if self.origin else ())}

    @property
    def irreplaceable(self) -> set[str]:
        """The files of the user's that git could not bring back if they were deleted."""
        return {*self.private, *(self.origin.untracked if self.origin else ())}

    def committable(self, paths: Collection[str]) -> set[str]:
        """Those of `paths` that a commit in the user's repository may have."""
        foreign = {*self.origin.foreign} if self.origin else set()
        return {
            path
            for path in {*paths} - foreign - self.private_among(paths)
            if can_be_tracked(path) and not is_under(path, foreign)
        }

    def private_among(self, paths: Iterable[str]) -> set[str]:
        """Those of `paths` that are `private`, or the copy of such a file after a conflict."""
        private = {*self.private}
        return {
            path
            for path in paths
            if path in private
            or (path.startswith(f"{CONFLICT_ROOT}/") and path.split("/", 2)[-1] in private)
        }


class TeamWork:
    """What a team has made of one folder or workspace.

    Unless the work `has_begun`, call `read_folder` or `follow` before anything else.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.store = Store(directory.parent.parent / OBJECTS)
        self._record = _load(directory / _RECORD)
        self._lock = asyncio.Lock()
        self._read_at = 0.0

    @classmethod
    def of_run(cls, run_folder: Path) -> list["TeamWork"]:
        """One for each folder that the run's agents were given, in the order of first use."""
        found = (path.parent for path in run_folder.glob(f"work/*/{_RECORD}"))
        return [cls(path) for path in sorted(found, key=lambda path: (len(path.name), path.name))]

    @property
    def has_begun(self) -> bool:
        return self._record is not None

    @property
    def record(self) -> Record:
        assert self._record, "the work has not begun"
        return self._record

    @property
    def start(self) -> Entry:
        return Entry(FOLDER, self.record.start)

    @property
    def given(self) -> Entry:
        return Entry(FOLDER, self.record.given)

    @property
    def merged(self) -> Entry:
        return Entry(FOLDER, self.record.merged)

    def awaits(self, agent: str) -> bool:
        """Whether the agent's last edits have yet to be merged."""
        return agent in self.record.agents and not self.record.agents[agent].has_ended

    async def expect_more(self, agent: str) -> None:
        """Note that an agent that had ended is running again, so it will have more edits."""
        async with self._lock:
            if self._record and (known := self.record.agents.get(agent)) and known.has_ended:
                await self._save(self.record, {agent: replace(known, has_ended=False)})

    def files(self, tree: Entry) -> Entry:
        """`tree` without the `.git` that Sandbank gave it. This blocks."""
        return with_entries(self.store, tree, {".git": None})

    def with_git_of(self, files: Entry, other: Entry) -> Entry:
        """`files` with the `.git` that the tree `other` has at its top. This blocks."""
        return with_entries(self.store, files, {".git": self.store.children(other).get(".git")})

    async def read_folder(self, user: UserFolder, history: bool | None) -> None:
        """Read the user's files as they are now. Concurrent calls share one reading."""
        asked_at = time.monotonic()
        async with self._lock:
            if self._read_at > asked_at:
                return
            started_at = time.monotonic()
            await in_thread(self.store.prepare)
            async with user.lock:
                snapshot = await user.snapshot(self.store, [self.start] if self._record else [])
            await self._take_in(user, snapshot, None, None, history)
            self._read_at = started_at

    async def follow(
        self, workspace: Workspace, user: UserFolder | None, history: bool | None
    ) -> Merged | None:
        """Import the user's edits into a workspace, whose files the team then works on."""
        async with self._lock:
            taken = await workspace.take(user) if user else None
            await in_thread(self.store.prepare)
            files = start = await self.copy_in(workspace.store, await workspace._files())
            if user:
                start = await self.copy_in(workspace.store, user.last_tree)
            elif self._record:
                start = self.start
            snapshot = Snapshot(start, taken.left_out if taken else ())
            await self._take_in(user, snapshot, workspace.name, files, history)
        return taken

    def original(self) -> Entry:
        """`given`, without the work of a workspace's earlier runs. This blocks."""
        if self.record.workspace and self.record.source:
            return self.with_git_of(self.start, self.given)
        return self.given

    def changed_inputs(self, tree: Entry, since: Entry | None = None) -> list[str]:
        """The inputs of `[prepare]` that the agents have changed in `tree`. This blocks."""
        since = since or self.original()
        changed = [*filter(can_be_tracked, changed_files(self.store, since, tree))]
        return sorted({path for it in self.record.prepare_inputs for path in matching(it, changed)})

    def unchecked_inputs(self, tree: Entry) -> list[str]:
        """The `changed_inputs`, unless a check has had the dependencies that they declare."""
        checked = self.record.checked
        if checked and not self.changed_inputs(tree, Entry(FOLDER, checked)):
            return []
        return self.changed_inputs(tree)

    async def note_checked(self, prepared_from: Entry) -> None:
        async with self._lock:
            await self._save(replace(self.record, checked=prepared_from.id))

    async def note_prepared(self, paths: Collection[str], inputs: Sequence[str]) -> None:
        """Record that `[prepare]` has made `paths` from the files that match `inputs`.

        From now on those paths do not travel, and git ignores them in each new folder.
        """
        async with self._lock:
            rules = self.record.rules
            patterns = "".join(map(exact_pattern, sorted({*paths} - rules.hidden)))
            rules.excludes[""] = rules.excludes.get("", "") + patterns
            rules.hidden.update(paths)
            await self._save(replace(self.record, prepare_inputs=[*inputs]))

    async def fill(
        self, folder: Folder, agent: str | None = None, tree: Entry | None = None
    ) -> Entry:
        """Write `tree`, by default everyone's merged work, into an empty folder, and return it.

        If the folder is an `agent`'s, its edits can be merged from then on.
        """
        tree, folder.rules = tree or self.merged, self.record.rules
        async with folder.lock:
            await folder.fill(self.store, tree)
        if agent:
            async with self._lock:
                await self._save(
                    self.record, {agent: AgentRecord(str(folder.path), tree.id, tree.id)}
                )
        return tree

    def reattach(self, folder: Folder, agent: str) -> None:
        """Continue with a folder that an earlier supervisor filled."""
        folder.rules = self.record.rules
        if known := self.record.agents.get(agent):
            folder.remember(self.store, Entry(FOLDER, known.base))

    async def merge(self, folder: Folder, agent: str, *, has_ended: bool) -> Merged:
        """Add what the agent did since its last merge, even if this call is cancelled."""

        async def work() -> Merged:
            known = self.record.agents[agent]
            async with folder.lock:
                snapshot = await folder.snapshot(self.store, [Entry(FOLDER, known.base)])
            snapshot, base = await in_thread(self.with_resets, snapshot, known)
            async with self._lock:
                merged, changed, conflicts = await in_thread(
                    self._merge, base, self.merged, snapshot.tree, agent
                )
                known = replace(known, base=snapshot.tree.id, has_ended=has_ended)
                await self._save(replace(self.record, merged=merged.id), {agent: known})
            return Merged.of_snapshot(snapshot, changed, conflicts)

        return await uninterrupted(work())

    async def note_sync(
        self, workspace: Workspace, agent: str, synced: Entry | None, *, has_ended: bool
    ) -> None:
        """After a sync, take the workspace's files, and the commits of the snapshot `synced`."""

        def work(files: Entry, base: Entry) -> Entry:
            old, ours, theirs = (
                self.with_git_of(files, tree) for tree in (base, self.merged, synced or base)
            )
            return self._merge(old, ours, theirs, agent)[0]

        async with self._lock:
            files = await self.copy_in(workspace.store, await workspace._files())
            known = self.record.agents.get(agent)
            base = Entry(FOLDER, known.base) if known else self.merged
            merged = await in_thread(work, files, base)
            agents = (
                {agent: replace(known, base=(synced or base).id, has_ended=has_ended)}
                if known
                else {}
            )
            await self._save(replace(self.record, merged=merged.id), agents)

    def with_running_agents(self) -> Entry:
        """The merged work as it would be if every agent ended now. This blocks."""
        tree = self.merged
        for agent, known in self.record.agents.items():
            if not known.has_ended:
                self.reattach(folder := Folder(Path(known.folder)), agent)
                snapshot = folder.scan(self.store, [Entry(FOLDER, known.base)])
                snapshot, base = self.with_resets(snapshot, known)
                tree = self._merge(base, tree, snapshot.tree, agent)[0]
        return tree

    def with_resets(self, snapshot: Snapshot, agent: AgentRecord) -> tuple[Snapshot, Entry]:
        """An agent's snapshot with its new `resets`, and the base of its merge. This blocks.

        Only the edits that the agent was given count. It is free to undo its own earlier work.
        """
        given, base = Entry(FOLDER, agent.given), Entry(FOLDER, agent.base)
        earlier, now = (
            find_resets(self.store, given, tree, self.record.rules.history)
            for tree in (base, snapshot.tree)
        )
        snapshot = replace(snapshot, resets={path: now[path] for path in now.keys() - earlier})
        return snapshot, snapshot.true_base(self.store, base)

    def _merge(
        self, base: Entry, ours: Entry, theirs: Entry, agent: str
    ) -> tuple[Entry, list[str], list[Conflict]]:
        store, history = self.store, self.record.rules.history
        merged, conflicts = merge(
            store, base, ours, theirs, "keep-both", label=agent, history=history
        )
        changed = [change.path for change in diff(store, ours, merged)]
        merged, conflicts = add_copies(store, merged, theirs, conflicts, CONFLICT_ROOT, agent)
        return merged, changed, conflicts

    async def copy_in(self, source: Store, tree: Entry) -> Entry:
        """Copy `tree` from another store into the run's store, and return it."""
        await in_thread(copy_tree, source, self.store, tree)
        return tree

    async def _take_in(
        self,
        user: UserFolder | None,
        snapshot: Snapshot,
        workspace: str | None,
        files: Entry | None,
        history: bool | None,
    ) -> None:
        """Record a snapshot of the user's folder. `files` are the workspace's, if there is one."""
        if not self._record:
            first = await in_thread(self._begin, user, snapshot, workspace, files, history)
            await self._save(first)
        elif files or snapshot.tree != self.start:
            await self._save(await in_thread(self._with_new_start, user, snapshot.tree, files))

    def _begin(
        self,
        user: UserFolder | None,
        snapshot: Snapshot,
        workspace: str | None,
        files: Entry | None,
        history: bool | None,
    ) -> Record:
        self.directory.mkdir(parents=True, exist_ok=True)
        given = files or snapshot.tree
        rules = user.rules_for_agents(snapshot.left_out) if user else Rules()
        origin = read_origin(self.store, user, snapshot) if user else None
        notices = _notices(user, snapshot.left_out) if user else []
        private = sorted([*(user.included if user else ()), *(origin.overlooked if origin else ())])
        point = None
        if user and origin and origin.commit and not origin.prefix and history is not False:
            point = self._with_history(user, origin, snapshot, history, notices)
        if not point and git.is_installed():
            branch = origin.branch if origin and history is not False else "refs/heads/main"
            path = self.directory / "history.git"
            point = check_out_files(path, self.store, given, branch, private)
        if point:
            given = with_entries(self.store, given, {".git": point.repository})
            rules.history = point.history
        return Record(
            source=str(user.path) if user else None,
            workspace=workspace,
            start=snapshot.tree.id,
            given=given.id,
            merged=given.id,
            rules=rules,
            origin=origin,
            first_commit=point.commit if point else None,
            private=private,
            notices=notices,
        )

    def _with_history(
        self,
        user: UserFolder,
        origin: Origin,
        snapshot: Snapshot,
        history: bool | None,
        notices: list[str],
    ) -> StartingPoint | None:
        instead = "The agents got one commit in place of your repository's history"
        if not history and (why := why_history_is_private(user.path, str(origin.commit))):
            notices.append(f"{instead}, because {why}. `history = true` shares it.")
            return None
        try:
            path = self.directory / "history.git"
            return check_out_history(path, self.store, user, origin, snapshot)
        except git.GitError:
            notices.append(
                f"{instead}, which could not be copied. That happens in a partial clone, and in "
                "a repository that uses SHA-256."
            )
            return None

    def _with_new_start(self, user: UserFolder | None, start: Entry, files: Entry | None) -> Record:
        """The record after the user has edited their folder during the run.

        The new edits become part of `start`, except in a file where they conflict with the merged
        work. That file keeps its old start, or `apply` would overwrite the user's edit.
        """
        record, store = self.record, self.store
        given = self.with_git_of(start, self.given)
        if not files and (collisions := merge(store, self.start, self.merged, start, "fail")[1]):
            earlier = {item.path: find(store, self.start, item.path) for item in collisions}
            start = with_entries(store, start, earlier)
        merged = merge(store, self.start, self.merged, start, "workspace")[0]
        if files:
            merged = self.with_git_of(files, merged)
        return replace(
            record,
            start=start.id,
            given=given.id,
            merged=merged.id,
            private=sorted({*record.private, *(user.included if user else ())}),
            edited_later=sorted({*record.edited_later, *changed_files(store, self.start, start)}),
        )

    async def _save(self, record: Record, agents: dict[str, AgentRecord] | None = None) -> None:
        """Write the record with these `agents` updated. It takes effect once it is on disk."""
        record = replace(record, agents=record.agents | (agents or {}))

        def write() -> None:
            if record.agents:  # Tasks with a folder of their own do not pay for this flush.
                flush_file_system(self.directory)
            text = json.dumps({"format": FORMAT, **asdict(record)}, default=sorted)
            write_durably(self.directory / _RECORD, text)
            self._record = record

        await in_thread(write)


class WorkspaceView:
    """An agent's folder as a workspace sees it: the files, without the run's own `.git`."""

    def __init__(self, work: TeamWork, folder: Folder, agent: str) -> None:
        self.lock = asyncio.Lock()
        self.latest: Entry | None = None
        """The last snapshot, with its `.git`."""
        self._work, self._folder, self._agent = work, folder, agent

    async def fill(self, store: Store, tree: Entry) -> None:
        work = self._work
        await work.copy_in(store, tree)
        await work.fill(
            self._folder, self._agent, await in_thread(work.with_git_of, tree, work.merged)
        )

    async def snapshot(self, store: Store, tracked: Sequence[Entry] = ()) -> Snapshot:
        work = self._work
        if known := work.record.agents.get(self._agent):
            bases = [Entry(FOLDER, known.base)]
        else:
            bases = [await work.copy_in(store, tree) for tree in tracked]
        async with self._folder.lock:
            snapshot = await self._folder.snapshot(work.store, bases)
        self.latest = snapshot.tree
        if known:
            snapshot, _ = await in_thread(work.with_resets, snapshot, known)
        files = await in_thread(work.files, snapshot.tree)
        for entry in filter(None, [files, *snapshot.resets.values()]):
            await in_thread(copy_tree, work.store, store, entry)
        return replace(snapshot, tree=files)


def matching(pattern: str, paths: Iterable[str]) -> list[str]:
    """Those of `paths` that one of `[prepare]`'s `inputs` names."""
    return list(GitIgnoreSpec.from_lines([f"/{pattern}"]).match_files(paths))


def _notices(user: UserFolder, left_out: Iterable[LeftOut]) -> list[str]:
    """What the user should know about the files that their agents did not get."""
    groups: dict[str, list[str]] = {}
    for item in left_out:
        path, reason = item.path, item.reason
        if reason == "secret" and withheld(path.rpartition("/")[2]):
            advice = "Give an agent the variables that it needs with `secrets`"
        elif reason == "secret":
            advice = "They may hold keys. To share one, list it under `include` in the team file"
        elif reason in ("unreadable", "too-large", "too-deep"):
            advice = f"They are {reason.replace('-', ' ')}"
        elif reason == "ignored" and repository_of(path) and path in user.rules.hidden:
            advice = "`history = true` shares these histories"
        else:
            continue
        groups.setdefault(advice, []).append(path)
    notices = [
        f"Withheld from the agents: {listed(paths)}. {why}." for why, paths in groups.items()
    ]
    if user.repository and user.repository.refusal:
        notices.append(
            "The agents got no history, and none of the tracked files that match an ignore rule, "
            f"because git will not open your repository: {user.repository.refusal}"
        )
    return notices


def _load(path: Path) -> Record | None:
    try:
        fields = json.loads(path.read_bytes())
        if why := too_new(path, fields["format"], FORMAT):
            raise WorkspaceError(why)
        return TypeAdapter(Record).validate_python(fields)
    except FileNotFoundError:
        return None
    except (ValueError, TypeError, KeyError) as error:
        raise WorkspaceError(
            f"{path} is damaged. The agents' files are still in their folders"
        ) from error

"""Getting a run's work: as a patch, as a branch, or merged into the user's folder."""

import contextlib
import json
import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...disk import write_durably
from ...waiting import uninterrupted
from ..errors import NotFound, WorkspaceError
from ..store.git import LONG_TIMEOUT, Git
from ..store.objects import FOLDER, Entry
from ..store.trees import Change, diff, files_at, find, is_folder, is_under, with_entries
from ..sync.folder import Folder
from ..sync.forks import Merged
from ..sync.user_folder import Application, plan_application
from ..threads import in_thread
from ..workspace import open_workspace
from .branch import Branch, changed_files, make_branch
from .origin import import_commits
from .work import TeamWork

_DELIVERED = "delivered.json"
_PATHS_NAMED = 20


@dataclass(frozen=True)
class Result:
    """A team's work at one moment. Any process may use it, also while the run is live."""

    work: TeamWork
    tree: Entry

    @classmethod
    async def of(cls, work: TeamWork, *, is_final: bool) -> "Result":
        """Unless the run `is_final`, this includes the edits of the agents that have not ended."""
        return cls(work, work.merged if is_final else await work.with_running_agents())

    @property
    def run_folder(self) -> Path:
        return self.work.directory.parent.parent

    async def is_only_here(self) -> bool:
        """Whether removing the run would lose work that no branch, folder or workspace has."""
        if self.work.record.workspace:
            return False
        files = await self._files()
        return files != self.work.start and files.id not in self._delivered().values()

    async def patch(self) -> bytes:
        return await in_thread(_patch, self.work, self.work.start, self.tree)

    async def branch(self, name: str) -> Branch:
        work, run = self.work, self.run_folder.name
        made = await in_thread(make_branch, work.store, work.record, self.tree, name, run)
        if not made.left_out:
            await self._note_delivered("branched")
        return made

    async def apply(self, *, dry_run: bool = False, force: bool = False) -> Merged:
        """Merge the work into the user's folder, or raise WorkspaceError and change nothing."""
        source = self.work.record.source
        if not (source and Path(source).is_dir()):
            raise NotFound(
                f"the run's folder {source} is gone" if source else "the run began with no folder"
            )
        folder = Folder(
            Path(source), only_tracked=True
        )  # The user's other files are not even read.
        plan = await self._plan(folder)
        changed = plan.merged.changed
        if not force and (undone := await in_thread(self._undone_among, changed)):
            raise WorkspaceError(
                "the agents undid or deleted edits that you had not committed, perhaps with "
                f"`git stash`: {', '.join(map(repr, undone[:_PATHS_NAMED]))}. Nothing was changed. "
                "`sandbank branch` keeps your edits in its first commit, and `--force` drops them"
            )
        if not dry_run:
            await uninterrupted(self._write(plan, folder))
        return plan.merged

    def _undone_among(self, paths: Collection[str]) -> list[str]:
        """The files with uncommitted edits that the work deletes, or resets to their commit."""
        store, origin = self.work.store, self.work.record.origin
        if not (origin and origin.commit and origin.commit == self.work.record.first_commit):
            return []  # The agents had these edits as a commit, so git did not undo them.
        edited, git = {*origin.edited}.intersection(paths), Git.of_user(Path(origin.top))
        after, undone = dict(files_at(store, self.tree, edited)), []
        for path, before in files_at(store, self.work.start, edited):
            blob = git.run("cat-file", "blob", f"{origin.commit}:{origin.prefix}{path}")
            committed = None if blob.returncode else _with_lf(blob.stdout)
            is_edited = _with_lf(store.content(before.id)) != committed
            if is_edited and (
                path not in after or _with_lf(store.content(after[path].id)) == committed
            ):
                undone.append(path)
        return sorted(undone)

    async def _plan(self, folder: Folder) -> Application:
        """Where the user's folder has an earlier state of the work, only the rest is merged."""
        store, start, files = self.work.store, self.work.start, await self._files()
        applied = Entry(FOLDER, self._delivered().get("applied", start.id))
        ours = await folder.snapshot(store, [start, files, applied])

        def base() -> Entry:
            def is_undone(change: Change) -> bool:
                return (
                    not is_folder(change.new) and find(store, ours.tree, change.path) == change.old
                )

            undone = {
                item.path: item.old for item in diff(store, start, applied) if is_undone(item)
            }
            outermost = {path: undone[path] for path in undone if not is_under(path, undone)}
            return with_entries(store, applied, outermost)

        return await plan_application(store, await in_thread(base), ours, files)

    async def _write(self, plan: Application, folder: Folder) -> None:
        await plan.write(self.work.store, folder)
        await self._note_delivered("applied")
        if name := self.work.record.workspace:
            # Otherwise the next run would take these edits in as the user's own.
            with contextlib.suppress(WorkspaceError):
                home = self.run_folder.parent.parent
                async with await open_workspace(name, home=home, create=False) as workspace:
                    trees = self.work.start, await self._files()
                    await workspace._note_applied(folder, self.work.store, *trees, plan.merged)

    async def _files(self) -> Entry:
        return await in_thread(self.work.files, self.tree)

    def _delivered(self) -> dict[str, Any]:
        """The files that were last `applied`, and last `branched`."""
        try:
            return dict(json.loads((self.work.directory / _DELIVERED).read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    async def _note_delivered(self, how: str) -> None:
        text = json.dumps(self._delivered() | {how: (await self._files()).id})
        await in_thread(lambda: write_durably(self.work.directory / _DELIVERED, text))


async def folder_patch(work: TeamWork, path: Path, given: Entry) -> bytes:
    """What one agent has changed so far in its folder at `path`, which was filled with `given`."""
    tree = (await Folder(path, rules=work.record.rules).snapshot(work.store, [given])).tree
    return await in_thread(_patch, work, given, tree)


def _with_lf(content: bytes) -> bytes:
    """Git may have converted the line ends on the way into or out of a commit."""
    return content.replace(b"\r\n", b"\n")


def _patch(work: TeamWork, old: Entry, new: Entry) -> bytes:
    """In the format of `git diff --binary`, with paths from the top of the user's repository."""
    record, store = work.record, work.store
    changed = changed_files(store, old, new)
    if not (paths := changed.keys() - record.private_among(changed)):
        return b""
    prefix = record.origin.prefix if record.origin else ""
    sides = [
        {prefix + path: file for path, file in files_at(store, at, paths)} for at in (old, new)
    ]
    with tempfile.TemporaryDirectory(prefix="tmp_patch_", dir=store.path) as scratch:
        git = Git.create(Path(scratch), LONG_TIMEOUT)
        commits = import_commits(git, store, sides, "A side of the patch")
        return git("diff-tree", "--patch", "--binary", "--find-renames", *commits)

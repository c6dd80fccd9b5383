"""Getting a run's work: as a patch, as a branch, or merged into the user's folder."""

import contextlib
import json
import tempfile
from collections.abc import Collection
from pathlib import Path

from ...disk import write_durably
from ...redaction import Redactor
from ...waiting import uninterrupted
from .. import limits
from ..errors import NotFound, WorkspaceError
from ..store.git import LONG_TIMEOUT, Git
from ..store.objects import FOLDER, Entry
from ..store.trees import changed_files, diff, files_at, find, is_folder, is_under, with_entries
from ..sync.folder import Folder
from ..sync.forks import Merged
from ..sync.repositories import can_be_tracked, collapse_repositories
from ..sync.user_folder import Application, plan_application, protect_uncommitted
from ..threads import in_thread
from ..workspace import open_workspace
from .branch import Branch, make_branch
from .origin import import_commits
from .work import TeamWork

_DELIVERED = "delivered.json"


class Result:
    """A team's work at one moment. Any process may read it, also while the run is live.

    All methods block, except for `apply`.
    """

    def __init__(self, work: TeamWork, *, is_final: bool) -> None:
        """Unless the run `is_final`, this includes the edits of the agents that have not ended."""
        self._work, self._run_folder = work, work.directory.parent.parent
        self._tree = work.merged if is_final else work.with_running_agents()
        self._files = work.files(self._tree)

    def is_only_here(self) -> bool:
        """Whether removing the run would lose work that no branch, folder or workspace has."""
        elsewhere = {self._work.record.start, *self._delivered().values()}
        return not self._work.record.workspace and self._files.id not in elsewhere

    def is_empty(self) -> bool:
        return not changed_files(self._work.store, self._work.start, self._files)

    def patch(self) -> bytes:
        return patch_between(self._work, self._work.start, self._files)

    def missing_from_patch(self) -> list[str]:
        changed = changed_files(self._work.store, self._work.start, self._files)
        return collapse_repositories(sorted(changed.keys() - _shown(self._work, changed)))

    def unchecked_inputs(self) -> list[str]:
        return self._work.unchecked_inputs(self._tree)

    def branch(self, name: str) -> Branch:
        work = self._work
        made = make_branch(work.store, work.record, self._tree, name, self._run_folder.name)
        if not made.missing_edits:
            self._note_delivered("branched")
        return made

    async def apply(self, *, dry_run: bool = False, force: bool = False) -> Merged:
        """Merge the work into the user's folder, or raise WorkspaceError and change nothing."""
        if not (source := self._work.record.source):
            raise NotFound(
                "the run was given no folder of yours, so there is nowhere to apply its work. "
                "Use `sandbank workspace apply` or `sandbank diff`"
            )
        if not Path(source).is_dir():
            raise NotFound(
                f"the run began in {source}, which no longer exists. "
                "`sandbank diff` prints the work as a patch"
            )
        folder = Folder(Path(source), only_tracked=True)
        plan = await in_thread(self._plan, folder, force)
        if not dry_run:
            await uninterrupted(self._write(plan, folder))
        return plan.merged

    def _plan(self, folder: Folder, force: bool) -> Application:
        """Where the user's folder has an earlier state of the work, only the rest is merged."""
        store, start = self._work.store, self._work.start
        applied = Entry(FOLDER, self._delivered().get("applied", start.id))
        ours = folder.scan(store, [start, self._files, applied])
        reverted = {
            path: old
            for path, old, new in diff(store, start, applied)
            if not is_folder(new) and find(store, ours.tree, path) == old
        }
        outermost = {path: old for path, old in reverted.items() if not is_under(path, reverted)}
        plan = plan_application(store, with_entries(store, applied, outermost), ours, self._files)
        if not force:  # The agents may delete a file of their own that was applied earlier.
            users = (change for change in plan.changes if find(store, start, change.path))
            protect_uncommitted(store, folder.path, users)
        return plan

    async def _write(self, plan: Application, folder: Folder) -> None:
        work = self._work
        await plan.write(work.store, folder)
        await in_thread(self._note_delivered, "applied")
        if name := work.record.workspace:
            # Otherwise the next run would import these edits as the user's own.
            with contextlib.suppress(WorkspaceError):
                home = self._run_folder.parent.parent
                async with await open_workspace(name, home=home, create=False) as workspace:
                    await workspace._note_applied(
                        folder, work.store, work.start, self._files, plan.merged
                    )

    def _delivered(self) -> dict[str, str]:
        """The ids of the files that were last `applied`, and of those last `branched`."""
        try:
            return dict(json.loads((self._work.directory / _DELIVERED).read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    def _note_delivered(self, how: str) -> None:
        text = json.dumps(self._delivered() | {how: self._files.id})
        write_durably(self._work.directory / _DELIVERED, text)


def redacted_changes(
    work: TeamWork, old: Entry, new: Entry, redactor: Redactor
) -> tuple[Entry, Entry]:
    """The files that differ between two trees, before and after, without secrets. This blocks.

    A finished patch could not be redacted, because it splits up a secret that has several lines.
    """
    store = work.store
    paths = _shown(work, changed_files(store, old, new))

    def redacted(file: Entry) -> Entry:
        if (size := store.size(file.id)) > limits.MAX_MERGE_BYTES:
            content = f"[{size:,} bytes, which is too large to show: {file.id}]\n".encode()
        else:
            content, _ = redactor.redact_chunk(store.content(file.id), last=True, is_data=False)
        return Entry(file.mode, store.add(content))

    def side(tree: Entry) -> Entry:
        files = files_at(store, tree, paths)
        return with_entries(store, None, {redactor.redact(at): redacted(it) for at, it in files})

    return side(old), side(new)


def _shown(work: TeamWork, paths: Collection[str]) -> set[str]:
    """Those of `paths` that a patch may have."""
    return {*filter(can_be_tracked, paths)} - work.record.private_among(paths)


def patch_between(work: TeamWork, old: Entry, new: Entry) -> bytes:
    """In the format of `git diff --binary`, with paths from the top of the user's repository."""
    record, store = work.record, work.store
    if not (paths := _shown(work, changed_files(store, old, new))):
        return b""
    prefix = record.origin.prefix if record.origin else ""
    sides = [
        {prefix + path: file for path, file in files_at(store, at, paths)} for at in (old, new)
    ]
    with tempfile.TemporaryDirectory(prefix="tmp_patch_", dir=store.path) as scratch:
        git = Git.create(Path(scratch), LONG_TIMEOUT)
        commits = import_commits(git, store, sides, "A side of the patch")
        return git("diff-tree", "--patch", "--binary", "--find-renames", *commits)

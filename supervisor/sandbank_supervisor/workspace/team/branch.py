"""Turning a team's work into a branch of the user's repository.

The agents' git objects never enter that repository. Each of their commits is read in a scratch
repository, and made anew from its files by the user's git, as `git add` would: with the user's
line endings and LFS filter, but never with attributes that an agent wrote. A temporary index and
work tree keep `HEAD`, the real index and the user's files as they are.
"""

import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from .. import limits
from ..errors import AlreadyExists, WorkspaceError
from ..store.git import EMAIL, NAME, Git, GitError, null_terminated
from ..store.objects import FOLDER, Entry, Store
from ..store.trees import (
    changed_files,
    diff,
    files_at,
    files_of,
    is_folder,
    is_under,
    parents,
    with_entries,
)
from ..sync.commits import Commits, GitEntry, open_commits, read_refs, update_index
from ..sync.ignore import withheld
from ..sync.merge import merge
from ..sync.repositories import collapse_repositories
from .origin import Origin
from .work import Record

Edits = Mapping[str, Entry | None]
"""How a commit's files differ from the user's folder at the start. None is a deletion."""

_SANDBANK = {
    f"GIT_{role}_{part}": value
    for role in ("AUTHOR", "COMMITTER")
    for part, value in (("NAME", NAME), ("EMAIL", EMAIL))
}
_PERSON = re.compile(
    rb"(?m)^(author|committer) ([^<>\0-\x1f]{1,200}) <([^<>\0-\x1f]{0,200})> (\d{1,10} [+-]\d{4})$"
)
_PLAIN_INDEX = ("core.sparseCheckout", "index.sparse", "core.splitIndex", "core.safecrlf")


@dataclass(frozen=True)
class Branch:
    commits: int
    missing_edits: list[str]
    """The paths that the agents changed, but that no commit of the user's repository may have."""
    also_given: dict[str, str]
    """The paths that agents and checks had besides the branch's files, each with the reason."""
    is_squashed: bool
    """Whether the agents' commits could not be read, so that one commit has all of their work."""


@dataclass(frozen=True)
class _Commit:
    id: str
    parents: list[str]
    edits: Edits
    message: str
    identity: Mapping[str, str] = field(default_factory=dict)


def make_branch(store: Store, record: Record, work: Entry, name: str, run: str) -> Branch:
    """Make the branch `name`, whose tip has the files of `work`. This blocks."""
    if not (origin := record.origin):
        raise WorkspaceError(
            f"run {run} did not begin in a git repository, so there is nothing to branch from. "
            "Use `sandbank apply` or `sandbank diff`"
        )
    git, start = Git.of_user(Path(origin.top)), Entry(FOLDER, record.start)
    _check_name(git, name)
    if origin.commit and git.run("cat-file", "-e", origin.commit).returncode:
        raise WorkspaceError(
            f"{origin.top} no longer has the commit {origin.commit}, where run {run} began. "
            "Use `sandbank apply` or `sandbank diff`"
        )
    try:
        commits, is_squashed = _agents_commits(store, record, work), False
    except GitError:
        commits, is_squashed = [], True
    final = changed_files(store, start, with_entries(store, work, {".git": None}))
    if not (commits or final):
        raise WorkspaceError(f"the team changed nothing in run {run}, so no branch was made")
    with tempfile.TemporaryDirectory(prefix="tmp_branch_", dir=store.path) as scratch:
        builder = _Builder(git, store, record, origin, Path(scratch))
        first = builder.commit_users_edits(f"Uncommitted changes from before run {run}\n")
        made: dict[str, str | None] = {}
        tip = first
        for commit in commits:  # A parent that no agent made is the run's first commit.
            earlier = [made.get(parent, first) for parent in commit.parents] or [first]
            tree = builder.tree(commit.edits)
            tip = made[commit.id] = builder.commit(tree, earlier, commit.message, commit.identity)
        if (tree := builder.tree(final)) != builder.tree_of(tip) or not tip:
            what = "Uncommitted work" if commits else "Work"
            tip = builder.commit(tree, [tip], f"{what} of the agents in run {run}\n", {})
    git("update-ref", "-m", f"sandbank branch {run}", f"refs/heads/{name}", tip, "")
    count = git.text("rev-list", "--count", tip, *([f"^{origin.commit}"] if origin.commit else []))
    missing = collapse_repositories(sorted(final.keys() - record.committable(final)))
    return Branch(int(count), missing, _also_given(store, record, origin, work), is_squashed)


def _also_given(store: Store, record: Record, origin: Origin, work: Entry) -> dict[str, str]:
    found = {path: entry for path, _, entry in diff(store, None, work)}
    committed = record.committable([path for path in found if not is_folder(found[path])])
    empty = [path for path in found if is_folder(found[path]) and not store.children(found[path])]
    in_use = set().union(*map(parents, committed))
    # A folder of which nothing is committed stands for all of the included files in it.
    included = {
        next((folder for folder in parents(path) if folder not in in_use), path)
        for path in {*record.private} - {*origin.overlooked}
    }
    groups = {
        "an empty folder": record.committable(empty),
        "made by [prepare] before the agents began": record.rules.hidden,
        "listed under `include`": included,
        "has edits that git is told to overlook": origin.overlooked,
        "a nested repository, or a submodule with changes": {*origin.foreign} & {*origin.edited},
    }
    return dict(sorted((path, why) for why, paths in groups.items() for path in paths))


def _check_name(git: Git, name: str) -> None:
    ref = f"refs/heads/{name}"
    if name.startswith("-") or name == "HEAD" or git.run("check-ref-format", ref).returncode:
        raise WorkspaceError(f"{name!r} cannot be the name of a branch. Try a name like fix-login")
    if (
        git.text("rev-parse", "-q", "--verify", ref)
        or git.text("symbolic-ref", "-q", "HEAD") == ref
    ):
        raise AlreadyExists(f"the branch {name!r} already exists. Choose another name")


def _agents_commits(store: Store, record: Record, work: Entry) -> list[_Commit]:
    """The agents' commits, parents first. The last commit descends from all others."""
    repository, history = store.children(work).get(".git"), record.rules.history
    head, first = read_refs(store, repository).commit, record.first_commit
    if not (history and first and head) or head == first:
        return []
    with open_commits(store, repository, history.objects) as commits:
        listing = [
            "--reverse",
            "--topo-order",
            "--parents",
            f"--max-count={limits.MAX_COMMITS + 1}",
        ]
        rows = commits.git.text("rev-list", *listing, head, f"^{first}").splitlines()
        if len(rows) > limits.MAX_COMMITS:
            raise GitError("there are too many commits")
        start = Entry(FOLDER, record.start)
        return [
            _Commit(
                id_, parent_ids, _edits(store, commits, start, first, id_), *_details(commits, id_)
            )
            for id_, *parent_ids in map(str.split, rows)
        ]


def _edits(store: Store, commits: Commits, start: Entry, first: str, commit: str) -> Edits:
    """The commit's files, merged with the user's uncommitted edits, which it may lack."""
    before, after = commits.changes(first, commit)
    paths = [path for path in after if not any(map(withheld, path.split("/")))]
    base, theirs = (commits.to_store({at: side[at] for at in paths}) for side in (before, after))
    ours = with_entries(store, None, dict(files_at(store, start, paths)))
    merged = merge(store, base, ours, theirs, "sandbox")[0]
    return {**dict.fromkeys(paths), **dict(files_of(store, merged))}


def _details(commits: Commits, id_: str) -> tuple[str, dict[str, str]]:
    """The message, and the variables that give a new commit the same author and committer."""
    headers, _, message = commits.git("cat-file", "commit", id_).partition(b"\n\n")
    identity: dict[str, str] = {}
    for role, name, email, date in (map(os.fsdecode, row) for row in _PERSON.findall(headers)):
        values = {"NAME": name.strip(" .,:;\"'\\") or NAME, "EMAIL": email, "DATE": f"@{date}"}
        identity |= {f"GIT_{role.upper()}_{part}": value for part, value in values.items()}
    return os.fsdecode(message.replace(b"\0", b"")), identity


class _Builder:
    """Writes trees and commits into the user's repository, through an index of its own."""

    def __init__(
        self, git: Git, store: Store, record: Record, origin: Origin, scratch: Path
    ) -> None:
        self._store, self._origin, self._scratch = store, origin, scratch
        self._start, self._record = Entry(FOLDER, record.start), record
        self._work_tree, self._index = scratch / "tree", scratch / "index"
        self._work_tree.mkdir()
        settings = tuple(word for name in _PLAIN_INDEX for word in ("-c", f"{name}=false"))
        (empty := scratch / "empty").mkdir()
        settings += _filters_in_empty_folder(git)
        self._git = replace(git, folder=self._work_tree, options=git.options + settings).with_env(
            GIT_DIR=git.text("rev-parse", "--absolute-git-dir"),
            GIT_WORK_TREE=self._work_tree,
            GIT_INDEX_FILE=self._index,
            SANDBANK_EMPTY_FOLDER=empty,
        )
        self._staged: Edits = {}
        self._git("read-tree", origin.commit or "--empty")

    def commit_users_edits(self, message: str) -> str | None:
        """Commit the user's uncommitted edits, if any. Returns the commit that agents build on."""
        commit, before = self._origin.commit, self._git.text("write-tree")
        self._stage({path: self._at_start(path) for path in self._record.uncommitted})
        if (tree := self._git.text("write-tree")) == before:
            return commit
        known = re.match(
            r"(.*) <(.*)>", os.fsdecode(self._git.run("var", "GIT_AUTHOR_IDENT").stdout)
        )
        author = {"GIT_AUTHOR_NAME": known[1], "GIT_AUTHOR_EMAIL": known[2]} if known else {}
        return self.commit(tree, [commit], message, author)

    def tree(self, edits: Edits) -> str:
        attributes = {path: edits[path] for path in edits if _is_attributes(path)}
        wanted = {path: edits[path] for path in edits.keys() - attributes.keys()}
        undone = {path: self._at_start(path) for path in self._staged.keys() - wanted.keys()}
        self._stage(undone | dict(wanted.items() - self._staged.items()))
        self._staged = wanted
        tree = self._git.text("write-tree")
        if not attributes:
            return tree
        # Git must not obey an agent's attributes, so they go into a throwaway copy of the index.
        git = self._git.with_env(GIT_INDEX_FILE=shutil.copy(self._index, self._scratch / "copy"))
        files = {
            path: entry and GitEntry(entry.mode, self._write_as_it_is(entry))
            for path, entry in self._in_repository(attributes).items()
        }
        update_index(git, files, hash_length=len(tree))
        return git.text("write-tree")

    def tree_of(self, commit: str | None) -> str | None:
        return commit and self._git.text("rev-parse", f"{commit}^{{tree}}")

    def commit(
        self, tree: str, parent_ids: list[str | None], message: str, identity: Mapping[str, str]
    ) -> str:
        options = [
            word for parent in dict.fromkeys(parent_ids) if parent for word in ("-p", parent)
        ]
        git = self._git.with_env(**{**_SANDBANK, **identity})
        made = git("commit-tree", "--no-gpg-sign", *options, tree, input=os.fsencode(message))
        return made.decode().strip()

    def _stage(self, edits: Edits) -> None:
        files = self._in_repository(edits)
        if removed := [path for path, entry in files.items() if not entry]:
            self._git(
                "update-index", "-z", "--force-remove", "--stdin", input=null_terminated(removed)
            )
        if added := {path: entry for path, entry in files.items() if entry}:
            paths = [path for path in added if not is_under(path, added)]  # Never through a link.
            for path in paths:
                self._store.write_out(added[path], self._work_tree / path)
            self._git(
                "update-index", "-z", "--add", "--replace", "--stdin", input=null_terminated(paths)
            )
            shutil.rmtree(self._work_tree)
            self._work_tree.mkdir()

    def _in_repository(self, edits: Edits) -> dict[str, Entry | None]:
        """The edits that belong in a commit, by their path from the top of the repository."""
        return {self._origin.prefix + path: edits[path] for path in self._record.committable(edits)}

    def _at_start(self, path: str) -> Entry | None:
        return dict(files_at(self._store, self._start, [path])).get(path)

    def _write_as_it_is(self, entry: Entry) -> str:
        return self._git.text("hash-object", "-w", "--stdin", input=self._store.content(entry.id))


def _filters_in_empty_folder(git: Git) -> tuple[str, ...]:
    """Options that keep the user's filters out of the work tree, where the agents' files are.

    A filter such as `python -m nbstripout` would run a module that it finds there. Git LFS runs
    nothing from the work tree, and needs to look at the files.
    """
    commands = git.settings(r"^filter\..+\.(clean|process)$")
    return tuple(
        word
        for name, command in commands.items()
        if command and not name.startswith("filter.lfs.")
        for word in ("-c", f'{name}=cd "$SANDBANK_EMPTY_FOLDER" || exit; {command}')
    )


def _is_attributes(path: str) -> bool:
    return path.rpartition("/")[2].lower() == ".gitattributes"

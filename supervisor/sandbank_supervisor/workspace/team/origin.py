"""Where a run begins in the user's repository, and the `.git` that its agents start with."""

import os
import shutil
import tempfile
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from ..store.git import EMAIL, LONG_TIMEOUT, NAME, Git, GitError, null_terminated, quoted
from ..store.objects import FILE, Entry, Store
from ..store.trees import files_of, is_under, parents, with_entries
from ..sync.commits import SUBMODULE, GitEntry
from ..sync.ignore import is_key_file
from ..sync.repositories import SharedHistory, can_be_tracked, plain_index
from ..sync.snapshot import Snapshot
from ..sync.user_folder import Repository, UserFolder, committed_files, find_repository, uncommitted


@dataclass
class Origin:
    """The user's repository as the run found it. Paths are relative to the team's folder."""

    top: str
    prefix: str
    commit: str | None
    """None in a repository that has no commit yet."""
    branch: str
    edited: list[str]
    """The files and `foreign` folders that may differ from that commit. All others are the same."""
    untracked: list[str]
    """The files among `edited` that the commit does not have at all."""
    foreign: list[str]
    """The submodules and nested repositories, whose files belong in no commit of this one."""
    overlooked: list[str]
    """The edited files that are marked `skip-worktree` or `assume-unchanged`. Users keep local
    settings out of their commits in this way."""


@dataclass(frozen=True)
class StartingPoint:
    """What agents start with: a `.git`, the commit that it has checked out, and its history."""

    repository: Entry
    commit: str
    history: SharedHistory


def read_origin(store: Store, user: UserFolder, snapshot: Snapshot) -> Origin | None:
    """Call this right after the snapshot. Returns None if git finds no usable repository."""
    if not (repository := user.repository) or repository.refusal:
        return None
    git = Git.of_user(user.path)
    commit = git.text("rev-parse", "--quiet", "--verify", "HEAD^{commit}") or None
    branch = git.text("symbolic-ref", "--quiet", "HEAD") or "refs/heads/main"
    committed = committed_files(git, commit) if commit else {}
    submodules = {path for path, file in committed.items() if file.mode == SUBMODULE}
    nested = user.nested - submodules - set().union(*map(parents, committed))
    foreign = submodules | nested
    files = dict(files_of(store, snapshot.tree))
    overlooked = _overlooked(git, store, files, committed)
    edited = files.keys() - committed.keys() | nested | overlooked
    if commit:  # Unlike `git diff` and `git status`, this never writes the index.
        listing = ["-z", "--name-only", "--relative", "--ignore-submodules", commit]
        edited.update(git.fields("diff-index", *listing))
        edited.update(_changed_submodules(git, commit, submodules))
    # A file that was withheld is not deleted, but one that was untracked and then ignored is.
    unseen = {item.path for item in snapshot.left_out if item.reason != "ignored"}
    closed = unseen | foreign
    edited = {path for path in edited - unseen if not is_under(path, closed)}
    paths = map(sorted, (edited, edited - committed.keys() - foreign, foreign, overlooked))
    return Origin(str(repository.top), repository.prefix, commit, branch, *paths)


def _changed_submodules(git: Git, commit: str, submodules: Collection[str]) -> Collection[str]:
    """Those that have edits, or are not at the commit that `commit` records for them."""
    listing = ["-z", "--name-only", "--relative", "--ignore-submodules=none", commit, "--"]
    git = git.with_env(GIT_OPTIONAL_LOCKS="0", GIT_LITERAL_PATHSPECS="1")
    try:
        return git.fields("diff-index", *listing, *submodules) if submodules else ()
    except GitError:  # A damaged submodule must not stop the run.
        return submodules


def _overlooked(
    git: Git, store: Store, files: Mapping[str, Entry], committed: Mapping[str, GitEntry]
) -> set[str]:
    """The files that differ from their commit, although git has been told not to look at them."""
    rows = git.fields("ls-files", "-z", "-v")  # "S" is skip-worktree, lower case assume-unchanged.
    marked = {row[2:] for row in rows if row[0] == "S" or row[0].islower()}
    marked &= files.keys() & committed.keys()
    return uncommitted(git, store, {path: files[path] for path in marked}, committed)


def why_history_is_private(folder: Path, commit: str = "HEAD") -> str | None:
    """The reason not to show agents the history of the repository at `folder`, if there is one."""
    repository = find_repository(folder)
    if not repository or repository.refusal:
        return None
    if not (found := Git.of_user(folder).text("rev-parse", "--quiet", "--verify", commit)):
        return None
    with tempfile.TemporaryDirectory() as scratch:
        git = _borrowing(Git.create(Path(scratch), LONG_TIMEOUT), repository)
        every_new_file = ["-z", "-c", "--format=", "--name-only", "--no-renames", "--diff-filter=A"]
        try:
            paths = {path.lstrip("\n") for path in git.fields("log", *every_new_file, found)}
        except GitError:
            return None  # A history that cannot be read cannot be shared either.
    key_file = min(filter(is_key_file, paths), default=None)
    return key_file and f"its history holds the key file {key_file!r}"


def check_out_history(
    path: Path, store: Store, user: UserFolder, origin: Origin, snapshot: Snapshot
) -> StartingPoint:
    """Copy the history of the user's `HEAD`, and nothing else, into a new repository at `path`."""
    assert user.repository and origin.commit
    git, users_git = Git.create(path, LONG_TIMEOUT), Git.of_user(user.path)
    pack = ["--revs", "--quiet", "--delta-base-offset", f"{path}/objects/pack/pack"]
    _borrowing(git, user.repository)("pack-objects", *pack, input=f"{origin.commit}\n".encode())
    git("read-tree", origin.commit)
    # In the sandbox, git must not show a withheld file as deleted, or an LFS file as edited.
    committed = committed_files(git, origin.commit)
    given = {path for path, _ in files_of(store, snapshot.tree)}
    hidden = committed.keys() - given - {*origin.edited, *origin.foreign}
    hidden.update(origin.overlooked)
    filters = users_git.fields(
        "check-attr", "-z", "--stdin", "filter", input=null_terminated(committed)
    )
    hidden.update(
        file
        for file, driver in zip(filters[::3], filters[2::3], strict=True)
        if driver not in ("unspecified", "unset")
    )
    skip = ["update-index", "-z", "--skip-worktree", "--stdin"]
    git.with_env(GIT_WORK_TREE=path)(*skip, input=null_terminated(hidden))
    converts = users_git.text("config", "core.autocrlf").lower() in ("true", "input")
    history = SharedHistory(str(path / "objects"), "convert" if converts else "")
    return StartingPoint(_stored(path, store, origin.branch, origin.commit), origin.commit, history)


def check_out_files(
    path: Path, store: Store, tree: Entry, branch: str, private: Collection[str]
) -> StartingPoint:
    """Make a repository at `path` with one commit, which has `tree` without the `private` files."""
    shutil.rmtree(path, ignore_errors=True)  # It may hold a part of the user's history.
    git = Git.create(path, LONG_TIMEOUT)
    files = {file: entry for file, entry in files_of(store, tree) if file not in private}
    [commit] = import_commits(git, store, [files], "The files that the agents were given")
    git("read-tree", commit)
    history = SharedHistory(str(path / "objects"), "keep")
    return StartingPoint(_stored(path, store, branch, commit), commit, history)


def import_commits(
    git: Git, store: Store, trees: Iterable[Mapping[str, Entry]], message: str
) -> list[str]:
    """Make a commit without parents of each set of stored files, and return their ids."""
    with tempfile.TemporaryFile(dir=git.folder) as stream:
        for number, files in enumerate(trees, 1):
            stream.write(
                f"commit refs/heads/{number}\nmark :{number}\n"
                f"committer {NAME} <{EMAIL}> {int(time.time())} +0000\n"
                f"data <<END\n{message}\nEND\n".encode()
            )
            for path in filter(can_be_tracked, files):
                mode, id_ = files[path]
                stream.write(os.fsencode(f"M {mode} inline {quoted(path)}\n"))
                stream.write(b"data %d\n" % store.size(id_))
                stream.writelines(store.read(id_))
            stream.write(b"\n\n" if files else b"\n")
            stream.write(b"get-mark :%d\n" % number)
        stream.seek(0)
        return git("fast-import", "--quiet", "--depth=0", input=stream).decode().split()


def _borrowing(git: Git, repository: Repository) -> Git:
    """Our git with the user's objects, so that it writes nothing there and fetches nothing."""
    if (shallow := repository.data / "shallow").is_file():
        shutil.copyfile(shallow, git.folder / "shallow")
    return git.with_env(GIT_ALTERNATE_OBJECT_DIRECTORIES=quoted(repository.data / "objects"))


def _stored(path: Path, store: Store, branch: str, commit: str) -> Entry:
    """A `.git` with the index of the repository at `path`, and no objects of its own."""
    contents = {
        "HEAD": os.fsencode(f"ref: {branch}\n"),
        branch: f"{commit}\n".encode(),
        "index": plain_index((path / "index").read_bytes()),
        "shallow": (path / "shallow").read_bytes() if (path / "shallow").exists() else None,
    }
    files = {name: Entry(FILE, store.add(content)) for name, content in contents.items() if content}
    return with_entries(store, None, {**files, "objects": store.add_folder({})})

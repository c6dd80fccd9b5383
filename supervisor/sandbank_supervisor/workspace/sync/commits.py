"""Reading the commits in a stored `.git`, and merging two versions of one.

Git runs here on a scratch repository that has our own configuration and only the objects of the
stored `.git`. It reads those as it reads whatever it fetches, and obeys nothing in them.
"""

import contextlib
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from .. import limits
from ..store.git import Git, GitError, null_terminated, quoted
from ..store.objects import FILE, Entry, Store
from ..store.trees import files_of, find, is_under, with_entries
from .repositories import is_history, plain_index

SUBMODULE = "160000"
EMPTY_TREE = "4b825dc642cb6eb9a060e54bf8d69288fbee4904"

MergeTrees = Callable[[Entry, Entry, Entry], Entry]
"""Merges the stored trees base, ours and theirs."""


class GitEntry(NamedTuple):
    """A file in one of git's trees. An `Entry` is a file in our store."""

    mode: str
    id: str


GitFiles = Mapping[str, GitEntry | None]
"""Files by their path. None means that the file is absent."""


@dataclass(frozen=True)
class Refs:
    targets: Mapping[str, str]
    """The commit of each branch and tag, and of `HEAD` if that is detached."""
    current: str
    """The branch that is checked out, or `HEAD`."""

    @property
    def commit(self) -> str | None:
        return self.targets.get(self.current)


def read_refs(store: Store, repository: Entry | None) -> Refs:
    """The refs of a stored `.git`. Malformed refs are skipped, as git skips them."""
    parts = store.children(repository)

    def text(entry: Entry | None) -> str:
        is_usable = entry and store.size(entry.id) <= limits.MAX_SANITIZED_BYTES
        return store.content(entry.id).decode(errors="replace") if entry and is_usable else ""

    packed = re.findall(r"(?m)^([0-9a-f]{40}) (refs/\S+)$", text(parts.get("packed-refs")))
    targets = {name: id_ for id_, name in packed if is_history(f"/{name}", FILE)}
    head = text(parts.get("HEAD")).strip()
    loose = {
        path: text(entry).strip() for path, entry in files_of(store, parts.get("refs"), "refs")
    }
    for name, id_ in (loose | {"HEAD": head}).items():
        if re.fullmatch(r"[0-9a-f]{40}", id_):
            targets[name] = id_
    branch = head.removeprefix("ref: ")
    is_branch = branch.startswith("refs/heads/") and is_history(f"/{branch}", FILE)
    return Refs(targets, branch if is_branch else "HEAD")


class Commits:
    """A scratch repository. Its methods block, and raise GitError if an object is damaged."""

    def __init__(self, store: Store, path: Path) -> None:
        self.git = Git.create(path)
        self._store, self._path = store, path
        self._imported: dict[str, str] = {}

    def changes(self, old: str, new: str) -> tuple[GitFiles, GitFiles]:
        """The files that differ between two commits, as each of the two has them."""
        fields = self.git.fields("diff-tree", "-r", "-z", "--no-renames", old, new)
        limits.check_total("a commit", len(fields) // 2, 0)
        before, after = {}, {}
        for line, path in zip(fields[::2], fields[1::2], strict=True):
            old_mode, new_mode, old_id, new_id, status = line.removeprefix(":").split()
            before[path] = None if status == "A" else GitEntry(old_mode, old_id)
            after[path] = None if status == "D" else GitEntry(new_mode, new_id)
        return before, after

    def staged(self, index: Entry) -> GitFiles:
        """The files that a stored index lists."""
        (self._path / "index").write_bytes(self._store.content(index.id))
        rows = (row.partition("\t") for row in self.git.fields("ls-files", "-z", "--stage"))
        return {path: GitEntry(*details.split()[:2]) for details, _, path in rows}

    def to_store(self, files: GitFiles) -> Entry:
        """A stored tree of just these files, without submodules."""
        wanted = {path: file for path, file in files.items() if file and file.mode != SUBMODULE}
        self._import({file.id for file in wanted.values()} - self._imported.keys())
        entries = {path: Entry(file.mode, self._imported[file.id]) for path, file in wanted.items()}
        return with_entries(self._store, None, entries)

    def from_store(self, files: Mapping[str, Entry]) -> dict[str, GitEntry]:
        """Add stored files to this repository."""
        with tempfile.TemporaryDirectory(dir=self._path) as scratch:
            for id_ in {entry.id for entry in files.values()}:
                self._store.write_out(Entry(FILE, id_), Path(scratch, id_))
            copies = [Path(scratch, entry.id) for entry in files.values()]
            ids = self.git.hash_files(copies, "-w", "--no-filters")
        pairs = zip(files.items(), ids, strict=True)
        return {path: GitEntry(entry.mode, id_) for (path, entry), id_ in pairs}

    def combine(self, ours: str, theirs: str, message: str, merge_trees: MergeTrees) -> str:
        """Merge two commits. A merge commit is made only if neither contains the other."""
        base = self.git.text("merge-base", ours, theirs) or EMPTY_TREE
        if base in (ours, theirs):
            return theirs if base == ours else ours
        our_files = self.changes(base, ours)[1]
        base_files, their_files = self.changes(base, theirs)
        result = {path: file for path, file in their_files.items() if path not in our_files}
        both = [path for path, file in their_files.items() if our_files.get(path, file) != file]
        sides = (base_files, our_files, their_files)
        merged = merge_trees(
            *(self.to_store({path: side[path] for path in both}) for side in sides)
        )
        result |= self.from_store(dict(files_of(self._store, merged)))
        self.git("read-tree", ours)
        update_index(self.git, result)
        tree = self.git.text("write-tree")
        return self.git.text("commit-tree", "-p", ours, "-p", theirs, "-m", message, tree)

    def moved_index(self, index: Entry | None, old: str | None, new: str) -> Entry:
        """The index after its branch has moved from `old` to `new`. What was staged stays so."""
        file = self._path / "index"
        if index:
            file.write_bytes(self._store.content(index.id))
            update_index(self.git, self.changes(old or EMPTY_TREE, new)[1])
        else:
            self.git("read-tree", new)
        if not (content := plain_index(file.read_bytes())):
            raise GitError("a commit has a path that git would not check out")
        return Entry(FILE, self._store.add(content))

    def loose_objects(self) -> dict[str, Entry]:
        """Stores the objects that were made here, and returns them by their path in a `.git`."""
        return {
            str(file.relative_to(self._path)): Entry(FILE, self._store.add(file.read_bytes()))
            for file in self._path.glob("objects/??/*")
        }

    def _import(self, ids: Iterable[str]) -> None:
        if not (request := "".join(f"{id_}\n" for id_ in ids).encode()):
            return
        listing = self.git.text("cat-file", "--batch-check", input=request).splitlines()
        if any(line.split()[1] != "blob" for line in listing):
            raise GitError("a commit names a file that is missing")
        limits.check_total("a commit", len(listing), sum(int(line.split()[2]) for line in listing))
        with tempfile.TemporaryFile(dir=self._path) as contents:
            self.git("cat-file", "--batch", input=request, output=contents)
            contents.seek(0)
            while header := contents.readline():
                id_, _, size = header.decode().split()
                self._imported[id_] = self._store.add_from(contents, int(size))
                contents.read(1)


@contextlib.contextmanager
def open_commits(store: Store, repository: Entry | None, history: str | None) -> Iterator[Commits]:
    """The commits of a stored `.git`, and those in the folder `history` that it borrows."""
    with tempfile.TemporaryDirectory(prefix="tmp_commits_", dir=store.path) as scratch:
        commits, parts = Commits(store, Path(scratch)), store.children(repository)
        Path(scratch, "borrowed").mkdir()
        for path, entry in files_of(store, parts.get("objects"), "borrowed"):
            store.write_out(entry, Path(scratch, path))
        if shallow := parts.get("shallow"):
            store.write_out(shallow, Path(scratch, "shallow"))
        sources = filter(None, [f"{scratch}/borrowed", history])
        Path(scratch, "objects/info/alternates").write_text("\n".join(map(quoted, sources)) + "\n")
        yield commits


def update_index(git: Git, files: GitFiles, hash_length: int = 40) -> None:
    absent = GitEntry("0", "0" * hash_length)
    removals_first = sorted(files.items(), key=lambda item: item[1] is not None)
    lines = (f"{' '.join(file or absent)}\t{path}" for path, file in removals_first)
    git("update-index", "-z", "--index-info", input=null_terminated(lines))


@dataclass(frozen=True)
class RepositoryMerge:
    """Merges two versions of a `.git` as `git pull` would, without touching the files around it.

    Objects add up. A branch that both sides have moved gets a merge commit, and the index follows
    the branch that is checked out.
    """

    store: Store
    merge_trees: MergeTrees
    label: str
    """Whose commits are being merged, for the message of a merge commit."""
    history: str | None
    keeps_branch: bool
    """Whether our side must stay on the branch that it has checked out."""

    def nested(self, base: Entry | None, ours: Entry, theirs: Entry) -> Entry:
        """Merge a nested repository: each of their branches joins ours of the same name."""
        old, our, their = (read_refs(self.store, side) for side in (base, ours, theirs))
        if self.keeps_branch and not base:
            return ours  # The user's repository was never given to the agent.
        if ours == base and (our.current == their.current or not self.keeps_branch):
            return theirs
        is_untouched = (our.current, our.commit) == (old.current, old.commit)
        current = their.current if is_untouched and not self.keeps_branch else our.current
        return self._merge(base, ours, theirs, old.targets, their.targets, current)

    def top(self, base: Entry | None, ours: Entry, theirs: Entry) -> Entry:
        """Merge the top repository: the commit that they have checked out joins our branch."""
        old, our, their = (read_refs(self.store, side) for side in (base, ours, theirs))
        targets = {name: id_ for name, id_ in their.targets.items() if name != "HEAD"}
        targets.pop(our.current, None)
        if their.commit and their.commit != old.commit:
            targets[our.current] = their.commit
        # Without a base, our branch can only move forward, even if they have reset theirs.
        bases = {name: id_ for name, id_ in old.targets.items() if name != our.current}
        return self._merge(base, ours, theirs, bases, targets, our.current)

    def _merge(
        self,
        base: Entry | None,
        ours: Entry,
        theirs: Entry,
        old_targets: Mapping[str, str],
        their_targets: Mapping[str, str],
        current: str,
    ) -> Entry:
        store = self.store
        our, their = read_refs(store, ours), read_refs(store, theirs)
        merged = self._with_their_objects(ours, theirs)
        targets, parts = dict(our.targets), dict[str, Entry]()
        with contextlib.ExitStack() as stack:
            opened: list[Commits] = []

            def commits() -> Commits:
                if not opened:
                    opened.append(stack.enter_context(open_commits(store, merged, self.history)))
                return opened[0]

            for name, id_ in their_targets.items():
                mine, old = targets.get(name), old_targets.get(name)
                if id_ in (mine, old) or (name == "HEAD" and current != "HEAD"):
                    continue
                if not mine or mine == old:
                    targets[name] = id_
                elif name == "HEAD" or name.startswith("refs/heads/"):
                    message = f"Merge the work of {self.label}"
                    targets[name] = commits().combine(mine, id_, message, self.merge_trees)
            commit = targets.get(current)
            base_index, our_index, their_index = (
                store.children(side).get("index") for side in (base, ours, theirs)
            )
            if their_index and our_index == base_index and commit == their.commit:
                parts["index"] = their_index
            elif commit and commit != our.commit:
                parts["index"] = commits().moved_index(our_index, our.commit, commit)
            parts |= opened[0].loose_objects() if opened else {}
        lines = {name: id_ for name, id_ in targets.items() if id_ != our.targets.get(name)}
        if current != our.current:
            lines["HEAD"] = targets.get("HEAD", "") if current == "HEAD" else f"ref: {current}"
        parts |= {
            name: Entry(FILE, store.add(f"{line}\n".encode())) for name, line in lines.items()
        }
        if any(is_under(name, targets) for name in targets):
            raise GitError("one side has a branch where the other has a folder of branches")
        return with_entries(store, merged, parts)

    def _with_their_objects(self, ours: Entry, theirs: Entry) -> Entry:
        store = self.store
        objects = files_of(store, store.children(theirs).get("objects"), "objects")
        missing = {path: entry for path, entry in objects if not find(store, ours, path)}
        ends = [store.children(side).get("shallow") for side in (ours, theirs)]
        if ends[1] and ends[0] != ends[1]:
            lines = {line for end in ends if end for line in store.content(end.id).splitlines(True)}
            missing["shallow"] = Entry(FILE, store.add(b"".join(sorted(lines))))
        return with_entries(store, ours, missing)

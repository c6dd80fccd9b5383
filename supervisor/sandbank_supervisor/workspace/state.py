"""A workspace's files at one revision, and the paths that name them.

Git's trees do not record versions, sizes or times, so a second tree, the index, does. It has a
folder for each folder. The file `rows` in it describes each name, and the folder `-NAME` is the
index of the folder `NAME`. Inside this package, paths have no leading slash.
"""

import json
import os
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from . import limits
from .errors import InvalidPath, NotFound
from .store.objects import EXECUTABLE, FILE, FOLDER, LINK, Entry, Store
from .store.trees import find, is_folder, join, parents, with_entries
from .sync.ignore import withheld

ROOTS = ("files", "memory", ".artifacts", ".runs")


Rows = dict[str, tuple[int, int, float]]


@dataclass(frozen=True)
class Stat:
    path: str
    kind: Literal["file", "folder", "link"]
    size: int
    version: int  # The revision that last changed it, or anything in it.
    modified: float
    executable: bool


class Edit(NamedTuple):
    """A new tree, and the paths whose version rises even if their content is the same."""

    tree: Entry
    written: Collection[str] = ()


@dataclass(frozen=True)
class State:
    store: Store
    tree: Entry
    index: Entry

    def find(self, path: str) -> Entry | None:
        return find(self.store, self.tree, path) if path else self.tree

    def need(self, path: str) -> Entry:
        if not (entry := self.find(path)):
            raise NotFound(f"{shown(path)} does not exist")
        return entry

    def folder(self, path: str) -> Entry:
        """The folder at `path`, or an empty folder if the path does not exist."""
        entry = self.find(path)
        if entry and entry.mode != FOLDER:
            raise InvalidPath(f"{shown(path)} is not a folder")
        return entry or self.store.add_folder({})

    def put(self, path: str, entry: Entry) -> Entry:
        """The tree with `entry` at `path`. No link on the way is followed."""
        for parent in parents(path):
            if (found := self.find(parent)) and found.mode != FOLDER:
                raise InvalidPath(f"{shown(parent)} is not a folder")
        return with_entries(self.store, self.tree, {path: entry})

    def version(self, path: str) -> int:
        """The version of the file or folder, or 0 if the path does not exist."""
        return self.stat(path).version if self.find(path) else 0

    def stat(self, path: str) -> Stat:
        entry = self.need(path)
        folder, _, name = path.rpartition("/")
        rows = self._rows(self._index_of(folder))
        return _stat(path, entry, *(rows[name] if path else max(rows.values())))

    def walk(self, path: str, recursive: bool) -> Iterator[Stat]:
        """What is in the folder, by name, with each folder before what it holds."""
        self.need(path)
        children = self.store.children(self.folder(path))
        rows = self._rows(self._index_of(path))
        for name, entry in sorted(children.items()):
            yield _stat(join(path, name), entry, *rows[name])
            if recursive and entry.mode == FOLDER:
                yield from self.walk(join(path, name), True)

    def after(self, edit: Edit, version: int) -> "State":
        """The state after `edit`, in which every path that changed has the given `version`."""
        store, now = self.store, time.time()
        written = {*edit.written, *(parent for path in edit.written for parent in parents(path))}

        def visit(path: str, old: Entry | None, new: Entry, index: Entry | None) -> Entry:
            before, old_rows, inner = store.children(old), self._rows(index), store.children(index)
            rows: Rows = {}
            folders = {}
            for name, entry in store.children(new).items():
                key = f"-{name}"
                if entry == before.get(name) and join(path, name) not in written:
                    rows[name] = old_rows[name]
                    if is_folder(entry):
                        folders[key] = inner[key]
                elif entry.mode == FOLDER:
                    rows[name] = version, 0, now
                    folders[key] = visit(join(path, name), before.get(name), entry, inner.get(key))
                else:
                    rows[name] = version, store.size(entry.id), now
            listing = Entry(FILE, store.add(json.dumps(rows).encode()))
            return store.add_folder({"rows": listing, **folders})

        return State(store, edit.tree, visit("", self.tree, edit.tree, self.index))

    def _index_of(self, folder: str) -> Entry | None:
        inner = "/".join(f"-{name}" for name in folder.split("/"))
        return find(self.store, self.index, inner) if folder else self.index

    def _rows(self, index: Entry | None) -> Rows:
        listing = self.store.children(index).get("rows")
        rows: Rows = json.loads(self.store.content(listing.id)) if listing else {}
        return rows


def _stat(path: str, entry: Entry, version: int, size: int, modified: float) -> Stat:
    kind: Literal["file", "folder", "link"]
    kind = "folder" if entry.mode == FOLDER else "link" if entry.mode == LINK else "file"
    return Stat(f"/{path}", kind, size, version, modified, entry.mode == EXECUTABLE)


def parse(path: str) -> str:
    """The plain form of `path`, which is empty for `/`."""
    names = [name for name in path.split("/") if name not in ("", ".")]
    if problem := _problem(names):
        raise InvalidPath(f"{path[:300]!r} {problem}")
    return os.fsdecode(os.fsencode("/".join(names)))


def parse_inner(path: str) -> str:
    """As `parse`, for a path that is to be written, moved or removed."""
    if "/" not in (plain := _writable(path)):
        raise InvalidPath(
            f"{path!r} is one of the workspace's fixed folders. Name a path inside it"
        )
    return plain


def parse_subtree(path: str) -> str:
    """As `parse`, for a folder that is copied out and merged back."""
    if not (plain := _writable(path)):
        raise InvalidPath("the whole workspace cannot be merged. Name a folder such as /files")
    return plain


def shown(path: str) -> str:
    return repr(f"/{path}")


def _writable(path: str) -> str:
    for name in filter(withheld, path.split("/")):
        raise InvalidPath(
            f"{path[:300]!r} cannot be written, because {name!r} is never copied to agents"
        )
    return parse(path)


def _problem(names: list[str]) -> str | None:
    if names and names[0] not in ROOTS:
        return "is not under " + ", ".join(f"/{root}" for root in ROOTS)
    if len(names) > limits.MAX_DEPTH + 2:  # The root and the file's own name do not count.
        return f"is more than {limits.MAX_DEPTH} folders deep"
    for name in names:
        try:
            size = len(os.fsencode(name))
        except UnicodeError:
            return "is not valid Unicode"
        if name == ".." or "\0" in name:
            return "has '..' or a NUL in it"
        if size > limits.MAX_NAME_BYTES:
            return f"has a name of more than {limits.MAX_NAME_BYTES} bytes"
    return None

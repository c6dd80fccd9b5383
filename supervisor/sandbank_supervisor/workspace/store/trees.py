"""Comparing and editing stored trees. Equal subtrees are skipped without being read."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeGuard

from .objects import FOLDER, Entry, Store


class Change(NamedTuple):
    """A path before and after, where `None` is absent. A folder's contents change separately."""

    path: str
    old: Entry | None
    new: Entry | None


def is_folder(entry: Entry | None) -> TypeGuard[Entry]:
    return entry is not None and entry.mode == FOLDER


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def parents(path: str) -> list[str]:
    return [path[:end] for end, character in enumerate(path) if character == "/"]


def is_under(path: str, folders: Collection[str]) -> bool:
    return any(parent in folders for parent in parents(path))


def diff(store: Store, old: Entry | None, new: Entry | None, path: str = "") -> Iterator[Change]:
    """The changes from `old` to `new`, in an order in which they can be applied."""
    if old == new:
        return
    if FOLDER not in (old and old.mode, new and new.mode):
        yield Change(path, old, new)
    elif old and new and old.mode != new.mode:
        yield from diff(store, old, None, path)
        yield from diff(store, None, new, path)
    else:
        if path and not old:
            yield Change(path, None, new)
        before, after = store.children(old), store.children(new)
        # If the file system ignores case, `README` must be removed before `readme` is added.
        for name in (*sorted(before.keys() - after.keys()), *after):
            yield from diff(store, before.get(name), after.get(name), join(path, name))
        if path and not new:
            yield Change(path, old, None)


def changed_files(store: Store, old: Entry, new: Entry) -> dict[str, Entry | None]:
    """The files and links that differ, as `new` has them."""
    return {
        path: after
        for path, before, after in diff(store, old, new)
        if not (is_folder(before) or is_folder(after))
    }


def new_objects(store: Store, old: Entry | None, new: Entry) -> Iterator[str]:
    """The ids in `new`, except those that `old` has at the same path."""
    if old != new:
        yield new.id
        before = store.children(old)
        for name, entry in store.children(new).items():
            yield from new_objects(store, before.get(name), entry)


def files_of(store: Store, tree: Entry | None, path: str = "") -> Iterator[tuple[str, Entry]]:
    """Every file and link in `tree`, whose own path is `path`."""
    for name, entry in store.children(tree).items():
        if entry.mode == FOLDER:
            yield from files_of(store, entry, join(path, name))
        else:
            yield join(path, name), entry


def files_at(store: Store, tree: Entry, paths: Iterable[str]) -> Iterator[tuple[str, Entry]]:
    """The files and links that `tree` has at these paths."""
    for path in paths:
        if (entry := find(store, tree, path)) and entry.mode != FOLDER:
            yield path, entry


def copy_tree(source: Store, target: Store, tree: Entry) -> None:
    """Copy between stores. Contents come first, so any folder that `target` has is complete."""
    if not target.has(tree.id):
        for entry in source.children(tree).values():
            copy_tree(source, target, entry)
        target.add_copy(source, tree.id)


def find(store: Store, tree: Entry, path: str) -> Entry | None:
    entry: Entry | None = tree
    for name in path.split("/"):
        entry = store.children(entry).get(name)
    return entry


def with_entries(store: Store, tree: Entry | None, entries: Mapping[str, Entry | None]) -> Entry:
    """`tree` with each entry put at its path, and folders made on the way. `None` removes."""
    children = dict(store.children(tree))
    deeper: dict[str, dict[str, Entry | None]] = {}
    for path, entry in entries.items():
        name, slash, rest = path.partition("/")
        if slash:
            deeper.setdefault(name, {})[rest] = entry
        elif entry:
            children[name] = entry
        else:
            children.pop(name, None)
    for name, inside in deeper.items():
        children[name] = with_entries(store, children.get(name), inside)
    return store.add_folder(children)

"""Comparing and editing stored trees, at the cost of what differs."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeGuard

from .store import FOLDER, Entry, Store


class Change(NamedTuple):
    """One step: of a folder, only its making or removal. `None` is nothing at that path."""

    path: str
    old: Entry | None
    new: Entry | None


def is_folder(entry: Entry | None) -> TypeGuard[Entry]:
    return entry is not None and entry.mode == FOLDER


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def diff(store: Store, old: Entry | None, new: Entry | None, path: str = "") -> Iterator[Change]:
    """The steps from `old` to `new`, in an order in which they can be taken."""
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
        # Removals first: where case does not count, `README` must go before `readme` comes.
        for name in (*sorted(before.keys() - after.keys()), *after):
            yield from diff(store, before.get(name), after.get(name), join(path, name))
        if path and not new:
            yield Change(path, old, None)


def find(store: Store, tree: Entry, path: str) -> Entry | None:
    entry: Entry | None = tree
    for name in path.split("/"):
        entry = store.children(entry).get(name)
    return entry


def graft(store: Store, tree: Entry | None, entries: Mapping[str, Entry]) -> Entry:
    """`tree` with each entry put at its path, and folders made on the way."""
    children = dict(store.children(tree))
    deeper: dict[str, dict[str, Entry]] = {}
    for path, entry in entries.items():
        name, slash, rest = path.partition("/")
        if slash:
            deeper.setdefault(name, {})[rest] = entry
        else:
            children[name] = entry
    for name, inside in deeper.items():
        children[name] = graft(store, children.get(name), inside)
    return store.add_folder(children)

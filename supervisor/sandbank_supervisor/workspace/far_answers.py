"""What goes to `far_side` and what it answers. A sandbox wrote the answers: none is trusted."""

import gzip
import json
import os
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import IO, Any

from . import limits
from .errors import WorkspaceError
from .far_side import say
from .ignore import Patterns, size_limit, why_withheld
from .place import LeftOut, Reason
from .scan import add_file
from .store import EXECUTABLE, FILE, FOLDER, LINK, PIECE, Entry, Store
from .trees import Change, is_folder, parents

MAX_LISTED = 2_000_000
"""Entries of a remote folder, ignored ones included."""
MAX_LINE = 1 << 20
MAX_LINK = 4095
WHERE = "the remote sandbox's folder"

Entries = dict[str, Entry]


def write_changes(file: IO[bytes], store: Store, changes: Sequence[Change]) -> None:
    with gzip.GzipFile(fileobj=file, mode="wb", compresslevel=1) as out:
        for path, old, new in changes:
            blob = new.id if new and not is_folder(new) else None
            say(out, path, old, new and new.mode, store.size(blob) if blob else 0)
            out.writelines(store.read(blob) if blob else ())


def write_wishes(file: IO[bytes], paths: Collection[str], known: Mapping[str, Entry]) -> None:
    with gzip.GzipFile(fileobj=file, mode="wb", compresslevel=1) as out:
        for path in paths:
            say(out, path, known.get(path))


def read_refusals(file: IO[bytes]) -> set[str]:
    with _reading(file) as source:
        return {str(path)[:MAX_LINK] for (path,) in _lines(source)}


def read_listing(
    file: IO[bytes], store: Store, known: Mapping[str, Entry], tracked: Collection[str]
) -> tuple[Entries, set[str], list[LeftOut]]:
    """What travels, with each file as it was last known; the files to ask for; and the rest."""
    rules: dict[str, Patterns] = {}
    entries: Entries = {}
    files, unreadable, total, empty = set(), set(), 0, store.add_folder({})
    left_out: list[LeftOut] = []

    def leave_out(path: str, reason: Reason) -> None:
        if len(left_out) < limits.MAX_ENTRIES:
            left_out.append(LeftOut(path, reason))

    with _reading(file) as source:
        for path, mode, size, ignore in _lines(source):
            parent, _, name = path.rpartition("/")
            if path:
                if parent not in rules or path.startswith("/") or not _is_name(name):
                    continue
                if (why := why_withheld(path, mode)) or path.count("/") >= limits.MAX_DEPTH:
                    unreadable.add(path)
                    leave_out(path, why or "too-deep")
                    continue
                is_tracked = path in known or path in tracked
                if not is_tracked and rules[parent].ignores(path, mode == FOLDER):
                    leave_out(path, "ignored")
                    continue
            if mode == FOLDER:
                own = ((path and f"{path}/", ignore.encode("latin-1")),) if ignore else ()
                rules[path] = Patterns(own + (rules[parent].files if path else ()))
                entries[path], total = empty, total + len(ignore)
            elif mode and 0 <= size <= size_limit(path):
                files.add(path)
                total += size
            else:
                unreadable.add(path)
                leave_out(path, "too-large" if mode else "unreadable")
            limits.check_total(WHERE, len(entries) + len(files) + len(unreadable), total)
    if entries.pop("", None) is None:
        raise WorkspaceError(f"{WHERE} cannot be read")
    # Being left out must not look like being deleted.
    for path, entry in known.items():
        is_hidden = unreadable and not unreadable.isdisjoint([path, *parents(path)])
        if is_hidden or (path in files and not is_folder(entry)):
            entries[path] = entry
    return entries, files - {""}, left_out


def read_files(
    file: IO[bytes], store: Store, wanted: Collection[str]
) -> tuple[Entries, list[LeftOut]]:
    entries: Entries = {}
    left_out: dict[str, LeftOut] = {}
    total = 0
    with _reading(file) as source:
        for path, mode, size in _lines(source):
            largest = MAX_LINK if mode == LINK else size_limit(path)
            if path not in wanted or mode not in (FILE, EXECUTABLE, LINK) or size < 0:
                raise ValueError("a file that was not asked for")
            if size > largest:
                raise ValueError(f"{path!r} has grown over {largest:,} bytes")
            limits.check_total(WHERE, len(entries), total := total + size)
            pieces = _pieces(source, size)
            if mode == LINK and (not size or b"\0" in source.peek(size)[:size]):
                raise ValueError("a link that cannot be")
            if why_withheld(path, mode):
                raise ValueError("a link that was listed as a file")
            if blob := add_file(store, path, size, pieces):
                entries[path] = Entry(mode, blob)
            else:
                left_out[path] = LeftOut(path, "repository")
    return entries, [*left_out.values()]


def _is_name(name: str) -> bool:
    fits = len(os.fsencode(name)) <= limits.MAX_NAME_BYTES
    return fits and name not in ("", ".", "..") and "\0" not in name


@contextmanager
def _reading(file: IO[bytes]) -> Iterator[gzip.GzipFile]:
    file.seek(0)
    try:
        with gzip.GzipFile(fileobj=file, mode="rb") as source:
            yield source
    except (ValueError, TypeError, AttributeError, EOFError, RecursionError, zlib.error) as error:
        raise WorkspaceError(f"{WHERE} was described wrongly: {error}") from error


def _lines(source: gzip.GzipFile) -> Iterator[Any]:
    for _ in range(MAX_LISTED):
        if not (line := source.readline(MAX_LINE)):
            return
        yield json.loads(line)
    raise WorkspaceError(f"{WHERE} has over {MAX_LISTED:,} entries: keep the bulk outside it")


def _pieces(source: gzip.GzipFile, size: int) -> Iterator[bytes]:
    while size:
        if not (piece := source.read(min(size, PIECE))):
            raise EOFError("a file is cut short")
        size -= len(piece)
        yield piece

"""Writing stored files into a host folder."""

import contextlib
import errno
import os
import stat
import threading
from collections.abc import Sequence
from pathlib import Path

from . import limits
from .beneath import CHANGED, Stamp, open_file, open_folder, stamp, write_all
from .ignore import why_withheld
from .repositories import is_index, vet
from .scan import Known, mode_of, pieces
from .store import EXECUTABLE, FOLDER, LINK, Entry, Store, blob_id
from .trees import Change, is_folder, parents

_NEW = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW
_REFUSED = CHANGED | {errno.EACCES, errno.EPERM, errno.ENAMETOOLONG}


def fill(store: Store, tree: Entry, folder: int, prefix: str, stop: threading.Event) -> Known:
    """Write all of `tree` into an empty folder, and return the stamps of its files."""
    known: Known = {prefix: {}}
    for name, entry in store.children(tree).items():
        if stop.is_set():
            break
        if entry.mode == FOLDER:
            os.mkdir(name, dir_fd=folder)
            with open_folder(folder, name) as inner:
                known.update(fill(store, entry, inner, f"{prefix}{name}/", stop))
        elif written := _create(store, entry, folder, name):
            known[prefix][name] = written, entry
    return known


def apply(store: Store, root: Path, changes: Sequence[Change]) -> list[Change]:
    """See `Place.apply`."""
    refused = []
    with open_folder(root) as top:
        for change in changes:
            *folders, name = change.path.split("/")
            try:
                if not _travels(change):
                    raise PermissionError(errno.EPERM, "Not a path that travels")
                with open_folder(top, *folders) as folder:
                    _change(store, change, folder, name)
            except OSError as error:
                if error.errno not in _REFUSED:
                    raise
                refused.append(change)
    return refused


def _travels(change: Change) -> bool:
    path, old, new = change
    return not (
        any(name in ("", ".", "..") for name in path.split("/"))
        or any(why_withheld(parent, FOLDER) for parent in parents(path))
        or any(why_withheld(path, entry.mode) for entry in (old, new) if entry)
    )


def _change(store: Store, change: Change, folder: int, name: str) -> None:
    path, old, new = change
    if old and old.mode == FOLDER:
        try:
            os.rmdir(name, dir_fd=folder)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.ENOENT):
                raise
    elif new and not is_folder(new):
        _replace(store, path, old, new, folder)
    elif new:
        with contextlib.suppress(FileExistsError):
            os.mkdir(name, dir_fd=folder)
        with open_folder(folder, name):  # Fails if something else has the name.
            pass
    elif old:
        _expect(old, folder, path)
        os.unlink(name, dir_fd=folder)


def _replace(store: Store, path: str, old: Entry | None, new: Entry, folder: int) -> None:
    """A reader sees the old file or the new one, and never a part."""
    name, temporary = os.path.basename(path), f".sandbank-{os.urandom(8).hex()}.tmp"
    try:
        permissions = None
        if old and LINK not in (old.mode, new.mode):
            permissions = os.lstat(name, dir_fd=folder).st_mode & 0o777
            if old.mode != new.mode:
                permissions &= 0o666
                permissions |= (permissions & 0o444) >> 2 if new.mode == EXECUTABLE else 0
        _create(store, new, folder, temporary, permissions)
        if old:
            _expect(old, folder, path)
            os.rename(temporary, name, src_dir_fd=folder, dst_dir_fd=folder)
        else:  # Unlike a rename, this fails if the name has been taken meanwhile.
            os.link(temporary, name, src_dir_fd=folder, dst_dir_fd=folder, follow_symlinks=False)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary, dir_fd=folder)


def _expect(entry: Entry, folder: int, path: str) -> None:
    """Raise unless `path`, which ends in the open `folder`, holds `entry`.

    No system call replaces a file only if it is unchanged. So this comes last: a write can be
    missed only in the instant after it, or through a descriptor that stays open on the old file.
    """
    status = os.lstat(name := os.path.basename(path), dir_fd=folder)
    if stat.S_ISLNK(status.st_mode):
        target = os.fsencode(os.readlink(name, dir_fd=folder))
        found = Entry(LINK, blob_id(len(target), [target]))
    elif is_index(path):
        with open_file(folder, name) as file:
            index = vet(path, file.read(limits.MAX_VETTED_BYTES)) or b""
        found = Entry(mode_of(status), blob_id(len(index), [index]))
    else:
        with open_file(folder, name) as file:
            found = Entry(mode_of(status), blob_id(status.st_size, pieces(file, status.st_size)))
    if found != entry or stamp(os.lstat(name, dir_fd=folder)) != stamp(status):
        raise OSError(errno.EINVAL, "Changed since it was read", name)


def _create(
    store: Store, entry: Entry, folder: int, name: str, permissions: int | None = None
) -> Stamp | None:
    if entry.mode == LINK:
        os.symlink(b"".join(store.read(entry.id)), name, dir_fd=folder)
        return None
    file = os.open(name, _NEW, 0o777 if entry.mode == EXECUTABLE else 0o666, dir_fd=folder)
    try:
        if permissions is not None:
            os.fchmod(file, permissions)
        for piece in store.read(entry.id):
            write_all(file, piece)
        return stamp(os.fstat(file))
    finally:
        os.close(file)

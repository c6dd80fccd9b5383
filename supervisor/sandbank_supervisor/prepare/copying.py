"""Copying and measuring installed files, whose owner may be changing them at the same time.

No link is followed, so nothing outside the two folders is read or written. A file that vanishes or
cannot be read is skipped. These functions block.
"""

import contextlib
import errno
import os
import shutil
import stat
import sys
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..workspace.limits import MAX_DEPTH
from ..workspace.sync.ignore import is_key_file
from ..workspace.sync.nofollow import CHANGED, open_file, open_folder

OPAQUE = "user.overlay.opaque"
"""Marks a folder of an overlay's changes that replaces the folder below, and does not add to it."""


class Size(NamedTuple):
    entries: int
    bytes: int


def measure(root: Path, paths: Iterable[str]) -> Size:
    """How many files and folders these paths in `root` hold, and the bytes in the files."""
    sizes: list[int] = []

    def add(folder: int, name: str, depth: int) -> None:
        with _unless_changed():
            status = os.lstat(name, dir_fd=folder)
            sizes.append(status.st_size if stat.S_ISREG(status.st_mode) else 0)
            if stat.S_ISDIR(status.st_mode) and depth < MAX_DEPTH:
                with open_folder(folder, name) as inner:
                    for child in os.listdir(inner):
                        add(inner, child, depth + 1)

    for *parents, name in (path.split("/") for path in paths):
        with _unless_changed(), open_folder(root, *parents) as folder:
            add(folder, name, 0)
    return Size(len(sizes), sum(sizes))


def copy(
    source: Path, target: Path, paths: Iterable[str], stop: threading.Event, *, key_files: bool
) -> None:
    """Copy these paths with their modes and times. Key files are copied only with `key_files`.

    A path is skipped if `target` lacks its parent folder.
    """
    for *parents, name in (path.split("/") for path in paths):
        with (
            _unless_changed(),
            open_folder(source, *parents) as origin,
            open_folder(target, *parents) as destination,
        ):
            _copy(origin, destination, name, 0, stop, key_files)


def make_mount_point(root: Path, path: str) -> bool:
    """Make an empty folder at `path`, unless one is there. Returns False if that is impossible."""
    *parents, name = path.split("/")
    with _unless_changed(), open_folder(root, *parents) as folder:
        with contextlib.suppress(FileExistsError):
            os.mkdir(name, dir_fd=folder)
        with open_folder(folder, name):
            return True
    return False


def _copy(
    source: int, target: int, name: str, depth: int, stop: threading.Event, key_files: bool
) -> None:
    status = os.lstat(name, dir_fd=source)
    if not key_files and is_key_file(name, stat.S_ISDIR(status.st_mode)):
        return
    if stat.S_ISDIR(status.st_mode):
        with contextlib.suppress(FileExistsError):
            os.mkdir(name, status.st_mode & 0o777 | stat.S_IRWXU, dir_fd=target)
        with open_folder(source, name) as origin, open_folder(target, name) as destination:
            if sys.platform == "linux":
                with contextlib.suppress(OSError):  # Most folders have no such mark.
                    os.setxattr(destination, OPAQUE, os.getxattr(origin, OPAQUE))
            for child in os.listdir(origin) if depth < MAX_DEPTH and not stop.is_set() else ():
                with _unless_changed():
                    _copy(origin, destination, child, depth + 1, stop, key_files)
        return
    with contextlib.suppress(FileNotFoundError):  # A supervisor that died may have begun the copy.
        os.unlink(name, dir_fd=target)
    if stat.S_ISLNK(status.st_mode):
        os.symlink(os.readlink(name, dir_fd=source), name, dir_fd=target)
    elif stat.S_ISREG(status.st_mode):
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with (
            open_file(source, name) as original,
            open(os.open(name, flags, status.st_mode & 0o777, dir_fd=target), "wb") as duplicate,
        ):
            shutil.copyfileobj(original, duplicate)
            duplicate.flush()
            os.utime(duplicate.fileno(), ns=(status.st_atime_ns, status.st_mtime_ns))
    elif stat.S_ISCHR(status.st_mode) and status.st_rdev == 0:  # An overlay's mark of a deletion.
        os.mknod(name, stat.S_IFCHR, 0, dir_fd=target)


@contextlib.contextmanager
def _unless_changed() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in {*CHANGED, errno.EACCES}:
            raise

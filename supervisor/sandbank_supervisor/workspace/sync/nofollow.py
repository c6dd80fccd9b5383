"""Opening files in a folder that an agent may be changing at the same time.

Each step opens one name in a folder that is already open, and never follows a link. Whatever the
agent replaces meanwhile, no path leads outside the folder.
"""

import errno
import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# What the system says when a name is no longer what it was a moment ago.
CHANGED = frozenset(
    {errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.EEXIST, errno.EINVAL}
    | {errno.ENXIO, errno.ENOTEMPTY}
)

Stamp = tuple[int, int, int, int]


def stamp(status: os.stat_result) -> Stamp:
    """A value that changes with the file. A program can put back `mtime`, but not `ctime`."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@contextmanager
def open_folder(start: int | Path, *names: str) -> Iterator[int]:
    """The folder that `names` lead to from `start`, an open folder or a path that we trust."""
    flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
    folder = os.dup(start) if isinstance(start, int) else os.open(start, flags)
    try:
        for name in names:
            folder, outer = os.open(name, flags, dir_fd=folder), folder
            os.close(outer)
        yield folder
    finally:
        os.close(folder)


def open_file(folder: int, name: str) -> io.FileIO:
    """Open a regular file for reading. A pipe in its place fails instead of blocking."""
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
    file = os.open(name, flags, dir_fd=folder)
    if not stat.S_ISREG(os.fstat(file).st_mode):
        os.close(file)
        raise OSError(errno.EINVAL, "Not a regular file", name)
    return io.FileIO(file)


def read_start(folder: int | Path, path: str, size: int) -> bytes:
    """Up to `size` bytes of a regular file, or nothing if `path` is anything else."""
    *parents, name = path.split("/")
    try:
        with open_folder(folder, *parents) as inner, open_file(inner, name) as file:
            return file.read(min(size, os.fstat(file.fileno()).st_size))
    except OSError:
        return b""

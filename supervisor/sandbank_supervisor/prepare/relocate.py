"""Corrects the absolute paths in installed files that now lie in another working folder.

A virtual environment names its own folder in every script, and an editable install names the
project's. This program runs in the new working folder, on Python 3.9 or later. Its arguments are
the old folder and the new one, and its input lists the installed paths, each followed by a NUL.
"""

import contextlib
import os
import re
import stat
import sys
from collections.abc import Iterator

MAX_TEXT_BYTES = 4 << 20
"""A larger file is data, and is not searched."""


def walk(path: bytes) -> Iterator[bytes]:
    if os.path.isdir(path) and not os.path.islink(path):
        for name in os.listdir(path):
            if name != b"__pycache__":
                yield from walk(os.path.join(path, name))
    else:
        yield path


def relocate(path: bytes, old: bytes, new: bytes) -> None:
    def corrected(text: bytes) -> bytes:
        return re.sub(re.escape(old) + rb"(?![\w.-])", lambda _: new, text)

    status = os.lstat(path)
    if stat.S_ISLNK(status.st_mode):
        if old in (target := os.readlink(path)):
            os.unlink(path)
            os.symlink(corrected(target), path)
    elif stat.S_ISREG(status.st_mode) and status.st_size <= MAX_TEXT_BYTES:
        with open(path, "rb") as file:
            content = file.read()
        if old in content and b"\0" not in content:  # A binary file would break if it grew.
            os.unlink(path)
            with open(path, "wb") as output:
                output.write(corrected(content))
            os.chmod(path, stat.S_IMODE(status.st_mode))
            # Python keeps using old bytecode unless the source's size or second differs.
            os.utime(path, (status.st_atime, status.st_mtime + 1))


def main() -> None:
    old, new = map(os.fsencode, sys.argv[1:])
    for top in filter(None, sys.stdin.buffer.read().split(b"\0")):
        for path in walk(top):
            with contextlib.suppress(FileNotFoundError, PermissionError):
                relocate(path, old, new)


if __name__ == "__main__":
    main()

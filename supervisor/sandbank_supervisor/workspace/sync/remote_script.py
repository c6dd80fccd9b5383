"""The half of `mirror` that runs in a remote sandbox, on Python 3.9 and its standard library.

`python3 remote_script.py list|fetch|apply` works on the current folder. Input and output are
gzipped lines of JSON. A line that gives a file's size is followed by that many bytes.
"""

from __future__ import annotations

import contextlib
import functools
import gzip
import hashlib
import json
import os
import re
import stat
import sys
from collections.abc import Callable, Iterator
from typing import Any

FILE, EXECUTABLE, LINK, FOLDER = "100644", "100755", "120000", "40000"
PIECE = 256 << 10


def mode_of(status: os.stat_result) -> str | None:
    if stat.S_ISREG(status.st_mode):
        return EXECUTABLE if status.st_mode & stat.S_IXUSR else FILE
    return {stat.S_IFDIR: FOLDER, stat.S_IFLNK: LINK}.get(stat.S_IFMT(status.st_mode))


def content(path: str, mode: str, size: int) -> Iterator[bytes]:
    """Exactly `size` bytes, even of a file that shrinks meanwhile."""
    if mode == LINK:
        yield os.fsencode(os.readlink(path))
        return
    with open(path, "rb") as file:
        while size:
            piece = file.read(min(size, PIECE)) or bytes(min(size, PIECE))
            size -= len(piece)
            yield piece


def entry(path: str) -> list[str] | None:
    """The mode and id that the host's store would give it."""
    status = os.lstat(path)
    if (mode := mode_of(status)) in (None, FOLDER):
        return None
    digest = hashlib.sha256(b"blob %d\0" % status.st_size)
    for piece in content(path, str(mode), status.st_size):
        digest.update(piece)
    return [str(mode), digest.hexdigest()]


def is_portable(read: Callable[[str], bytes]) -> bool:
    """Whether a repository works without its settings. `read` gives the start of a file in it."""
    borrows = read("commondir") or read("objects/info/alternates")
    is_unusual = re.search(rb"(?im)=\s*(sha256|reftable)\s*$|^\s*promisor\b", read("config"))
    return bool(read("HEAD")) and not (borrows or is_unusual)


def start_of(prefix: str, size: int, name: str) -> bytes:
    with contextlib.suppress(OSError):
        if mode_of(os.lstat(prefix + name)) in (FILE, EXECUTABLE):
            with open(prefix + name, "rb") as file:
                return file.read(size)
    return b""


def write_line(out: gzip.GzipFile, *values: Any) -> None:
    out.write(json.dumps(values).encode() + b"\n")


def list_all(out: gzip.GzipFile, max_ignore: int) -> None:
    """[path, mode, size, a folder's .gitignore], each folder before its contents."""
    folders = [""]
    while folders:
        prefix = folders.pop()
        rules = start_of(prefix, max_ignore, ".gitignore").decode("latin-1")
        try:
            names = os.listdir(prefix or ".")
        except OSError:
            write_line(out, prefix[:-1], None, 0, "")
            continue
        write_line(out, prefix[:-1], FOLDER, 0, rules)
        for name in names:
            try:
                status = os.lstat(prefix + name)
            except OSError as error:
                if not isinstance(error, FileNotFoundError):
                    write_line(out, prefix + name, None, 0, "")
                continue
            mode, inside = mode_of(status), f"{prefix}{name}/"
            is_nested = prefix and name == ".git"
            if is_nested and not is_portable(functools.partial(start_of, inside, PIECE)):
                mode = None
            if mode == FOLDER:
                folders.append(inside)
            else:
                write_line(out, prefix + name, mode, status.st_size, "")


def fetch(source: gzip.GzipFile, out: gzip.GzipFile) -> None:
    """For each [path, entry] that is out of date, [path, mode, size] and the content."""
    for line in source:
        path, known = json.loads(line)
        try:
            found, size = entry(path), os.lstat(path).st_size
            if not found or found == known:
                continue
            pieces = content(path, found[0], size)
            first = next(pieces, b"")
        except OSError:
            continue
        write_line(out, path, found[0], size)
        out.write(first)
        out.writelines(pieces)


def apply(source: gzip.GzipFile, out: gzip.GzipFile) -> None:
    """Take each [path, old entry, new mode, size], and name those whose path has changed."""
    draft = f".sandbank-{os.urandom(8).hex()}.tmp"
    while line := source.readline():
        path, old, mode, size = json.loads(line)
        try:
            if mode == LINK:
                os.symlink(source.read(size), draft)
            elif mode in (FILE, EXECUTABLE):
                with open(draft, "xb") as file:
                    for start in range(0, size, PIECE):
                        file.write(source.read(min(PIECE, size - start)))
                os.chmod(draft, 0o755 if mode == EXECUTABLE else 0o644)
            try:
                change(path, old, mode, draft)
            except OSError:
                write_line(out, path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft)


def change(path: str, old: list[str] | None, mode: str | None, draft: str) -> None:
    parent = os.path.dirname(os.path.abspath(path))
    if os.path.realpath(parent) != parent:
        raise NotADirectoryError(path)
    if old and old[0] == FOLDER:
        if os.path.lexists(path) and not os.listdir(path):
            os.rmdir(path)
    elif mode == FOLDER:
        if os.path.islink(path) or not os.path.isdir(path):
            os.mkdir(path)
    elif has_changed(path, old):
        raise FileExistsError(path)
    elif mode:
        os.replace(draft, path)
    else:
        os.unlink(path)


def has_changed(path: str, old: list[str] | None) -> bool:
    if not old:
        return os.path.lexists(path)
    # The host knows an index only without its times and caches.
    return not f"/{path}".endswith("/.git/index") and entry(path) != old


def main(action: str, *arguments: str) -> None:
    source = gzip.GzipFile(fileobj=sys.stdin.buffer, mode="rb")
    with gzip.GzipFile(fileobj=sys.stdout.buffer, mode="wb", compresslevel=1) as out:
        if action == "list":
            list_all(out, int(arguments[0]))
        else:
            {"fetch": fetch, "apply": apply}[action](source, out)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""What travels of a nested repository: its history, and nothing that git would run or follow.

Parts are let through by name, so whatever git adds to a `.git` in future stays behind.
"""

import hashlib
import re
import struct
from collections.abc import Collection, Sequence

from .. import limits
from ..store.objects import EXECUTABLE, FILE, FOLDER
from ..store.trees import Change, is_under
from .snapshot import LeftOut

_NESTED = re.compile(r"(.+?/\.git)(/.*|)", re.DOTALL)
_REFS = r"/refs/(heads|tags|remotes|notes)(/[^./][^/]*)*"
_FOLDERS = re.compile(rf"|/objects(/pack|/[0-9a-f]{{2}})?|/refs|{_REFS}")
_FILES = re.compile(
    rf"/(HEAD|index|packed-refs|shallow)|{_REFS}(?<!\.lock)"
    r"|/objects/([0-9a-f]{2}/[0-9a-f]{38}|pack/[a-z]+-[0-9a-f]{40}\.(pack|idx))"
)
_HEAD = re.compile(rb"ref:|refs/|[0-9a-fA-F]{40}")  # The second is a link's target.
_OBEYED = ("config", "config.worktree", "commondir", "hooks")
# Of an entry in the index: the mode, the object and the flags, among facts about one disk.
_ENTRY = struct.Struct(">24xI12x20sH")
_HAS_MORE_FLAGS, _LENGTH = 0x4000, 0xFFF
_MODES = (0o100644, 0o100755, 0o120000, 0o160000)
_GIT = re.compile(r"\.git[. ]*(:.*)?|git~1", re.IGNORECASE | re.DOTALL)
_INVISIBLE = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")  # To HFS+.


def repository_of(path: str) -> str | None:
    """The nested `.git` that `path` is or lies in. That of the tree itself does not count."""
    found = _NESTED.fullmatch(path) if "/.git" in path else None
    return found[1] if found else None


def is_history(inner: str, mode: str | None) -> bool:
    """`inner` is what follows `.git` in a path. No link is history."""
    if mode == FOLDER:
        return bool(_FOLDERS.fullmatch(inner))
    return mode in (FILE, EXECUTABLE) and bool(_FILES.fullmatch(inner))


def _is_head(path: str) -> bool:
    """With such a file git may take any folder for a repository, and obey the `config` in it."""
    return path[-5:].upper() in ("HEAD", "/HEAD") and not repository_of(path)


def is_index(path: str) -> bool:
    return path.endswith("/.git/index")


def needs_sanitizing(path: str) -> bool:
    """Whether its content decides what travels, so that it must go through `sanitize`."""
    return is_index(path) or _is_head(path)


def sanitize(path: str, content: bytes) -> bytes | None:
    """What may travel in its place, if anything."""
    if not is_index(path):
        return None if _HEAD.match(content) else content
    try:
        return _plain_index(content)
    except (ValueError, struct.error):
        return None


def obeyed(unseen: Collection[str]) -> set[str]:
    """The settings, in lower case, of each bare repository whose HEAD is among `unseen`."""
    return {path[:-4].lower() + name for path in unseen if _is_head(path) for name in _OBEYED}


def protect_repositories(
    changes: Sequence[Change], unseen: Collection[str]
) -> tuple[list[Change], tuple[LeftOut, ...]]:
    """Hold back what would harm a repository that has more than travelled, namely `unseen`.

    It is not removed, and loses no object: its stash and reflogs need some that look unused.
    """
    lived_in = set(map(repository_of, unseen)) - {None}
    removed = {path for path, _, new in changes if not new}
    harmless, spared = [], set()
    for change in changes:
        if not (repository := repository_of(change.path)) or repository not in lived_in:
            harmless.append(change)
        elif repository in removed or repository in unseen:
            spared.add(repository)
        elif change.path in unseen:
            spared.add(change.path)
        elif not (change.old and change.path.startswith(f"{repository}/objects")):
            harmless.append(change)
    return harmless, tuple(LeftOut(path, "repository") for path in sorted(spared))


def _plain_index(index: bytes) -> bytes:
    """The same entries without times, inodes and caches, which a mere `git status` changes.

    Git checks the paths of a commit before it writes to them, but trusts those of the index.
    """
    magic, version, count = struct.unpack_from(">4sII", index)
    if magic != b"DIRC" or version not in (2, 3) or count > limits.MAX_ENTRIES:
        raise ValueError("not an index that we know")
    plain, at, paths = bytearray(index[:12]), 12, set()
    for _ in range(count):
        mode, id_, flags = _ENTRY.unpack_from(index, at)
        start = at + _ENTRY.size + (2 if flags & _HAS_MORE_FLAGS else 0)
        end = index.index(b"\0", start)
        if mode not in _MODES or flags & _LENGTH != end - start or end - start == _LENGTH:
            raise ValueError("a malformed entry")
        paths.add(index[start:end].decode(errors="surrogateescape"))
        padding = 8 - (end - at) % 8
        plain += _ENTRY.pack(mode, id_, flags) + index[at + _ENTRY.size : end] + bytes(padding)
        at = end + padding
    while at < len(index) - 20:
        name, size = struct.unpack_from(">4sI", index, at)
        if not name[:1].isupper():
            raise ValueError("the entries mean nothing without this extension")
        at += 8 + size
    _check_paths({_INVISIBLE.sub("", path) for path in paths})
    return bytes(plain + hashlib.sha1(plain, usedforsecurity=False).digest())


def _check_paths(paths: Collection[str]) -> None:
    for path in paths:
        if any(name in ("", ".", "..") or _GIT.fullmatch(name) for name in path.split("/")):
            raise ValueError("a path that leads out of the files")
        if path.count("/") > limits.MAX_DEPTH or is_under(path, paths):
            raise ValueError("a path that is too deep, or leads through a link")

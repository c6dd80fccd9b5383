"""Which parts of a `.git` travel: its history, and nothing that git would run or follow.

Parts are let through by name, so whatever a later git adds to a `.git` stays behind.
"""

import hashlib
import os
import re
import struct
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from .. import limits
from ..store.git import EMAIL, quoted
from ..store.objects import EXECUTABLE, FILE, FOLDER
from ..store.trees import Change, is_under, parents
from .snapshot import LeftOut

ALTERNATES = ".git/objects/info/alternates"
RESETS = ".git/sandbank-resets"
"""Grows by a line whenever git overwrites or cleans files in a sandbox. See `resets.py`.

A folder with a `SharedHistory` has one at its top. Elsewhere, each repository has its own.
"""

_HOOKS = ("post-index-change", "post-checkout")
# The first hook gets a 1 if git has updated the files, and the second a 0 after `checkout PATH`.
_HOOK = """#!/bin/sh
# Tells Sandbank that git has overwritten files, which may have had uncommitted edits.
if [ -d .git ] && [ "$1" = 1 -o "$3" = 0 ]; then echo 2>/dev/null >> {} || true; fi
"""
# `git clean` has no hook. But git asks its file system monitor before it looks at any file, so this
# script takes the monitor's place, and reads git's arguments. It then fails, and git goes on alone.
_MONITOR = ".git/hooks/sandbank-clean"
_MONITOR_SCRIPT = r"""# Tells Sandbank that `git clean` may be deleting uncommitted files.
words="$(exec 2>/dev/null; tr ' \0' '_ ' < /proc/$PPID/cmdline || ps -o args= -p $PPID) "
case "$words" in *" clean "*)
  printf '%s\n' "$words" | grep -Ev ' clean( .*)? (-[dfiqxX]*n[dfiqxX]*|--dry-run) ' |
    grep -Eq '^[^ ]+( (-[cC]|--git-dir|--work-tree) [^ ]+| -[^ ]+)* clean ' &&
    echo 2>/dev/null >> {}
esac
"""
_REPOSITORY = re.compile(r"(\.git|.+?/\.git)(/.*|)", re.DOTALL)
_REFS = r"/refs/(heads|tags|remotes|notes)(/[^./][^/]*)*"
_FOLDERS = re.compile(rf"|/objects(/pack|/[0-9a-f]{{2}})?|/refs|{_REFS}")
_FILES = re.compile(
    rf"/(HEAD|index|packed-refs|shallow|sandbank-resets)|{_REFS}(?<!\.lock)"
    r"|/objects/([0-9a-f]{2}/[0-9a-f]{38}|pack/[a-z]+-[0-9a-f]{40}\.(pack|idx))"
)
_HEAD = re.compile(rb"ref:|refs/|[0-9a-fA-F]{40}")  # The second is a link's target.
_SETTINGS = ("config", "config.worktree", "commondir", "hooks")
# An entry of the index. The mode, the object and the flags are kept, and the disk's facts skipped.
_ENTRY = struct.Struct(">24xI12x20sH")
_HAS_MORE_FLAGS, _LENGTH = 0x4000, 0xFFF
_MODES = (0o100644, 0o100755, 0o120000, 0o160000)
_GIT = re.compile(r"\.git[. ]*(:.*)?|git~1", re.IGNORECASE | re.DOTALL)
_INVISIBLE = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")  # HFS+ skips these.


@dataclass(frozen=True)
class SharedHistory:
    """The commits that a run's agents start from. Each agent's `.git` borrows them."""

    objects: str
    """The folder on this machine that holds them, in git's format."""
    line_endings: str = ""
    """`convert` as the user's `core.autocrlf` does, or `keep` whatever the attributes say."""

    def settings(
        self, author: str, excludes: str, objects: str, nested: Iterable[str] = ()
    ) -> dict[str, str]:
        """The files that complete an agent's `.git`, in a sandbox that sees `objects`.

        Each `nested` repository gets the same identity and hooks.
        """
        files = {".git/info/exclude": excludes}
        for repository in (".git", *nested):
            resets = "../" * repository.count("/") + RESETS
            files |= config_and_hooks(repository, author, resets, self.line_endings == "convert")
        if self.line_endings == "keep":
            files[".git/info/attributes"] = "* -text -filter -ident -working-tree-encoding\n"
        return files | {ALTERNATES: f"{quoted(objects)}\n"}


def config_and_hooks(
    repository: str, author: str, resets: str = RESETS, converts_line_endings: bool = False
) -> dict[str, str]:
    """The files with which a sandbox's `repository` commits as `author`, and notes its `resets`."""
    name = re.sub(r"[^\w .-]", "_", author)
    config = (
        "[core]\n\trepositoryformatversion = 0\n\tbare = false\n"
        + f'\tfsmonitor = "test -f {_MONITOR} && . {_MONITOR}; false"\n'
        + "\tfsmonitorHookVersion = 2\n"
        + ("\tautocrlf = input\n" if converts_line_endings else "")
        + f'[user]\n\tname = "{name}"\n\temail = {EMAIL}\n'
        + "[commit]\n\tgpgSign = false\n[gc]\n\tauto = 0\n"
    )
    return {
        f"{repository}/config": config,
        repository.removesuffix(".git") + _MONITOR: _MONITOR_SCRIPT.format(resets),
        **{f"{repository}/hooks/{event}": _HOOK.format(resets) for event in _HOOKS},
    }


def repository_of(path: str) -> str | None:
    """The `.git` that `path` is, or lies in."""
    found = _REPOSITORY.fullmatch(path) if ".git" in path else None
    return found[1] if found else None


def collapse_repositories(paths: Iterable[str]) -> list[str]:
    """The paths, with each `.git` listed once in place of everything in it."""
    return list(dict.fromkeys(repository_of(path) or path for path in paths))


def is_history(inner: str, mode: str | None) -> bool:
    """Whether this part of a `.git` travels. `inner` is what follows `.git` in its path."""
    if mode == FOLDER:
        return bool(_FOLDERS.fullmatch(inner))
    return mode in (FILE, EXECUTABLE) and bool(_FILES.fullmatch(inner))


def is_head(path: str) -> bool:
    """Whether this file could make git treat its folder as a repository, and obey its `config`."""
    return path[-5:].upper() in ("HEAD", "/HEAD") and not repository_of(path)


def is_hook(path: str) -> bool:
    return ".git/hooks/" in path


def is_index(path: str) -> bool:
    return path == ".git/index" or path.endswith("/.git/index")


def can_be_tracked(path: str) -> bool:
    """False for a path that some file system could take for `.git`, which git refuses."""
    return not any(map(_GIT.fullmatch, _INVISIBLE.sub("", path).split("/")))


def size_limit(path: str) -> int:
    return limits.MAX_SANITIZED_BYTES if is_index(path) or is_head(path) else limits.MAX_FILE_BYTES


def looks_like_a_ref(content: bytes) -> bool:
    return bool(_HEAD.match(content))


def plain_index(index: bytes) -> bytes | None:
    """The index without the times, inodes and caches that even `git status` changes.

    Returns None for an index that must not travel: git checks the paths of a commit before it
    writes to them, but trusts those of the index.
    """
    return _parse_index(index)[0]


def index_paths(index: bytes) -> frozenset[str]:
    """The paths that an index tracks, and their parent folders."""
    return _parse_index(index)[1]


def bare_repository_settings(unseen: Collection[str]) -> set[str]:
    """The settings, in lower case, of each bare repository whose HEAD is among `unseen`."""
    return {path[:-4].lower() + name for path in unseen if is_head(path) for name in _SETTINGS}


def protect_repositories(
    changes: Sequence[Change], unseen: Collection[str]
) -> tuple[list[Change], tuple[LeftOut, ...]]:
    """Split `changes` into those that are safe, and those that would harm a nested repository.

    A repository with parts that were not copied (`unseen`) is never removed and loses no object,
    because its stash and its reflogs need objects that look unused.
    """
    in_use = set(map(repository_of, unseen)) - {None}
    removed = {path for path, _, new in changes if not new}
    safe, spared = [], set()
    for change in changes:
        if not (repository := repository_of(change.path)) or repository not in in_use:
            safe.append(change)
        elif repository in removed or repository in unseen:
            spared.add(repository)
        elif change.path in unseen:
            spared.add(change.path)
        elif not (change.old and change.path.startswith(f"{repository}/objects")):
            safe.append(change)
    return safe, tuple(LeftOut(path, "repository") for path in sorted(spared))


@lru_cache(maxsize=4)  # Most agents of a run have the same index.
def _parse_index(index: bytes) -> tuple[bytes | None, frozenset[str]]:
    try:
        plain, paths = _read_entries(index)
        _check_paths({_INVISIBLE.sub("", path) for path in paths})
    except (ValueError, struct.error):
        return None, frozenset()
    checksum = hashlib.sha1(plain, usedforsecurity=False).digest()
    return plain + checksum, frozenset(paths.union(*map(parents, paths)))


def _read_entries(index: bytes) -> tuple[bytes, set[str]]:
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
        paths.add(os.fsdecode(index[start:end]))
        padding = 8 - (end - at) % 8
        plain += _ENTRY.pack(mode, id_, flags) + index[at + _ENTRY.size : end] + bytes(padding)
        at = end + padding
    while at < len(index) - 20:
        name, size = struct.unpack_from(">4sI", index, at)
        if not name[:1].isupper():
            raise ValueError("the entries mean nothing without this extension")
        at += 8 + size
    return bytes(plain), paths


def _check_paths(paths: Collection[str]) -> None:
    for name in {name for path in paths for name in path.split("/")}:
        if name in ("", ".", "..") or _GIT.fullmatch(name):
            raise ValueError("a path that leads out of the files")
    for path in {path.rpartition("/")[0] + "/" for path in paths}:
        if path.count("/") > limits.MAX_DEPTH or is_under(path, paths):
            raise ValueError("a path that is too deep, or leads through a link")

"""An agent's private copy of a folder."""

import contextlib
import os
import shutil
import subprocess
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .. import Folder, limits
from ..threads import in_thread
from .ignore import Patterns, withheld
from .nofollow import open_folder


@dataclass(frozen=True)
class InPlace:
    """As an agent's `files`: it works in this very folder, and gets no copy."""

    folder: str | os.PathLike[str]

    def __fspath__(self) -> str:
        return os.fspath(self.folder)


async def private_copy(source: Path, target: Path, *, data_folder: Path) -> set[str]:
    """Copy into `target` all but secrets, what git ignores, and Sandbank's own `data_folder`.

    Links are copied as links, so none brings in a file from elsewhere. Cancelling stops the copy
    after the file in hand. Returns the relative paths that were copied. `source` must be the user's
    own folder and never an agent's, because git is asked about it.
    """
    return await in_thread(lambda stop: _copy(source, target, data_folder, stop))


async def project_folder(source: Path, *, data_folder: Path) -> Folder:
    """The user's folder, showing just what a private copy of it would have."""
    source = source.resolve()

    def paths(stop: threading.Event) -> set[str]:
        found: set[str] = set()
        for entry in _walk(source, {str(data_folder.resolve())}):
            if stop.is_set():
                break
            found.add(os.path.relpath(entry.path, source))
            limits.check_total(source, len(found), 0)
        return found

    return Folder(source, tracked=await in_thread(paths), only_tracked=True)


def _copy(source: Path, target: Path, data_folder: Path, stop: threading.Event) -> set[str]:
    source = source.resolve()
    ours = {str(data_folder.resolve()), str(target.resolve())}
    copied: set[str] = set()
    size = 0
    for entry in _walk(source, ours):
        if stop.is_set():
            break
        copied.add(path := os.path.relpath(entry.path, source))
        with contextlib.suppress(FileNotFoundError):  # Deleted since it was listed.
            size += entry.stat(follow_symlinks=False).st_size
            limits.check_total(source, len(copied), size)
            if entry.is_dir(follow_symlinks=False):
                (target / path).mkdir()
            elif entry.is_symlink() or entry.is_file():
                shutil.copy2(entry.path, target / path, follow_symlinks=False)
    return copied


def _walk(source: Path, ours: set[str]) -> Iterator[os.DirEntry[str]]:
    """What belongs in the copy, each folder before its contents."""
    folders = [(source, _ask_git(source) or _entering(Patterns(), source))]
    home = Path(os.path.realpath(os.path.expanduser("~")))
    while folders:
        folder, rules = folders.pop()
        with os.scandir(folder) as entries:
            for entry in entries:
                path, is_folder = Path(entry.path), entry.is_dir(follow_symlinks=False)
                if (
                    entry.path in ours
                    or withheld(entry.name)
                    or rules.ignores(entry.path, is_folder)
                ):
                    continue
                if folder == home and entry.name.startswith("."):  # Such as .ssh and .netrc.
                    continue
                yield entry
                if is_folder:
                    nested = _ask_git(path) if os.path.lexists(path / ".git") else None
                    folders.append((path, nested or _entering(rules, path)))


@dataclass(frozen=True)
class _Listed:
    """Git's own answer, which knows of tracked files, parent folders and the user's excludes."""

    ignored: frozenset[Path]

    def ignores(self, path: str, is_folder: bool) -> bool:
        return Path(path) in self.ignored


def _entering(rules: _Listed | Patterns, folder: Path) -> _Listed | Patterns:
    if isinstance(rules, _Listed):
        return rules
    with open_folder(folder) as opened:
        return rules.entering(os.path.join(folder, ""), opened)


def _ask_git(folder: Path) -> _Listed | None:
    """None without git, outside a repository, or if the repository ignores `folder` itself."""
    listing = ["ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"]
    # Inside a git hook these would point at the hook's repository.
    unset = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    try:
        answer = subprocess.run(
            ["git", "-c", "core.fsmonitor=", *listing],
            cwd=folder,
            env={name: value for name, value in os.environ.items() if name not in unset},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=True,
            timeout=60,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    ignored = frozenset(folder / os.fsdecode(name) for name in answer.stdout.split(b"\0") if name)
    return None if folder in ignored else _Listed(ignored)

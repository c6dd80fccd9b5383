"""An agent's private copy of a folder."""

import asyncio
import contextlib
import os
import shutil
import subprocess
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pathspec import GitIgnoreSpec

from ..errors import SupervisorError
from .tasks import uninterrupted

MAX_ENTRIES = 200_000
MAX_BYTES = 4 << 30
_ENV_TEMPLATES = (".example", ".sample", ".template")


async def private_copy(source: Path, target: Path, *, data_folder: Path) -> None:
    """Copy into `target` all but secrets, what git ignores, and Sandbank's own `data_folder`.

    Links are copied as links, so none brings in a file from elsewhere. Cancelling stops the copy
    after the file in hand.
    """
    stop = threading.Event()
    copying = asyncio.ensure_future(asyncio.to_thread(_copy, source, target, data_folder, stop))
    try:
        await asyncio.wait([copying])
    finally:
        stop.set()
        await uninterrupted(copying)


def _copy(source: Path, target: Path, data_folder: Path, stop: threading.Event) -> None:
    source = source.resolve()
    ours = {str(data_folder.resolve()), str(target.resolve())}
    size = 0
    for count, entry in enumerate(_walk(source, ours), 1):
        if stop.is_set():
            return
        copy = target / os.path.relpath(entry.path, source)
        with contextlib.suppress(FileNotFoundError):  # Deleted since it was listed.
            size += entry.stat(follow_symlinks=False).st_size
            if count > MAX_ENTRIES or size > MAX_BYTES:
                raise SupervisorError(
                    f"{source} holds more than {MAX_ENTRIES:,} files or {MAX_BYTES >> 30} GiB: "
                    "list the large ones in .gitignore, and use `mounts` for those an agent needs"
                )
            if entry.is_dir(follow_symlinks=False):
                copy.mkdir()
            elif entry.is_symlink() or entry.is_file():
                shutil.copy2(entry.path, copy, follow_symlinks=False)


def _walk(source: Path, ours: set[str]) -> Iterator[os.DirEntry[str]]:
    """What belongs in the copy, each folder before its contents."""
    folders = [(source, _ask_git(source) or _Patterns().entering(source))]
    home = Path(os.path.realpath(os.path.expanduser("~")))
    while folders:
        folder, rules = folders.pop()
        with os.scandir(folder) as entries:
            for entry in entries:
                path, is_folder = Path(entry.path), entry.is_dir(follow_symlinks=False)
                if entry.path in ours or _is_secret(entry.name) or rules.ignores(path, is_folder):
                    continue
                if folder == home and entry.name.startswith("."):  # Such as .ssh and .netrc.
                    continue
                yield entry
                if is_folder:
                    nested = _ask_git(path) if os.path.lexists(path / ".git") else None
                    folders.append((path, nested or rules.entering(path)))


def _is_secret(name: str) -> bool:
    """`.git` counts: its configuration may hold credentials, and its history anything."""
    name = name.lower()
    is_env = name == ".env" or (name.startswith(".env.") and not name.endswith(_ENV_TEMPLATES))
    return is_env or name == ".git"


@dataclass(frozen=True)
class _Listed:
    """Git's own answer, which knows of tracked files, parent folders and the user's excludes."""

    ignored: frozenset[Path]

    def entering(self, folder: Path) -> "_Listed":
        return self

    def ignores(self, path: Path, is_folder: bool) -> bool:
        return path in self.ignored


@dataclass(frozen=True)
class _Patterns:
    """The `.gitignore` files met on the way down, innermost first, for where git has no answer."""

    files: tuple[tuple[Path, GitIgnoreSpec], ...] = ()

    def entering(self, folder: Path) -> "_Patterns":
        if not (file := folder / ".gitignore").is_file():
            return self
        lines = file.read_text("utf-8-sig", "surrogateescape").splitlines()
        spec = GitIgnoreSpec.from_lines(filter(_is_pattern, lines))
        return _Patterns(((folder, spec), *self.files))

    def ignores(self, path: Path, is_folder: bool) -> bool:
        for folder, spec in self.files:
            match = spec.check_file(f"{path.relative_to(folder)}{'/' if is_folder else ''}")
            if match.include is not None:
                return match.include
        return False


def _is_pattern(line: str) -> bool:
    """Git passes over a malformed line, where pathspec raises."""
    try:
        GitIgnoreSpec.from_lines([line])
    except ValueError:
        return False
    return True


def _ask_git(folder: Path) -> _Listed | _Patterns | None:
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

"""Running git, either in a repository of our own or, with their settings, in the user's."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import IO, Self

from ..errors import WorkspaceError

NEEDED = (2, 29)  # The first version that reads a SHA-256 repository.
TIMEOUT = 60
"""Seconds for a command on what an agent wrote."""
LONG_TIMEOUT = 1800
"""Seconds for a command on the user's repository, which may be very large."""

NAME, EMAIL = "Sandbank", "sandbank@localhost"

_ISOLATED = {
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_ATTR_NOSYSTEM": "1",
    "GIT_AUTHOR_NAME": NAME,
    "GIT_AUTHOR_EMAIL": EMAIL,
    "GIT_COMMITTER_NAME": NAME,
    "GIT_COMMITTER_EMAIL": EMAIL,
}
# When Sandbank is started by a git hook, these variables point at the hook's repository.
_SET_IN_HOOKS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_PREFIX", "GIT_COMMON_DIR")
# A hook or a monitor may be a script among the user's files, which an agent may have edited.
_NO_SCRIPTS = ("-c", "core.fsmonitor=", "-c", f"core.hooksPath={os.devnull}")


class GitError(WorkspaceError):
    """Git failed, or took too long."""


@dataclass(frozen=True)
class Git:
    """A way to run git. Calling it with git's arguments blocks, and returns git's output."""

    folder: Path
    env: Mapping[str, str]
    options: tuple[str, ...] = ()
    timeout: float = TIMEOUT

    @classmethod
    def isolated(cls, repository: Path, timeout: float = TIMEOUT) -> Self:
        """Git in a bare repository of our own, without anyone's configuration or hooks."""
        return cls(repository, {**_ISOLATED, "GIT_DIR": str(repository)}, timeout=timeout)

    @classmethod
    def create(cls, repository: Path, timeout: float = TIMEOUT) -> Self:
        """Like `isolated`, in a new and empty repository."""
        for name in ("objects/pack", "objects/info", "refs"):
            (repository / name).mkdir(parents=True, exist_ok=True)
        (repository / "HEAD").write_text("ref: refs/heads/main\n")
        return cls.isolated(repository, timeout)

    @classmethod
    def of_user(cls, folder: Path) -> Self:
        """Git as the user runs it. `folder` must be the user's own, and never an agent's."""
        env = {name: value for name, value in os.environ.items() if name not in _SET_IN_HOOKS}
        return cls(folder, env | {"LC_ALL": "C"}, _NO_SCRIPTS, LONG_TIMEOUT)

    def with_env(self, **variables: str | Path) -> "Git":
        env = {**self.env, **{name: str(value) for name, value in variables.items()}}
        return Git(self.folder, env, self.options, self.timeout)

    def __call__(
        self,
        *arguments: str | Path,
        input: bytes | IO[bytes] = b"",
        output: IO[bytes] | None = None,
        succeeds_with: Iterable[int] = (0,),
    ) -> bytes:
        done = self.run(*arguments, input=input, output=output)
        if done.returncode not in succeeds_with:
            said = done.stderr.decode(errors="replace").strip()
            raise GitError(f"git {arguments[0]} failed: {said[:1000]}")
        return done.stdout or b""

    def text(self, *arguments: str | Path, input: bytes = b"") -> str:
        """The output without its last newline. Status 1, git's "not found", is not an error."""
        return os.fsdecode(self(*arguments, input=input, succeeds_with=(0, 1))).removesuffix("\n")

    def fields(self, *arguments: str | Path, input: bytes = b"") -> list[str]:
        """The output of a command that was given `-z`."""
        return os.fsdecode(self(*arguments, input=input)).split("\0")[:-1]

    def settings(self, pattern: str) -> dict[str, str]:
        """The values of the settings whose names match a regular expression."""
        listing = self.text("config", "-z", "--get-regexp", pattern)
        return dict(item.partition("\n")[::2] for item in listing.split("\0")[:-1])

    def hash_files(self, paths: Iterable[str | Path], *options: str) -> list[str]:
        """The id that git gives each file's content."""
        request = os.fsencode("".join(f"{quoted(path)}\n" for path in paths))
        return self("hash-object", *options, "--stdin-paths", input=request).decode().split()

    def run(
        self,
        *arguments: str | Path,
        input: bytes | IO[bytes] = b"",
        output: IO[bytes] | None = None,
    ) -> subprocess.CompletedProcess[bytes]:
        try:
            return subprocess.run(
                [find(), *self.options, *arguments],
                cwd=self.folder,
                env=self.env,
                input=input if isinstance(input, bytes) else None,
                stdin=None if isinstance(input, bytes) else input,
                stdout=output or subprocess.PIPE,
                stderr=subprocess.PIPE,
                timeout=self.timeout,
                # Ctrl-C may end a long command, but not a merge that is saving an agent's work.
                start_new_session=self.timeout == TIMEOUT,
            )
        except subprocess.TimeoutExpired:
            raise GitError(f"git {arguments[0]} took more than {self.timeout:g} s") from None


def null_terminated(fields: Iterable[str]) -> bytes:
    """The input of a command that was given `-z`."""
    return os.fsencode("".join(f"{field}\0" for field in fields))


def quoted(path: str | Path) -> str:
    """A path in C-style quotes, which git accepts where a newline or a colon would end it."""
    escaped = re.sub(r'["\\\x00-\x1f]', lambda found: f"\\{ord(found[0]):03o}", str(path))
    return f'"{escaped}"'


def is_installed() -> bool:
    program = shutil.which("git")
    return bool(program) and _version(program) >= NEEDED


def find() -> str:
    """The path of a git that is new enough."""
    program = shutil.which("git")
    version = _version(program) if program else ()
    if not program or version < NEEDED:
        found = (
            f"{program} is {_dotted(version) or 'not working'}" if program else "git is not on PATH"
        )
        raise WorkspaceError(
            f"merging agents' files needs git {_dotted(NEEDED)} or newer, and {found}. "
            "Install it, for example with `apt install git` or `brew install git`"
        )
    return os.path.abspath(program)


@lru_cache(maxsize=8)
def _version(program: str) -> tuple[int, ...]:
    try:
        answer = subprocess.run(
            [program, "--version"], env={}, capture_output=True, timeout=TIMEOUT
        )
    except (OSError, subprocess.TimeoutExpired):
        return ()
    match = re.match(rb"git version (\d+)\.(\d+)", answer.stdout)
    return tuple(map(int, match.groups())) if match else ()


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))

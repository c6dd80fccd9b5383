"""Running git without the user's configuration, attributes and hooks."""

import os
import re
import shutil
import subprocess
from functools import lru_cache
from pathlib import Path

from ..errors import WorkspaceError

NEEDED = (2, 29)  # The first to read a SHA-256 repository.
TIMEOUT = 60


def find() -> str:
    """The path of a git that is new enough."""
    program = shutil.which("git")
    version = _version(program) if program else ()
    if not program or version < NEEDED:
        found = (
            f"{program} is {_dotted(version) or 'not working'}" if program else "none is on PATH"
        )
        raise WorkspaceError(
            f"merging agents' files needs git {_dotted(NEEDED)} or newer, and {found}: "
            "install it, as with `apt install git` or `brew install git`"
        )
    return os.path.abspath(program)


def run(repository: Path, *arguments: str | Path) -> subprocess.CompletedProcess[bytes]:
    env = {
        "GIT_DIR": str(repository),
        "GIT_CONFIG_NOSYSTEM": "1",
        "GIT_CONFIG_GLOBAL": os.devnull,
        "GIT_ATTR_NOSYSTEM": "1",
    }
    return subprocess.run(
        [find(), *arguments],
        cwd=repository,
        env=env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=TIMEOUT,
    )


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

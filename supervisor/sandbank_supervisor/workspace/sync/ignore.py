"""What does not travel: secrets, most of `.git`, and what `.gitignore` files name."""

import os
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from pathspec import GitIgnoreSpec

from .. import limits
from .nofollow import open_file
from .repositories import is_history, needs_sanitizing, repository_of

_ENV_TEMPLATES = (".example", ".sample", ".template")


def withheld(name: str) -> Literal["secret", "repository"] | None:
    """Why nothing of this name travels in either direction, but for a nested repository's history.

    `.git` may hold credentials on the way in, and hooks that the host would run on the way out.
    """
    name = name.lower()
    if name == ".env" or (name.startswith(".env.") and not name.endswith(_ENV_TEMPLATES)):
        return "secret"
    return "repository" if name == ".git" else None


def why_withheld(path: str, mode: str | None) -> Literal["secret", "repository"] | None:
    """As `withheld`, for an entry of a folder that travels."""
    if repository := repository_of(path):
        return None if is_history(path.removeprefix(repository), mode) else "repository"
    return withheld(path.rpartition("/")[2])


def size_limit(path: str) -> int:
    return limits.MAX_SANITIZED_BYTES if needs_sanitizing(path) else limits.MAX_FILE_BYTES


@dataclass(frozen=True)
class Patterns:
    """The `.gitignore` files met on the way down, innermost first."""

    files: tuple[tuple[str, bytes], ...] = ()

    def entering(self, prefix: str, folder: int) -> "Patterns":
        """Add that of the open `folder`, whose paths begin with `prefix`. A link is not read."""
        try:
            with open_file(folder, ".gitignore") as file:
                text = file.read(limits.MAX_IGNORE_BYTES)
                if os.fstat(file.fileno()).st_size > len(text):
                    text = text.rpartition(b"\n")[0]
        except OSError:
            return self
        return Patterns(((prefix, text), *self.files))

    def ignores(self, path: str, is_folder: bool) -> bool:
        if repository_of(path) not in (None, path):
            return False  # Half a history is of no use.
        for prefix, text in self.files:
            match = _compile(text).check_file(path[len(prefix) :] + ("/" if is_folder else ""))
            if match.include is not None:
                return match.include
        return False


@lru_cache(maxsize=128)
def _compile(text: bytes) -> GitIgnoreSpec:
    lines = text.decode("utf-8-sig", "surrogateescape").splitlines()
    return GitIgnoreSpec.from_lines(filter(_is_pattern, lines))


def _is_pattern(line: str) -> bool:
    """Git passes over a malformed line, where pathspec raises."""
    if len(re.findall(r"\*+", line)) > limits.MAX_IGNORE_STARS:
        return False
    try:
        GitIgnoreSpec.from_lines([line])
    except (ValueError, re.error):
        return False
    return True

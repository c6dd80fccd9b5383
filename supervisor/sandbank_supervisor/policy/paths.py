"""Whether a path lies in a folder or matches a glob, by whole segments."""

import posixpath
from collections.abc import Iterable
from fnmatch import fnmatchcase


def within(path: str, patterns: Iterable[str], root: str) -> bool:
    """Whether `path`, or a folder above it, matches a pattern. Relative ones start at `root`.

    `..` is resolved here. Links are for the caller to resolve, since only the sandbox knows them.
    """
    segments = _split(posixpath.join(root, path))
    return any(_matches(segments, pattern, root) for pattern in patterns)


def _split(path: str) -> list[str]:
    return [part for part in posixpath.normpath(path).split("/") if part not in ("", ".")]


def _matches(segments: list[str], pattern: str, root: str) -> bool:
    globs = _split(pattern)
    base = [] if pattern.startswith("/") else _split(root)
    while globs[:1] == [".."]:
        base, globs = base[:-1], globs[1:]
    if segments[: len(base)] != base:  # The root is a name, whatever characters it has.
        return False
    reached = {len(base)}
    for glob in globs:
        if glob == "**" and reached:
            reached = set(range(min(reached), len(segments) + 1))
        else:
            reached = {
                at + 1
                for at in reached
                if at < len(segments) and (segments[at] == glob or fnmatchcase(segments[at], glob))
            }
    return bool(reached)

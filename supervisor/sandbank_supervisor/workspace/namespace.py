"""The paths that a workspace has. Inside this package they go without the leading slash."""

import os

from . import limits
from .errors import InvalidPath
from .ignore import withheld

ROOTS = ("files", "memory", ".artifacts", ".runs")


def parse(path: str) -> str:
    """The plain form of `path`, which is empty for `/`."""
    names = [name for name in path.split("/") if name not in ("", ".")]
    if problem := _problem(names):
        raise InvalidPath(f"{path[:300]!r} {problem}")
    return os.fsdecode(os.fsencode("/".join(names)))


def parse_inner(path: str) -> str:
    """As `parse`, for a path that is to be written, moved or removed."""
    if "/" not in (plain := _writable(path)):
        raise InvalidPath(f"{path!r} is a fixed folder: name something in it")
    return plain


def parse_subtree(path: str) -> str:
    """As `parse`, for a folder that is copied out and merged back."""
    if not (plain := _writable(path)):
        raise InvalidPath("the whole workspace cannot be merged: name a folder such as /files")
    return plain


def shown(path: str) -> str:
    return repr(f"/{path}")


def _writable(path: str) -> str:
    for name in filter(withheld, path.split("/")):
        raise InvalidPath(f"{path[:300]!r} has {name!r} in it, which cannot be written by name")
    return parse(path)


def _problem(names: list[str]) -> str | None:
    if names and names[0] not in ROOTS:
        return "is not under " + ", ".join(f"/{root}" for root in ROOTS)
    if len(names) > limits.MAX_DEPTH + 2:  # The root and the file's own name do not count.
        return f"is more than {limits.MAX_DEPTH} folders deep"
    for name in names:
        try:
            size = len(os.fsencode(name))
        except UnicodeError:
            return "is not valid Unicode"
        if name == ".." or "\0" in name:
            return "has '..' or a NUL in it"
        if size > limits.MAX_NAME_BYTES:
            return f"has a name of more than {limits.MAX_NAME_BYTES} bytes"
    return None

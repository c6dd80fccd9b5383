"""Finds the line of a key or a list item in TOML text, since `tomllib` keeps no positions.

A word may also stand in comments, in strings and in other tables. Rather than parse TOML a second
way, we mark one occurrence after another, and ask `tomllib` where the mark turned up.
"""

import re
import tomllib
from itertools import islice
from typing import Any

KeyPath = tuple[str | int, ...]

_MARK = "-sandbank-was-here"
_MAX_PARSED_CHARACTERS = 4_000_000  # for one step of a path; past it the enclosing table must do


def line_of(text: str, path: KeyPath) -> int | None:
    """The line of `path` in valid TOML, or else that of the nearest thing that encloses it."""
    while path:
        if line := _find(text, path) or _find_first_key(text, path):
            return line
        path = path[:-1]
    return None


def _find_first_key(text: str, path: KeyPath) -> int | None:
    """A table in a list has no name of its own to look for."""
    table = _value(text, path) if isinstance(path[-1], int) else None
    return _find(text, (*path, next(iter(table)))) if isinstance(table, dict) and table else None


def _find(text: str, path: KeyPath) -> int | None:
    is_key = isinstance(path[-1], str)
    word = path[-1] if is_key else _value(text, path)
    if not isinstance(word, str):
        return None
    occurrences = re.finditer(rf"(?<![\w-]){re.escape(word)}(?![\w-])", text)
    for found in islice(occurrences, _MAX_PARSED_CHARACTERS // (len(text) + 1)):
        marked = text[: found.end()] + _MARK + text[found.end() :]
        if (
            _value(marked, (*path[:-1], word + _MARK)) is not None
            if is_key
            else _value(marked, path) == word + _MARK
        ):
            return text.count("\n", 0, found.start()) + 1
    return None


def _value(text: str, path: KeyPath) -> object:
    try:
        value: Any = tomllib.loads(text)
        for step in path:
            value = value[step]
    except (tomllib.TOMLDecodeError, LookupError, TypeError):
        return None
    return value

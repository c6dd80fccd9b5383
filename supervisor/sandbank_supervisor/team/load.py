"""Reads a team file, and says of each mistake where it is and how to mend it."""

import difflib
import re
import tomllib
import unicodedata
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from ..disk import read_regular_file
from .locate import KeyPath, line_of
from .schema import Team

MAX_BYTES = 1024 * 1024
MAX_DEPTH = 32
MAX_PROBLEMS_SHOWN = 20

# Strings and comments are single tokens, so the punctuation inside them is not counted.
_TOKEN = re.compile(
    r'''"""(?:[^"\\]|\\.|"(?!""))*+"*|"(?:[^"\\\n]|\\.)*+"?|'''
    r"'''(?:[^']|'(?!''))*+'*|'[^'\n]*'?|#[^\n]*|[][{}.,=\n]",
    re.DOTALL,
)

_EXPECTED = {
    "bool_type": "true or false",
    "dict_type": "a table",
    "float_type": "a number",
    "int_type": "a whole number",
    "list_type": "a list in [brackets]",
    "model_type": "a table",
    "tuple_type": "a list in [brackets]",
    "string_type": 'a string in "quotes"',
}


class TeamFileError(Exception):
    """A team file that cannot be run. Its text has a line for each mistake."""


def load_team(path: Path) -> Team:
    text = _read(path)
    _check_depth(path, text)
    try:
        team = Team.model_validate(tomllib.loads(text), context=path.absolute().parent)
    except ValidationError as error:
        problems = _explain(error.errors())
    except ValueError as error:  # TOMLDecodeError, or an integer too long for Python
        raise TeamFileError(_bad_syntax(path, text, error)) from None
    else:
        if not (problems := list(team.contradictions())):
            return team

    shown = [(line_of(text, key), key, why) for key, why in problems[:MAX_PROBLEMS_SHOWN]]
    shown.sort(key=lambda problem: problem[0] or 0)
    lines = [f"{path}:{line or 1}: {_dotted(key)}: {why}" for line, key, why in shown]
    if len(problems) > len(shown):
        lines.append(f"{path}: and {len(problems) - len(shown)} more mistakes")
    raise TeamFileError("\n".join(lines))


def _read(path: Path) -> str:
    try:
        data = read_regular_file(path, MAX_BYTES + 1)
    except FileNotFoundError:
        raise TeamFileError(f"{path}: no such file. `sandbank init` writes a team.") from None
    except OSError as error:
        raise TeamFileError(f"{path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise TeamFileError(
            f"{path}: a team file has at most 1 MiB. Put large data in a file beside it: "
            "each agent gets a copy of the folder."
        )
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise TeamFileError(f"{path}:{line}: this is not UTF-8. Save the file as UTF-8.") from None


def _check_depth(path: Path, text: str) -> None:
    """`tomllib` needs memory that grows with the square of a dotted key's length."""
    brackets = dots = 0
    for token in _TOKEN.finditer(text):
        brackets += (token[0] in "[{") - (token[0] in "]}")
        dots = 0 if token[0] in ",=\n" else dots + (token[0] == ".")
        if brackets > MAX_DEPTH or dots >= MAX_DEPTH:
            line = text.count("\n", 0, token.start()) + 1
            raise TeamFileError(
                f"{path}:{line}: keys, tables and lists nest at most {MAX_DEPTH} levels deep"
            )


def _bad_syntax(path: Path, text: str, error: ValueError) -> str:
    # Before Python 3.14, the position is only in the message.
    found = re.search(r"\(at line (\d+), column (\d+)", str(error))
    lines = text.split("\n")
    line, column = map(int, found.groups()) if found else (text.rstrip().count("\n") + 1, 0)
    message = f"{path}:{line}: this is not valid TOML: {error}"
    # No-break spaces and curly quotes come along with pasted text, and are hard to see.
    if not (character := lines[line - 1][column - 1 : column]).isascii():
        message += f". Retype the {unicodedata.name(character, 'odd character').lower()} there."
    return message


def _explain(errors: list[ErrorDetails]) -> list[tuple[KeyPath, str]]:
    # A mistyped key is one mistake, although the right one is then missing too.
    mistyped = {
        (*error["loc"][:-1], _nearest_key(error["loc"]))
        for error in errors
        if error["type"] == "extra_forbidden"
    }
    return [
        (tuple(step for step in error["loc"] if step != "[key]"), _why(error))
        for error in errors
        if error["type"] != "missing" or error["loc"] not in mistyped
    ]


def _why(error: ErrorDetails) -> str:
    match error["type"], error["loc"]:
        case "extra_forbidden", key:
            return f"unknown key. {_advice(key)}"
        case "missing" | "too_short", ("agents",):
            return "a team needs an agent: add a table such as [agents.worker], with a command"
        case "missing", _:
            return "this key is required"
        case "too_short", _:
            return "this cannot be empty"
        case "model_type", ("agents", _):
            return "expected a table. Each agent has one of its own, such as [agents.worker]"
        case "model_type", ("subagents", _):
            return "expected a table. Each type has one of its own, such as [subagents.research]"
        case "list_type" | "model_type", ("jobs",) | ("jobs", _):
            return "each job is a table of its own, headed [[jobs]] with double brackets"
        case "value_error", _:
            return str(error["ctx"]["error"])
        case kind, _ if kind in _EXPECTED:
            return f"expected {_EXPECTED[kind]}, found {_kind_of(error['input'])}"
    return error["msg"].removeprefix("Input ")


def _advice(key: KeyPath) -> str:
    if len(key) > 1 and key[-1] in Team.model_fields:
        return "It belongs at the top of the file, before the first [table]."
    if nearest := _nearest_key(key):
        return f"Did you mean {nearest!r}?"
    return f"The keys here are: {', '.join(_keys_of(key[:-1]))}"


def _nearest_key(key: KeyPath) -> str | None:
    nearest = difflib.get_close_matches(str(key[-1]).lower(), _keys_of(key[:-1]), n=1)
    return nearest[0] if nearest else None


def _keys_of(table: KeyPath) -> list[str]:
    model: Any = Team
    for step in table:
        # A step into a dict or a list leads to the type of its items.
        model = _inside(model) if get_args(model) else model.model_fields[step].annotation
        if get_origin(model) in (Union, UnionType):
            model = _inside(model)
    return list(model.model_fields)


def _inside(annotation: object) -> Any:
    return [each for each in get_args(annotation) if each not in (NoneType, ...)][-1]


def _kind_of(value: object) -> str:
    """Not the value itself, which may be a secret."""
    names = {bool: "true or false", int: "a whole number", float: "a fraction", str: "a string"}
    return {**names, list: "a list", dict: "a table"}.get(type(value), "a date or a time")


def _dotted(key: KeyPath) -> str:
    text = ""
    for step in key:
        if isinstance(step, int):
            text += f"[{step}]"
        else:
            text += f".{step}" if re.fullmatch(r"[\w-]+", step) else f".{step!r}"
    return text.removeprefix(".")

"""Printing for people. Agents write much of it, and whatever they write must stay text."""

import sys
from typing import NoReturn

import typer

from ..escaping import escaped as escaped
from ..escaping import escaped_lines as escaped_lines


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def complain(problem: object) -> None:
    print(*escaped_lines(str(problem)), sep="\n", file=sys.stderr)


def fail(problem: object, status: int = 1) -> NoReturn:
    """End the command over something that the user can mend, with no traceback."""
    complain(problem)
    raise typer.Exit(status)

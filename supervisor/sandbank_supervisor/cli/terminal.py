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


def how_to_resume(run_id: str, state: str) -> str | None:
    """Returns a sentence with the command that continues a run in this state, if any does."""
    command = f"sandbank run --resume {run_id}"
    return {
        "resumable": f"The run has unfinished work. To continue it: {command}",
        "interrupted": f"Its supervisor has died. To continue it, on its own machine: {command}",
        "failed": f"To retry the failed agents and jobs: {command} --retry-failed",
    }.get(state)

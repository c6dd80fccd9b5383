"""Printing text, tables and JSON.

Agents write much of what is printed, so everything is escaped, and nothing can control a terminal.
"""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import NoReturn

import typer

from sandbank_agent.wire import dumps  # Unlike `json`, it writes every number that a client reads.

from ..escaping import escaped as escaped
from ..escaping import escaped_lines as escaped_lines

_BRIEF_CHARACTERS = 200


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def brief(text: str) -> str:
    return text if len(text) <= _BRIEF_CHARACTERS else f"{text[:_BRIEF_CHARACTERS]}…"


def local_time(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"


def json_text(value: object) -> str:
    return dumps(value).decode()


def ascii_json(value: object) -> str:
    """Returns JSON in printable ASCII, which suits any encoding and cannot control a terminal."""
    return re.sub(r"[^ -~]+", lambda found: json.dumps(found[0])[1:-1], json_text(value))


def print_json_lines(values: Iterable[object]) -> None:
    for value in values:
        print(ascii_json(value))


def print_table(titles: Sequence[str], rows: Iterable[Sequence[object]], if_empty: str) -> None:
    """Prints aligned columns. No cell is wrapped, so each row stays one line for `grep`."""
    from rich.cells import cell_len

    cells = [[escaped("" if cell is None else str(cell)) for cell in row] for row in rows]
    if not cells:
        print(escaped(if_empty))
        return
    cells.insert(0, list(titles))
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (cell + " " * (w - cell_len(cell)) for cell, w in zip(row, widths, strict=True))
        print("  ".join(padded).rstrip())


def print_outcome(as_json: bool, data: object, sentence: str) -> None:
    """Prints what a command has done: `data` under `--json`, and `sentence` otherwise."""
    print(ascii_json(data) if as_json else escaped(sentence))


def complain(problem: object) -> None:
    """Prints to standard error."""
    print(*escaped_lines(str(problem)), sep="\n", file=sys.stderr)


def fail(problem: object, status: int = 1) -> NoReturn:
    """Ends the command with a message and no traceback, for a problem that the user can fix."""
    complain(problem)
    raise typer.Exit(status)


def how_to_resume(run_id: str, state: str) -> str | None:
    """Returns a sentence with the command that continues a run in this state, if any does."""
    command = f"sandbank run --resume {run_id}"
    return {
        "resumable": f"The run has unfinished work. To continue it: {command}",
        "interrupted": f"The run's supervisor has died. To continue, on its machine: {command}",
        "failed": f"To retry the failed agents and jobs: {command} --retry-failed",
    }.get(state)

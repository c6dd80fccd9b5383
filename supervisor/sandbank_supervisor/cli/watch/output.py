"""Tables and JSON in which nothing can act on a terminal."""

import json
import re
from collections.abc import Iterable, Sequence
from datetime import datetime

from ..terminal import escaped

_BRIEF = 200
_BEYOND_ASCII = re.compile(r"[^ -~]+")


def json_text(value: object) -> str:
    from sandbank_agent.wire import dumps

    return dumps(value).decode()


def print_json(value: object) -> None:
    print(_BEYOND_ASCII.sub(lambda found: json.dumps(found[0])[1:-1], json_text(value)))


def brief(text: str) -> str:
    return text if len(text) <= _BRIEF else f"{text[:_BRIEF]}…"


def local_time(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"


def print_table(titles: Sequence[str], rows: Iterable[Sequence[object]], if_empty: str) -> None:
    """No cell is wrapped, so each row stays one line for `grep`."""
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


def report(as_json: bool, outcome: object, sentence: str) -> None:
    if as_json:
        print_json(outcome)
    else:
        print(escaped(sentence))

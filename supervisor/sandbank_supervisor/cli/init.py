"""`sandbank init`."""

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from .terminal import fail, harmless

_STARTER = Path(__file__).with_name("starter")
_FILES = ("team.toml", "lead.py", "worker.py")


def init(
    folder: Annotated[
        Path, typer.Argument(metavar="FOLDER", help="Where to write it. It is made if need be.")
    ] = Path(),
) -> None:
    """Write a small working team. Never overwrites a file."""
    if taken := [str(folder / name) for name in _FILES if os.path.lexists(folder / name)]:
        fail(
            f"Wrote nothing, so as not to overwrite {', '.join(taken)}. "
            "Name another folder: sandbank init FOLDER"
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in _FILES:
            with (folder / name).open("xb") as file:
                file.write((_STARTER / name).read_bytes())
    except OSError as error:
        fail(f"Cannot write the team: {error}")
    team_file = harmless(shlex.quote(str(folder / "team.toml")))
    typer.echo(f"Wrote {', '.join(_FILES)}. Run the team with: sandbank run {team_file}")

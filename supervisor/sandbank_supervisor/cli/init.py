"""`sandbank init`."""

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from ..errors import SupervisorError
from .terminal import escaped, fail

_STARTER = Path(__file__).with_name("starter")
_FILES = ("team.toml", "lead.py", "worker.py")


def init(
    folder: Annotated[
        Path, typer.Argument(metavar="FOLDER", help="The folder to write to, created if needed.")
    ] = Path(),
    coding: Annotated[
        bool,
        typer.Option("--coding", help="Write a team that works on the code in FOLDER."),
    ] = False,
) -> None:
    """Write a starter team that is ready to run. Existing files are never overwritten."""
    names = ("team.toml",) if coding else _FILES
    if taken := [str(folder / name) for name in names if os.path.lexists(folder / name)]:
        advice = "Rename it first." if coding else "Name another folder: sandbank init FOLDER"
        fail(f"Wrote nothing, so as not to overwrite {', '.join(taken)}. {advice}")
    notes: list[str] = []
    try:
        if coding:
            from .coding_team import coding_team

            text, notes = coding_team(folder)
            files = {"team.toml": os.fsencode(text)}
        else:
            files = {name: (_STARTER / name).read_bytes() for name in names}
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            with (folder / name).open("xb") as file:
                file.write(content)
    except (SupervisorError, OSError) as error:
        fail(f"Cannot write the team: {error}")
    for note in notes:
        typer.echo(escaped(note))
    command = f"sandbank run {escaped(shlex.quote(str(folder / 'team.toml')))}"
    prompt = ' --prompt "What to do"' if coding else ""
    typer.echo(f"Wrote {', '.join(names)}. Run the team with: {command}{prompt}")

"""`sandbank run`."""

from pathlib import Path
from typing import Annotated

import typer

from .terminal import fail


def run(
    team_file: Annotated[
        Path, typer.Argument(metavar="TEAM.toml", help="The team file, or its folder.")
    ] = Path("team.toml"),
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the results as one JSON object.")
    ] = False,
    relay: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="Use this relay, with the token in SANDBANK_ADMIN_TOKEN.",
            show_default="one for this run alone",
        ),
    ] = None,
) -> None:
    """Run a team, each agent in a sandbox of its own.

    Exits with 0 if its jobs and all agents but daemons succeeded, 2 for a bad team file, else 1.
    """
    from ..team import TeamFileError, load_team

    if team_file.is_dir():
        team_file /= "team.toml"
    try:
        team = load_team(team_file)
    except TeamFileError as error:
        fail(error, status=2)

    from .runner import run_team

    if not run_team(team, team_file.absolute().parent, as_json, relay):
        raise typer.Exit(1)

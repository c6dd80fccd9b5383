"""`sandbank schema`."""

import json

import typer


def schema() -> None:
    """Print the JSON Schema of the team file.

    With it, an editor completes and checks the keys of team.toml.
    """
    from ..specs.schema import team_file_schema

    typer.echo(json.dumps(team_file_schema(), indent=2))

"""`sandbank run`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from .detach import fork
from .terminal import complain, fail, print_outcome


def run(
    team_file: Annotated[
        Path | None,
        typer.Argument(
            metavar="TEAM.toml", help="The team file, or its folder.", show_default="team.toml"
        ),
    ] = None,
    prompt: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT",
            help="The work for the lead agent, instead of its `prompt` in the team file.",
        ),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the results as one JSON object.")
    ] = False,
    relay: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="Use this relay, with the token in SANDBANK_ADMIN_TOKEN.",
            show_default="start a relay for this run",
        ),
    ] = None,
    resume: Annotated[
        str | None,
        typer.Option(metavar="SESSION", help="Continue the stopped or killed run with this id."),
    ] = None,
    retry_failed: Annotated[
        bool,
        typer.Option("--retry-failed", help="With --resume, also continue the agents that failed."),
    ] = False,
    detach: Annotated[
        bool,
        typer.Option("--detach", help="Print the session's id, and run in the background."),
    ] = False,
) -> None:
    """Run a team, each agent in a sandbox of its own.

    Exits with 0 if every job and every agent succeeded, not counting daemons. Exits with 2 if the
    team file is invalid, and with 1 for any other failure.
    """
    from ..specs.team import TeamFileError, load_team

    if retry_failed and resume is None:
        fail("--retry-failed needs --resume SESSION. `sandbank sessions` lists the runs.", status=2)
    if resume is not None:
        earlier_file, earlier_relay, earlier_prompt = _how_it_began(resume, retry_failed)
        if prompt not in (None, earlier_prompt):
            fail("A resumed run keeps its original prompt. Leave out --prompt.", status=2)
        prompt = earlier_prompt
        team_file, relay = team_file or earlier_file, relay or earlier_relay
    team_file = team_file or _default_team_file()
    if team_file.is_dir():
        team_file /= "team.toml"
    try:
        team = load_team(team_file)
    except TeamFileError as error:
        fail(error, status=2)
    try:
        team = team if prompt is None else team.with_prompt(prompt)
    except ValueError as error:
        fail(f"--prompt: {error}", status=2)
    if prompt is not None and team.agents[lead := team.lead_name()].command:
        complain(f"The agent {lead!r} is a command, so it gets the prompt on its standard input.")

    background = fork(partial(_print_id, as_json=as_json)) if detach else None

    from .team_run import TeamRun

    options = {"relay": relay, "resume": resume, "retry_failed": retry_failed}
    try:
        team_run = TeamRun(team, team_file.absolute(), prompt, background, options)
    except ValueError as error:
        fail(error if relay is None else f"--relay: {error}", status=2)
    raise typer.Exit(team_run.run(as_json))


def _default_team_file() -> Path:
    """A team file in a folder above is only suggested, because it may be another project's."""
    file = Path("team.toml")
    if not file.exists():
        for levels in range(1, len(Path.cwd().parents) + 1):
            if (above := Path("../" * levels) / file).is_file():
                problem = f"This folder has no team.toml, but {above} exists."
                fail(f"{problem} To run that team: sandbank run {above}", status=2)
    return file


def _print_id(session_id: str, as_json: bool) -> None:
    complain(f"The run continues in the background. To follow it: sandbank attach {session_id}")
    print_outcome(as_json, {"sessionId": session_id}, session_id)


def _how_it_began(id: str, retry_failed: bool) -> tuple[Path | None, str | None, str | None]:
    """Returns the team file, the remote relay and the `--prompt` that the run began with."""
    from sandbank_relay.home import default_home

    from ..errors import SupervisorError
    from ..runs import known_record, resumable

    try:
        record = known_record(resumable(default_home(), id, retry_failed=retry_failed))
    except SupervisorError as error:
        fail(error)
    file, relay, prompt = (str(record.get(key) or "") for key in ("teamFile", "remote", "prompt"))
    return Path(file) if file else None, relay or None, prompt or None

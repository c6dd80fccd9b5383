"""The `sandbank` command. Each subcommand has a module, and imports what is heavy when it runs."""

import atexit
import gc
from typing import Annotated

import typer

from .artifacts import artifacts
from .backup import backup
from .check_model import check_model
from .clean import clean
from .doctor import doctor
from .init import init
from .inside import port, shell
from .join import join
from .run import run
from .schema import schema
from .serve import serve
from .streams import prepare_streams
from .watch.agents import agents
from .watch.attach import attach
from .watch.cancel import cancel
from .watch.console import console
from .watch.context import context
from .watch.dead import dead
from .watch.jobs import jobs
from .watch.logs import logs
from .watch.questions import answer, approve, deny, questions
from .watch.send import send
from .watch.sessions import sessions
from .watch.tail import tail
from .work import apply, branch, diff
from .workspace import workspace

app = typer.Typer(
    name="sandbank",
    no_args_is_help=True,
    add_completion=False,
    # Typer's tracebacks can show local variables, and tokens are among them.
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (init, run, attach, schema, doctor, check_model, clean, serve, join, backup):
    app.command()(command)
for watching in (sessions, agents, tail, logs, artifacts, context, console, send, cancel):
    app.command()(watching)
for deciding in (questions, approve, deny, answer):
    app.command()(deciding)
for going_inside in (shell, port):
    app.command()(going_inside)
for getting_the_work in (diff, branch, apply):
    app.command()(getting_the_work)
app.add_typer(dead)
app.add_typer(jobs)
app.add_typer(workspace)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"sandbank {version('sandbank')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version and exit."
        ),
    ] = False,
) -> None:
    """Run teams of sandboxed agents, and the relay through which they talk."""


def main() -> None:
    # By default the collector takes a third of the time to load the libraries, and again to exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    prepare_streams()
    app()

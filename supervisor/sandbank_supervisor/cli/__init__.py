"""The `sandbank` command.

A subcommand imports slow libraries only when it runs, so that the other subcommands start quickly.
"""

import atexit
import gc
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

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
from .terminal import complain
from .watch.attach import attach
from .watch.dead import dead
from .watch.jobs import jobs
from .watch.logs import logs
from .watch.questions import answer, approve, deny, questions
from .watch.show import agents, console, context, sessions
from .watch.steer import cancel, send
from .watch.tail import tail
from .work import apply, branch, diff
from .workspace import workspace

_SECTIONS: dict[str, tuple[Callable[..., Any], ...]] = {
    "Run a team": (init, run, attach),
    "Get a team's work": (diff, branch, apply, artifacts, workspace),
    "Watch a session": (sessions, agents, tail, logs, context, jobs, dead, console),
    "Intervene in a session": (send, cancel, questions, approve, deny, answer, shell, port, join),
    "Set up and maintain": (doctor, check_model, schema, clean, serve, backup),
}


class _GroupWithSections(TyperGroup):
    """Lists the commands by section, and wraps each summary where Typer would cut it short."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for section in _SECTIONS:
            rows = [
                (name, command.get_short_help_str(limit=200))
                for name, command in self.commands.items()
                if getattr(command, "rich_help_panel", None) == section
            ]
            with formatter.section(section):
                formatter.write_dl(rows)


app = typer.Typer(
    name="sandbank",
    cls=_GroupWithSections,
    no_args_is_help=True,
    add_completion=False,
    # Typer's tracebacks can show local variables, and tokens are among them.
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for section, commands in _SECTIONS.items():
    for command in commands:
        if isinstance(command, typer.Typer):
            app.add_typer(command, rich_help_panel=section)
        else:
            app.command(rich_help_panel=section)(command)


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
    # With its default settings, garbage collection takes a third of the time to start and to exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    prepare_streams()
    try:
        app()
    except OSError as error:  # Such as a full disk, or a current folder that has been deleted.
        complain(error)
        sys.exit(1)

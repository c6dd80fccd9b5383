"""`sandbank diff`, `sandbank branch` and `sandbank apply`: getting the work of a run."""

import sys
from collections.abc import Coroutine
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from ..errors import SupervisorError
from .terminal import complain, counted, escaped, escaped_lines, fail
from .watch.common import plain_endings

if TYPE_CHECKING:
    from ..runs import Run
    from ..workspace import Merged
    from ..workspace.team.results import Result

T = TypeVar("T")
Session = Annotated[
    str | None,
    typer.Argument(
        metavar="SESSION",
        help="A run's id, or a unique prefix of the id.",
        show_default="the newest run in this folder",
    ),
]


def diff(session: Session = None) -> None:
    """Print the team's work as a patch. The run does not have to be finished."""
    with plain_endings():
        patch = run_async(_find(session, anywhere=True).patch())
        if patch and sys.stdout.isatty():
            typer.echo("\n".join(escaped_lines(patch.decode(errors="replace"))))
        else:
            sys.stdout.buffer.write(patch)


def branch(
    name: Annotated[str, typer.Option("--name", metavar="NAME", help="The new branch's name.")],
    session: Session = None,
) -> None:
    """Create a git branch with the team's work, based on the commit where the run began.

    Your files, your index and your current branch are not changed.
    """
    with plain_endings():
        made = run_async(_find(session).branch(name))
    typer.echo(escaped(f"Made the branch {name}, with {counted(made.commits, 'new commit')}."))
    if made.is_squashed:
        complain("The agents' own commits could not be used, so one commit has all of their work.")
    if made.left_out:
        complain(
            "The branch lacks the edits to these files, which belong to another repository. "
            "`sandbank apply` brings them into your folder:\n  " + "\n  ".join(made.left_out[:20])
        )


def apply(
    session: Session = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only list the paths that would change.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Apply work that undoes your uncommitted edits.")
    ] = False,
) -> None:
    """Merge the team's work into the folder that the run began in.

    If the work conflicts with your own changes, nothing is changed.
    """
    with plain_endings():
        applied = run_async(_find(session).apply(dry_run=dry_run, force=force))
        print_applied(applied, dry_run=dry_run)


def print_applied(applied: "Merged", *, dry_run: bool = False) -> None:
    from ..workspace.sync.repositories import collapse_repositories

    for path in (changed := collapse_repositories(applied.changed)):
        typer.echo(escaped(path))
    for item in applied.left_out:
        typer.echo(escaped(f"Left your {item.path} as it is."))
    verb = "Would change" if dry_run else "Changed"
    typer.echo(f"{verb} {counted(len(changed), 'path')}." if changed else "Already up to date.")


def why_work_is_kept(run: "Run") -> str | None:
    """A sentence if the run holds work that was never applied, or made into a branch."""
    import asyncio

    from ..workspace.team.results import Result
    from ..workspace.team.work import TeamWork

    async def has_work() -> bool:
        results = [
            await Result.of(work, is_final=run.closed) for work in TeamWork.of_run(run.folder)
        ]
        return any([await result.is_only_here() for result in results])

    try:
        if not asyncio.run(has_work()):
            return None
    except (SupervisorError, OSError) as error:
        return f"its work could not be read ({error})"
    return f"its work was never applied or made into a branch (`sandbank diff {run.id}` shows it)"


def run_async(work: Coroutine[Any, Any, T]) -> T:
    import asyncio

    try:
        return asyncio.run(work)
    except SupervisorError as error:
        fail(error)


def _find(wanted: str | None, *, anywhere: bool = False) -> "Result":
    """Without an id, a run in another folder counts only if the command may look `anywhere`."""
    from ..runs import list_runs
    from ..workspace.team.results import Result
    from ..workspace.team.work import TeamWork

    def is_here(work: TeamWork) -> bool:
        source, here = work.record.source, Path.cwd()
        return bool(source and (here.is_relative_to(source) or Path(source).is_relative_to(here)))

    runs = [run for run in reversed(list_runs()) if run.id.startswith(wanted or "")]
    if wanted is not None:
        runs = [run for run in runs if run.id == wanted] or runs
        if len(runs) != 1 or not wanted:
            how_many = "more than one run begins" if runs else "no run on this machine begins"
            fail(f"{how_many} with {wanted!r}. `sandbank sessions` lists them")
    found = None
    for run in runs:
        works = TeamWork.of_run(run.folder)
        if here := next(filter(is_here, works), None):
            found = run, here
            break
        if works and not found and (wanted or anywhere):
            found = run, works[0]
    if not found and wanted:
        fail(
            f"run {runs[0].id} has no record of work on a folder. Its agents were given none, or "
            f"an older Sandbank ran them. Their files are in {runs[0].folder / 'agents'}"
        )
    if not found:
        fail("no run began in this folder. Name one: `sandbank sessions` lists them")
    run, work = found
    if wanted is None and len(runs) > 1:
        complain(f"Session {run.id}")
    if run.was_closed and (why := run.why_kept()):
        complain(f"Some of the work is missing here: {why}. See {run.folder / 'agents'}")
    return run_async(Result.of(work, is_final=run.closed))

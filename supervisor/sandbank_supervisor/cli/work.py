"""`sandbank diff`, `sandbank branch` and `sandbank apply`: getting the work of a run."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..errors import listed
from .terminal import complain, counted, escaped, escaped_lines, fail
from .watch.common import plain_endings

if TYPE_CHECKING:
    from ..runs import Run
    from ..workspace import Merged
    from ..workspace.team.results import Result

_GET_WITH_APPLY = "the changes to these paths, which you can get with `sandbank apply`:"
_NO_CHANGES = "The team changed nothing."
Session = Annotated[
    str | None,
    typer.Argument(
        metavar="SESSION",
        help="A run's id, or a unique prefix of the id.",
        show_default="the newest run in this folder",
    ),
]
Force = Annotated[
    bool,
    typer.Option("--force", help="Apply the work even if it deletes uncommitted files."),
]


def diff(session: Session = None) -> None:
    """Print the team's work as a patch. The run does not have to be finished."""
    with plain_endings():
        result = _find(session, anywhere=True)
        if result.is_empty():
            complain(_NO_CHANGES)
        patch = result.patch()
        if patch and sys.stdout.isatty():
            typer.echo("\n".join(escaped_lines(patch.decode(errors="replace"))))
        else:
            sys.stdout.buffer.write(patch)
        sys.stdout.flush()
        _list_paths(f"The patch leaves out {_GET_WITH_APPLY}", result.missing_from_patch())


def branch(
    name: Annotated[str, typer.Option("--name", metavar="NAME", help="The new branch's name.")],
    session: Session = None,
) -> None:
    """Create a git branch with the team's work.

    The branch is based on the commit where the run began. Your files, your index and your current
    branch are not changed. If the branch cannot hold all of the agents' edits, the command lists
    the paths that it lacks and exits with 1.
    """
    with plain_endings():
        result = _find(session)
        made = result.branch(name)
    typer.echo(escaped(f"Made the branch {name}, with {counted(made.commits, 'new commit')}."))
    if made.is_squashed:
        complain("The agents' own commits could not be used, so one commit has all of their work.")
    _list_paths(
        "The agents and their checks also had these paths, which are not on the branch:",
        [f"{path} ({why})" for path, why in made.also_given.items()],
    )
    if inputs := result.unchecked_inputs():
        complain(untested_dependencies(inputs))
    if made.missing_edits:
        _list_paths(f"The branch is incomplete. It lacks {_GET_WITH_APPLY}", made.missing_edits)
        raise typer.Exit(1)


def apply(
    session: Session = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only list the paths that would change.")
    ] = False,
    force: Force = False,
) -> None:
    """Merge the team's work into the folder that the run began in.

    If the work conflicts with your own changes, nothing is changed.
    """
    import asyncio

    with plain_endings():
        result = _find(session)
        if result.is_empty():
            complain(_NO_CHANGES)
        print_applied(asyncio.run(result.apply(dry_run=dry_run, force=force)), dry_run=dry_run)
    if inputs := result.unchecked_inputs():
        complain(untested_dependencies(inputs))


def untested_dependencies(changed_inputs: Sequence[str]) -> str:
    return (
        f"The agents changed inputs of [prepare]: {escaped(listed(changed_inputs))}\n"
        "No check has run with the new dependencies. Install them, and test the work yourself."
    )


def print_applied(applied: "Merged", *, dry_run: bool = False) -> None:
    from ..workspace.sync.repositories import collapse_repositories

    for path in (changed := collapse_repositories(applied.changed)):
        typer.echo(escaped(path))
    for item in applied.left_out:
        typer.echo(
            escaped(f"Did not change {item.path}, because that could damage your repository.")
        )
    verb = "Would change" if dry_run else "Changed"
    typer.echo(f"{verb} {counted(len(changed), 'path')}." if changed else "Already up to date.")


def _list_paths(heading: str, lines: Sequence[str]) -> None:
    if lines:
        complain("\n  ".join([heading, *map(escaped, lines)]))


def _find(wanted: str | None, *, anywhere: bool = False) -> "Result":
    """The work of the `wanted` run, or of the newest run in this folder.

    If no run began in this folder, `anywhere` allows the newest run of any folder.
    """
    from ..runs import unmerged_agents
    from ..workspace.team.results import Result
    from ..workspace.team.work import TeamWork
    from .watch.places import find

    run = _newest_run(anywhere) if wanted is None else find(wanted, relay=None).run
    if not run:
        fail(f"The session {wanted} did not run on this machine, so its files are not here.")
    if run.state == "unstarted":
        fail(
            f"No agent started in run {run.id}, so it has no work. "
            "`sandbank sessions` lists the other runs."
        )
    if not (works := TeamWork.of_run(run.folder)):
        fail(
            f"Run {run.id} has no record of work. Either its agents were given no folder, or an "
            f"older Sandbank ran them. Their files are in {run.folder / 'agents'}"
        )
    if not run.closed:
        complain(f"Run {run.id} has not finished, so this is its work so far.")
    if run.was_closed and (names := unmerged_agents(run)):
        complain(
            f"The work lacks the edits of {listed(names)}, which were never merged. "
            f"They are in {run.folder / 'agents'}"
        )
    work = next((work for work in works if _is_here(work.record.source)), works[0])
    return Result(work, is_final=run.closed)


def _newest_run(anywhere: bool) -> "Run":
    from ..runs import list_runs
    from ..workspace.team.work import TeamWork
    from .watch.places import announce_choice, team_folder

    def folders_of(run: "Run") -> list[str | None]:
        folders = [work.record.source for work in TeamWork.of_run(run.folder)]
        if not folders and run.state == "unstarted" and (folder := team_folder(run)):
            return [folder]
        return folders

    runs = list_runs()[::-1]
    candidates = ((run, each) for run in runs for each in folders_of(run) if _is_here(each))
    chosen = next(candidates, None)
    if not chosen and anywhere:
        chosen = next(((run, each) for run in runs for each in folders_of(run)), None)
    if not chosen:
        fail("No run began in this folder. Give a run's id, which `sandbank sessions` lists.")
    run, folder = chosen
    announce_choice(run.id, folder)
    return run


def _is_here(folder: str | None) -> bool:
    """Whether the current folder is `folder`, or a part of it that is not another repository."""
    here = Path.cwd()
    for each in (here, *here.parents):
        if folder and each == Path(folder):
            return True
        if (each / ".git").exists():
            break
    return False

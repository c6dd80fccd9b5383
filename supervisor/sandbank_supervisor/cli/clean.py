"""`sandbank clean`."""

from collections import Counter
from datetime import UTC, datetime
from typing import Annotated

import typer

from .terminal import complain, counted, escaped


def _seconds(age: str) -> float:
    from ..specs.base import parse_duration

    try:
        return parse_duration(age)
    except ValueError:
        problem = f"{age!r} is not an age such as 30m, 12h or 7d."
        raise typer.BadParameter(problem, param_hint="--older-than") from None


def clean(
    older_than: Annotated[
        str,
        typer.Option(
            metavar="AGE", help="Remove runs that have been idle for this long, such as 30m or 12h."
        ),
    ] = "7d",
    everything: Annotated[bool, typer.Option("--all", help="Remove runs of any age.")] = False,
    force: Annotated[
        bool,
        typer.Option("--force", help="Also remove runs whose work is not saved anywhere else."),
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List what would be removed, and remove nothing.")
    ] = False,
) -> None:
    """Remove old runs, unused dependency caches and leftover sandboxes.

    Removing a run deletes its files and logs. Live runs and workspaces are never removed.
    """
    import asyncio

    from sandbank_relay.home import default_home

    from ..errors import SupervisorError
    from ..prepare.cache import prune
    from ..runs import list_runs
    from ..sandboxes.survey import sweep

    age, now = _seconds(older_than), datetime.now(UTC)
    verb = "Would remove" if dry_run else "Removed"
    tally = Counter[str]()
    for run in list_runs():
        if run.live:
            tally["live"] += 1
        elif not everything and (now - run.last_active).total_seconds() < age:
            tally["newer"] += 1
        elif not force and (why := run.why_kept()):
            typer.echo(escaped(f"Kept {run.folder}: {why}. Pass --force to remove it."))
        else:
            try:
                if not dry_run:
                    run.remove(force=True)
            except (SupervisorError, OSError) as error:
                complain(error)
                tally["failed"] += 1
            else:
                typer.echo(f"{verb} {escaped(str(run.folder))}")
                tally["removed"] += 1
    try:
        for prepared in prune(default_home(), dry_run=dry_run):
            typer.echo(f"{verb} {escaped(prepared)}")
    except (SupervisorError, OSError) as error:
        complain(error)
        tally["failed"] += 1
    leftovers, failures = asyncio.run(sweep(dry_run=dry_run))
    for leftover in leftovers:
        typer.echo(f"{verb} {escaped(leftover)}")
    for failure in failures:
        complain(failure)

    typer.echo(f"{verb} {counted(tally['removed'], 'run')}.{_kept(tally)}")
    if tally["failed"] or failures:
        raise typer.Exit(1)


def _kept(tally: Counter[str]) -> str:
    kept = [counted(tally[kind], f"{kind} run") for kind in ("live", "newer") if tally[kind]]
    hint = " (--all removes newer runs too)" if tally["newer"] else ""
    return f" Kept {' and '.join(kept)}{hint}." if kept else ""

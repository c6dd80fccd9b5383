"""`sandbank workspace`."""

import json
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from .terminal import counted, escaped
from .watch.common import AsJson, plain_endings
from .work import Force, print_applied

if TYPE_CHECKING:
    from ..workspace import Folder, Workspace

T = TypeVar("T")
Name = Annotated[str, typer.Argument(metavar="NAME", help="The workspace's name.")]
_REF = "A revision's number, a checkpoint's label, or current."
Ref = Annotated[str, typer.Argument(metavar="REF", help=_REF)]

workspace = typer.Typer(
    name="workspace",
    help="Inspect, export and roll back the files that agents keep between runs.\n\n"
    "For a workspace in PostgreSQL, set SANDBANK_WORKSPACE_URL.",
    no_args_is_help=True,
)


@workspace.command("list")
def list_(as_json: AsJson = False) -> None:
    """List the workspaces.

    Each is shown with its last change and the folder that it last imported.
    """
    from ..workspace.workspace import list_workspaces

    rows = [_use(name, _overview) for name in _run(list_workspaces())]
    width = max((len(row["name"]) for row in rows), default=0)
    for row in rows:
        revision = f"revision {row['revision']}"
        line = f"{row['name']:<{width}}  {_time(row)}  {revision:<13}  {row['folder'] or ''}"
        typer.echo(json.dumps(row) if as_json else escaped(line.rstrip()))
    if not (rows or as_json):
        typer.echo("There is no workspace yet. To make one, add `[workspace]` to a team file.")


@workspace.command()
def log(
    name: Name,
    limit: Annotated[
        int,
        typer.Option("--limit", "-n", metavar="N", min=1, help="Show at most this many revisions."),
    ] = 50,
    checkpoints: Annotated[
        bool, typer.Option("--checkpoints", help="Show only checkpoints.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """List the revisions, newest first."""
    rows = _use(name, lambda it: it.query("checkpoints" if checkpoints else "log", limit=limit))
    for row in rows:
        line = f"{row['id']:>5}  {_time(row)}  {row['op']:<11}  {_details(row)}".rstrip()
        typer.echo(json.dumps(row) if as_json else escaped(line))


@workspace.command()
def diff(
    name: Name,
    old: Annotated[
        str | None,
        typer.Argument(metavar="OLD", help=_REF, show_default="the last import or apply"),
    ] = None,
    new: Annotated[str, typer.Argument(metavar="NEW", help=_REF)] = "current",
    as_json: AsJson = False,
) -> None:
    """List the paths that differ between two revisions.

    Each path is marked as added (A), modified (M) or deleted (D).
    """
    from ..workspace.sync.repositories import collapse_repositories

    found = asdict(_use(name, lambda it: it.diff(old, new)))
    if as_json:
        typer.echo(json.dumps(found))
        return
    letters = {"added": "A", "modified": "M", "removed": "D"}
    listed = {path: letters[kind] for kind in found for path in found[kind]}
    for path in sorted(collapse_repositories(listed)):
        # A nested repository was added or deleted if its HEAD was.
        letter = listed.get(path) or listed.get(f"{path}/HEAD", "M")
        typer.echo(escaped(f"{letter} {path}"))


@workspace.command()
def rollback(name: Name, ref: Ref) -> None:
    """Restore the files of an earlier revision. Later revisions stay in the log."""
    done = _use(name, lambda it: it.rollback(ref))
    typer.echo(
        f"Rolled back to revision {done.data['to']}. "
        f"To undo: sandbank workspace rollback {name} {done.id - 1}"
    )


@workspace.command()
def export(
    name: Name,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    ref: Annotated[str, typer.Option("--ref", metavar="REF", help=_REF)] = "current",
    path: Annotated[
        str, typer.Option("--path", metavar="PATH", help="The folder inside the workspace to copy.")
    ] = "/files",
) -> None:
    """Copy a workspace's files into a new folder."""
    _use(name, lambda it: it.export(_folder(folder), path=path, ref=ref))
    typer.echo(escaped(f"Exported {path} of {name} to {folder}."))


@workspace.command()
def apply(
    name: Name,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Your project's folder.")] = Path(),
    force: Force = False,
) -> None:
    """Merge the agents' work into your folder.

    If the work conflicts with your own changes, nothing is changed.
    """
    print_applied(_use(name, lambda it: it.apply(_folder(folder), force=force)))


@workspace.command()
def prune(name: Name, ref: Ref) -> None:
    """Permanently delete the revisions before REF.

    This frees their space. The workspace's current files are not changed.
    """
    from ..runs import list_runs
    from ..workspace import prune_workspace

    unfinished = {f"before-{run.id}" for run in list_runs() if not run.closed}
    done = _run(prune_workspace(name, ref, sparing=unfinished))
    typer.echo(f"Deleted {counted(done.revisions, 'revision')} before revision {done.first}.")


async def _overview(opened: "Workspace") -> dict[str, Any]:
    [last], takes = await opened.query("log", limit=1), await opened.query("log", "take", limit=1)
    folder = takes[0]["data"]["checkout"].partition(":")[2] if takes else None
    return {"name": opened.name, "revision": last["id"], "time": last["time"], "folder": folder}


def _time(row: dict[str, Any]) -> str:
    return datetime.fromtimestamp(row["time"]).strftime("%Y-%m-%d %H:%M:%S")


def _run(work: Coroutine[Any, Any, T]) -> T:
    import asyncio

    with plain_endings():
        return asyncio.run(work)


def _use(name: str, work: Callable[["Workspace"], Awaitable[T]]) -> T:
    from ..workspace import open_workspace

    async def main() -> T:
        async with await open_workspace(name, create=False) as opened:
            return await work(opened)

    return _run(main())


def _folder(path: Path) -> "Folder":
    from ..workspace import Folder

    return Folder(path.resolve(), only_tracked=True)  # Your other files are not even read.


def _details(row: dict[str, Any]) -> str:
    data = row["data"]
    match data:
        case {"changed": int(changed), "checkout": _}:
            counts = [counted(changed, "change")]
            if conflicts := data.get("conflicts"):
                counts.append(counted(conflicts, "conflict"))
            return f"{row['label'] or ''} ({', '.join(counts)})".strip()
        case {"terms": {"label": str(label)}}:
            return f"for {label}"
        case {"paths": list(paths)}:
            return " ".join(map(str, paths))
        case {"before": int(first), "undone": _}:
            return f"before {first}"
        case {"to": int(target)}:
            return f"to {target}"
    return row["label"] or (json.dumps(data)[:200] if data else "")

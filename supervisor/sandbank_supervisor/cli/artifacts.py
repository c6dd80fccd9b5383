"""`sandbank artifacts`."""

import filecmp
import shutil
from pathlib import Path
from typing import Annotated

import typer

from ..errors import SupervisorError
from .terminal import complain, counted, escaped
from .watch.common import OptionalSession, found


def artifacts(
    session: OptionalSession = None,
    to: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Copy the artifacts into this folder instead of listing them."
        ),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Replace files in DIR whose contents differ.")
    ] = False,
) -> None:
    """List or fetch the files that a run's agents kept as artifacts."""
    from ..artifacts import Artifacts

    with found(session, None) as place:
        if not place.run:
            raise SupervisorError(
                f"Session {place.id} is not a run on this machine. "
                "Use this command on the machine that ran the team."
            )
        kept = Artifacts(place.run.folder)
        if not (names := kept.names()):
            complain(f"Run {place.id} has no artifacts.")
        elif to is None:
            print("\n".join(map(escaped, names)))
        else:
            differing = [name for name in names if _differs(kept.folder / name, to / name)]
            if differing and not force:
                raise SupervisorError(
                    f"{to / differing[0]} exists with other contents, so nothing was copied. "
                    "Choose another folder, or replace the file with --force."
                )
            for name in names:
                if name in differing or not (to / name).exists():
                    _copy(kept.folder / name, to / name)
            print(escaped(f"Copied {counted(len(names), 'artifact')} to {to}"))


def _differs(source: Path, target: Path) -> bool:
    return target.is_symlink() or (target.exists() and not filecmp.cmp(source, target, False))


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    target.touch(0o777 if source.stat().st_mode & 0o100 else 0o666)
    shutil.copyfile(source, target)

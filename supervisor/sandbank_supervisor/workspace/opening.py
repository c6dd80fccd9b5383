"""Finding a workspace by its name."""

import contextlib
import os
import re
from collections.abc import Collection
from pathlib import Path

from sandbank_relay.home import default_home

from ..extras import install_command
from .backends import HEAD, Backend
from .backends.embedded import Embedded
from .errors import NotFound, Unsupported, WorkspaceError
from .history import History, Ref
from .pruning import Pruned, prune
from .threads import in_thread
from .workspace import Workspace

URL_VARIABLE = "SANDBANK_WORKSPACE_URL"


async def open_workspace(
    name: str, *, url: str | None = None, home: Path | None = None, create: bool = True
) -> Workspace:
    """The workspace in the PostgreSQL database at `url`, or else the one under `home`.

    They default to `SANDBANK_WORKSPACE_URL` and `SANDBANK_HOME`.
    """

    def work(_: object) -> Workspace:
        with contextlib.ExitStack() as undo:
            history = _history(name, url, home, create)
            undo.callback(history.backend.close)
            history.store.hold()
            undo.callback(history.store.release)
            if create and not history.backend.get(HEAD):
                history.create()
            undo.pop_all()
        return Workspace(name, history)

    return await in_thread(work)


async def prune_workspace(
    name: str,
    before: Ref,
    *,
    sparing: Collection[str] = (),
    url: str | None = None,
    home: Path | None = None,
) -> Pruned:
    """Forget for good the revisions older than `before` and than each checkpoint in `sparing`.

    Raises `Locked` while the workspace is open on this machine.
    """

    def work(_: object) -> Pruned:
        history = _history(name, url, home, create=False)
        with contextlib.closing(history.backend):
            return prune(history, before, sparing)

    return await in_thread(work)


def _history(name: str, url: str | None, home: Path | None, create: bool) -> History:
    check_workspace_name(name)
    url = (os.environ.get(URL_VARIABLE, "") if url is None else url).strip()
    folder = Path(home or default_home()) / "workspaces"
    backend: Backend
    if url:
        backend = _postgres(url, name, folder / "cache" / name)
    elif create or (folder / f"{name}.git").exists():
        backend = Embedded(folder / f"{name}.git")
    else:
        others = ", ".join(sorted(path.stem for path in folder.glob("*.git"))) or "none"
        raise NotFound(f"there is no workspace {name!r} in {folder}, which has: {others}")
    backend.store.sweep()
    if not (create or backend.get(HEAD)):
        backend.close()
        raise NotFound(f"there is no workspace {name!r}")
    return History(backend)


def check_workspace_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", name):
        # It is not repeated: it may be a URL with a password.
        raise WorkspaceError(
            "a workspace's name is 1 to 64 letters, digits, dots, dashes and underscores, and "
            f"begins with a letter or a digit. A database's URL goes in {URL_VARIABLE}"
        )


def _postgres(url: str, name: str, cache: Path) -> Backend:
    if not url.startswith(("postgresql://", "postgres://")):
        raise WorkspaceError("a workspace's URL must begin with postgresql://")
    try:
        from .backends.postgres import Postgres
    except ImportError as error:
        raise Unsupported(
            f"a workspace in PostgreSQL needs the extra `postgres` ({error}): "
            f"{install_command('postgres')}"
        ) from None
    return Postgres(url, name, cache)

"""`sandbank backup`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from .terminal import escaped, fail

_REDIS = (
    "Redis makes its own backups: run `redis-cli --rdb FILE` against that server, with its "
    "address and password. docs/reference/relay.md says how to restore one."
)


def backup(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Where to write the backup.")],
    store: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="The store to back up, as sqlite:///PATH.",
            show_default="SANDBANK_STORE, or relay.db in SANDBANK_HOME",
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace FILE if it exists.")] = False,
) -> None:
    """Back up a relay's SQLite store. The relay can keep running."""
    from sandbank_relay.home import default_home
    from sandbank_relay.store.sqlite.backup import BackupError, back_up
    from sandbank_relay.store.sqlite.database import path_of

    url = store or os.environ.get("SANDBANK_STORE") or None
    if url and url.lower().startswith("redis"):
        fail(_REDIS, status=2)
    if not (source := path_of(url, default_home())):
        fail("The store must be a URL such as sqlite:////var/lib/sandbank/relay.db.", status=2)
    try:
        back_up(source, file, overwrite=force)
    except BackupError as error:
        fail(error)
    typer.echo(escaped(f"Copied {source} to {file} ({file.stat().st_size:,} bytes)."))

"""Copying a store while its relay goes on writing."""

import os
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from ...home import flush
from .database import APPLICATION_ID

_COMPANIONS = ("-wal", "-shm", "-journal", ".lock")


class BackupError(Exception):
    """The backup failed, and no file was changed. The message says what to do."""


def back_up(store: Path, target: Path, *, overwrite: bool = False) -> None:
    """Write the store, as of one moment, to a single file that only its owner can read.

    `target` appears whole or not at all.
    """
    try:
        _check(store, target, overwrite)
        # A folder, so that SQLite's own side files go with the draft.
        with tempfile.TemporaryDirectory(prefix=".sandbank-backup-", dir=target.parent) as scratch:
            draft = Path(scratch, "draft.db")
            draft.touch(0o600)
            _copy(store, draft)
            flush(draft)
            _check(store, target, overwrite)  # Copying may have taken minutes.
            _publish(draft, target, overwrite)
        flush(target.parent)
    except (OSError, sqlite3.Error) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise BackupError(f"Cannot copy {store} to {target}: {cause}.") from None


def _check(store: Path, target: Path, overwrite: bool) -> None:
    if not store.is_file():
        raise BackupError(f"There is no store at {store}. Name one with --store sqlite:///PATH.")
    if target.is_dir():
        raise BackupError(f"{target} is a folder. Name the new file, such as {target}/copy.db.")
    if not target.parent.is_dir():
        raise BackupError(f"The folder {target.parent} does not exist. Create it first.")
    own = [Path(f"{name}{end}") for name in (store, store.resolve()) for end in ("", *_COMPANIONS)]
    if target.exists() and any(path.exists() and path.samefile(target) for path in own):
        raise BackupError(f"{target} is part of the store itself. Name another file.")
    # SQLite would apply another database's log to the copy.
    if os.path.lexists(log := f"{target}-wal"):
        raise BackupError(f"{log} exists, so {target} may be in use. Name another file.")
    if os.path.lexists(target) and not overwrite:
        raise BackupError(f"{target} exists. Name another file, or replace it with --force.")


def _copy(store: Path, draft: Path) -> None:
    """One read transaction: it neither holds up the relay, nor starts over when that writes."""
    with closing(sqlite3.connect(f"{store.absolute().as_uri()}?mode=ro", uri=True)) as db:
        if db.execute("PRAGMA application_id").fetchone() != (APPLICATION_ID,):
            raise sqlite3.DatabaseError("it is not a Sandbank store")
        with closing(sqlite3.connect(draft)) as copy:
            db.backup(copy)
            copy.execute("PRAGMA journal_mode = DELETE")  # Reading it then leaves no side files.
            [(verdict,)] = copy.execute("PRAGMA quick_check(1)")
    if verdict != "ok":
        raise sqlite3.DatabaseError(f"the store is damaged ({verdict})")


def _publish(draft: Path, target: Path, overwrite: bool) -> None:
    if overwrite:
        draft.replace(target)
        return
    try:
        os.link(draft, target)  # Unlike a rename, it fails if the name was taken meanwhile.
    except FileExistsError:
        raise
    except OSError:  # A file system without links, as on many removable disks.
        draft.replace(target)

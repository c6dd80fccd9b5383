"""Opening the file, and the named queries that run on it."""

import fcntl
import re
import sqlite3
from contextlib import ExitStack, closing
from importlib.resources import files
from pathlib import Path

from ...settings import StartupError

FORMAT = 1
APPLICATION_ID = int.from_bytes(b"SBNK")
_OLDEST_SQLITE = (3, 35)  # for RETURNING

_PARTS = re.split(r"-- name: (\w+)\n", files(__package__).joinpath("queries.sql").read_text())
SQL: dict[str, str] = dict(zip(_PARTS[1::2], map(str.strip, _PARTS[2::2]), strict=True))


def run_each(db: sqlite3.Connection, name: str, id: int) -> None:
    """Runs a query of several statements, each of which takes one id."""
    for statement in SQL[name].splitlines():
        db.execute(statement, (id,))


def path_of(url: str | None, home: Path) -> Path | None:
    """The file that a store's URL names, if it names one. No URL means the default store."""
    if url is None:
        return home / "relay.db"
    scheme, _, path = url.partition(":///")
    return Path(path).expanduser() if scheme.lower() == "sqlite" and path else None


def open_database(path: Path, sync: str, resources: ExitStack) -> sqlite3.Connection:
    """Opens or makes the file, for this process alone until `resources` closes."""
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        raise StartupError(
            f"This Python has SQLite {sqlite3.sqlite_version}, and the relay needs 3.35 or later. "
            "Use a newer build of Python."
        )
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = resources.enter_context(path.with_name(path.name + ".lock").open("a"))
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not path.exists():
            path.touch(0o600)
        db = resources.enter_context(
            closing(sqlite3.connect(path, isolation_level=None, timeout=1))
        )
        _prepare(db, path, sync)
    except BlockingIOError:
        raise StartupError(
            f"Another relay is using {path}. Stop that relay, or give this relay another file "
            "with --store sqlite:///PATH."
        ) from None
    except (OSError, sqlite3.Error) as error:
        raise StartupError(
            f"Cannot open the store {path}: {error}. "
            "Fix that, or name another file with --store sqlite:///PATH."
        ) from None
    return db


def _prepare(db: sqlite3.Connection, path: Path, sync: str) -> None:
    [(application,)] = db.execute("PRAGMA application_id")
    [(format,)] = db.execute("PRAGMA user_version")
    [(tables,)] = db.execute("SELECT count(*) FROM sqlite_schema")
    if tables and application != APPLICATION_ID:
        raise sqlite3.DatabaseError("it is another program's database")
    if format > FORMAT:
        raise StartupError(
            f"{path} has format {format}, from a newer Sandbank; this one reads up to {FORMAT}. "
            "Upgrade Sandbank, or name another file with --store sqlite:///PATH."
        )
    db.executescript(f"""
        PRAGMA journal_mode = WAL;
        PRAGMA synchronous = {sync};
        PRAGMA fullfsync = ON; -- on macOS, a checkpoint without it is not safe from a power cut
        PRAGMA secure_delete = OFF;
        PRAGMA temp_store = MEMORY;
        PRAGMA cache_size = -16384;
        PRAGMA wal_autocheckpoint = 8000;
        PRAGMA journal_size_limit = 67108864;
    """)
    if not tables:
        db.executescript(f"""
            BEGIN;
            {files(__package__).joinpath("schema.sql").read_text()}
            PRAGMA application_id = {APPLICATION_ID};
            PRAGMA user_version = {FORMAT};
            COMMIT;
        """)

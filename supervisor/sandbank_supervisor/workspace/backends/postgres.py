"""A workspace in PostgreSQL, with a local cache of the objects that this machine has seen."""

import contextlib
import selectors
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import dict_row
from psycopg.sql import SQL, Identifier
from psycopg.types.json import Jsonb

from ...disk import too_new
from ..errors import NotFound, WorkspaceError
from ..store.objects import Entry, Store
from . import HEAD, Capability

FORMAT = 1
CHUNK = 1 << 20

_SCHEMA = f"""
CREATE SCHEMA IF NOT EXISTS sandbank;
CREATE TABLE sandbank.format (version integer NOT NULL);
INSERT INTO sandbank.format VALUES ({FORMAT});
CREATE TABLE sandbank.cells (
    workspace text, name text, value text NOT NULL, PRIMARY KEY (workspace, name));
CREATE TABLE sandbank.objects (workspace text, id text, PRIMARY KEY (workspace, id));
CREATE TABLE sandbank.chunks (
    workspace text, id text, part integer, data bytea NOT NULL, PRIMARY KEY (workspace, id, part));
ALTER TABLE sandbank.chunks ALTER data SET STORAGE EXTERNAL;
"""
_HOLDS_OLD = "WHERE workspace = %(workspace)s AND name = %(cell)s AND value = %(old)s"
_REPLACE = f"UPDATE sandbank.cells SET value = %(new)s {_HOLDS_OLD}"
_DROP_OTHERS = """
WITH gone AS (
    DELETE FROM sandbank.objects WHERE workspace = %(workspace)s
    AND NOT EXISTS (SELECT FROM unnest(%(ids)s::text[]) AS needed WHERE needed = id) RETURNING id)
DELETE FROM sandbank.chunks WHERE workspace = %(workspace)s AND id IN (SELECT id FROM gone)
"""
_SCHEMA_LOCK = int.from_bytes(b"sandbank")
_STATEMENT_TIMEOUT = "SET LOCAL statement_timeout = '60s'"


Connection = psycopg.Connection[tuple[Any, ...]]

_DEFAULTS = {
    "application_name": "sandbank",
    "connect_timeout": "10",
    "keepalives_idle": "30",
    "keepalives_interval": "10",
    "keepalives_count": "3",
}
_MAX_IDLE = 4
_MALFORMED = (
    "the workspace's URL is malformed. Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
    "and percent-encode any @, /, ? or % in the password"
)


class _Cache(Store):
    def __init__(self, path: Path, fetch: Callable[[Collection[str]], None]) -> None:
        super().__init__(path)
        self._fetch = fetch

    def _open(self, id_: str) -> int:
        self._fetch([id_])
        return super()._open(id_)


class Postgres:
    capabilities: frozenset[Capability] = frozenset({"sql", "invoke", "several-machines"})

    def __init__(self, url: str, name: str, cache: Path) -> None:
        self._connections, self._name = Connections(url), name
        self.store: Store = _Cache(cache, self._fetch)
        self.store.prepare()
        with self._connections.borrow() as connection:
            if why := too_new("the database", _format(connection), FORMAT):
                raise WorkspaceError(why)

    def keep(self, ids: Collection[str]) -> None:
        with self._connections.borrow() as connection, connection.transaction():
            # Whoever inserts an id uploads that object. Sorted ids keep writers from deadlocking.
            missing = connection.execute(
                "INSERT INTO sandbank.objects SELECT %s, unnest(%s::text[]) "
                "ON CONFLICT DO NOTHING RETURNING id",
                (self._name, sorted(ids)),
            ).fetchall()
            with connection.cursor().copy(
                "COPY sandbank.chunks FROM STDIN (FORMAT BINARY)"
            ) as copy:
                copy.set_types(["text", "text", "integer", "bytea"])
                for (id_,) in missing:
                    with open(self.store.file(id_), "rb") as file:
                        part = 0
                        while data := file.read(CHUNK):
                            copy.write_row((self._name, id_, part, data))
                            part += 1
                            _drain(connection)

    def prefetch(self, tree: Entry) -> None:
        level = {tree}
        while level:
            self._fetch({entry.id for entry in level})
            level = {child for entry in level for child in self.store.children(entry).values()}

    def get(self, cell: str) -> str | None:
        with self._connections.borrow() as connection:
            row = connection.execute(
                "SELECT value FROM sandbank.cells WHERE workspace = %s AND name = %s",
                (self._name, cell),
            ).fetchone()
        return row[0] if row else None

    def swap(self, cell: str, old: str | None, new: str | None) -> bool:
        if old is None:
            statement = (
                "INSERT INTO sandbank.cells VALUES (%(workspace)s, %(cell)s, %(new)s) "
                "ON CONFLICT DO NOTHING"
            )
        elif new is None:
            statement = f"DELETE FROM sandbank.cells {_HOLDS_OLD}"
        else:
            statement = _REPLACE
        values = {"workspace": self._name, "cell": cell, "old": old, "new": new}
        with self._connections.borrow() as connection:
            return connection.execute(statement, values).rowcount == 1

    def cut(self, old: str, new: str, needed: Collection[str]) -> bool:
        values = {"workspace": self._name, "cell": HEAD, "old": old, "new": new, "ids": [*needed]}
        with self._connections.borrow() as connection, connection.transaction():
            if swapped := connection.execute(_REPLACE, values).rowcount == 1:
                connection.execute(_DROP_OTHERS, values)
            return swapped

    def now(self) -> float:
        with self._connections.borrow() as connection:
            return float(_value(connection, "SELECT extract(epoch FROM clock_timestamp())"))

    def sql(self, statement: str, parameters: Sequence[Any], limit: int) -> list[dict[str, Any]]:
        with self._connections.borrow() as connection, connection.transaction(force_rollback=True):
            connection.execute(f"SET TRANSACTION READ ONLY; {_STATEMENT_TIMEOUT}")
            # A cursor on the server takes one query only, and sends no more rows than we ask for.
            with connection.cursor("query", row_factory=dict_row) as cursor:
                return list(islice(cursor.execute(statement, parameters or None), limit))

    def invoke(self, function: str, argument: Any) -> Any:
        call = SQL("SELECT {}(%s)").format(Identifier(*function.replace("%", "%%").split(".")))
        with self._connections.borrow() as connection, connection.transaction():
            connection.execute(_STATEMENT_TIMEOUT)
            try:
                return _value(connection, call, Jsonb(argument))
            except (errors.UndefinedFunction, errors.InvalidSchemaName) as error:
                if error.diag.context:  # The function exists, but calls a missing function.
                    raise
                raise NotFound(
                    f"the database has no function {function!r} that takes one jsonb argument"
                ) from None

    def close(self) -> None:
        self._connections.close()

    def _fetch(self, ids: Collection[str]) -> None:
        if not (missing := [id_ for id_ in ids if not self.store.has(id_)]):
            return
        with self._connections.borrow() as connection:
            rows = connection.cursor().stream(
                "SELECT id, data FROM sandbank.chunks WHERE workspace = %s AND id = ANY(%s) "
                "ORDER BY id, part",
                (self._name, missing),
                binary=True,
            )
            for id_, chunks in groupby(rows, lambda row: row[0]):
                self.store.add_packed(id_, (data for _, data in chunks))


def _format(connection: Connection) -> int:
    """The format version of the tables. The first caller creates them."""
    with connection.transaction():
        connection.execute("SELECT pg_advisory_xact_lock(%s)", (_SCHEMA_LOCK,))
        exists = "SELECT count(*) FROM pg_tables WHERE (schemaname, tablename) = (%s, %s)"
        if not _value(connection, exists, "sandbank", "format"):
            connection.execute(_SCHEMA)
        return int(_value(connection, "SELECT version FROM sandbank.format"))


def _value(connection: Connection, query: Any, *parameters: Any) -> Any:
    row = connection.execute(query, parameters or None).fetchone()
    return row[0] if row else None


def _drain(connection: Connection) -> None:
    """Wait until the written data has been sent. libpq would otherwise buffer a whole file."""
    while connection.pgconn.flush():
        with selectors.DefaultSelector() as selector:
            selector.register(connection, selectors.EVENT_WRITE)
            selector.select(1)


class Connections:
    """A pool that replaces broken connections, and keeps the password out of errors."""

    def __init__(self, url: str) -> None:
        # In a URL that is split wrongly, part of the password is taken for a host or a database,
        # and errors name those.
        authority, _, rest = url.partition("://")[2].partition("/")
        if authority.count("@") > 1 or "@" in rest.partition("?")[0]:
            raise WorkspaceError(_MALFORMED)
        try:
            self._settings: dict[str, Any] = _DEFAULTS | conninfo_to_dict(url)
        except (psycopg.Error, ValueError):
            raise WorkspaceError(_MALFORMED) from None
        if str(self._settings.get("port", "")).strip("0123456789,"):
            raise WorkspaceError(_MALFORMED)
        self._idle: list[Connection] = []

    @contextlib.contextmanager
    def borrow(self) -> Iterator[Connection]:
        """A connection on which each statement commits, unless it is in a `transaction()`."""
        try:
            connection = self._reuse() or self._connect()
            try:
                yield connection
            except BaseException:
                connection.close()
                raise
        except psycopg.Error as error:
            text = str(error).strip()
            if password := self._settings.get("password"):
                text = text.replace(password, "***")
            raise WorkspaceError(f"PostgreSQL: {text}") from None
        if len(self._idle) < _MAX_IDLE:
            self._idle.append(connection)
        else:
            connection.close()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _reuse(self) -> Connection | None:
        while True:
            try:
                connection = self._idle.pop()
            except IndexError:
                return None
            try:
                connection.execute("")
            except psycopg.Error:
                connection.close()
            else:
                return connection

    def _connect(self) -> Connection:
        connection = psycopg.connect(autocommit=True, prepare_threshold=None, **self._settings)
        # A machine that vanishes in the middle of an upload must not hold its rows for ever.
        connection.execute("SET idle_in_transaction_session_timeout = '60s'")
        return connection

"""Connections to PostgreSQL: reused, replaced when broken, and silent about the password."""

import contextlib
from collections.abc import Iterator
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from ..errors import WorkspaceError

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
    "the workspace's URL is malformed: write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
    "with any of @ / ? % in the password percent-encoded"
)


class Connections:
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

"""Requests over kept-alive HTTP connections. Proxy variables play no part."""

from __future__ import annotations

import http.client
import socket
from contextlib import suppress

from ._core import replies_in
from .errors import ProtocolError, TooLarge, Unauthorized, Unavailable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ._config import Config
    from ._core import Exchange

MAX_IDLE = 8
PASSING_STATUSES = {408, 429, 500, 502, 503, 504}


class Http:
    """`post` blocks, and may run on several threads at once."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._idle: list[http.client.HTTPConnection] = []
        self._busy: dict[Exchange, socket.socket] = {}
        self._closed = False

    def post(self, exchange: Exchange) -> dict[Any, dict[str, Any]]:
        """The replies by id. Raises `Unavailable` where trying again may help."""
        connection = self._connection()
        try:
            status, body = self._request(connection, exchange)
        except (OSError, http.client.HTTPException) as error:
            connection.close()
            raise Unavailable(f"HTTP: {str(error) or type(error).__name__}") from None
        finally:
            self._busy.pop(exchange, None)
        if self._closed or len(self._idle) >= MAX_IDLE:
            connection.close()
        else:
            self._idle.append(connection)
        with suppress(ValueError, RecursionError):
            if replies := replies_in(self._config.loads(body.decode())):
                return replies
        if status in PASSING_STATUSES:
            raise Unavailable(f"HTTP status {status}")
        problem = f"{self._config.http.url} answered with HTTP status {status} and no JSON-RPC"
        if status == 413:
            raise TooLarge(f"{problem}: raise the size limit of the proxy before the relay")
        if status in (401, 403):
            raise Unauthorized(problem)
        raise ProtocolError(f"{problem}: check that this is the relay's address")

    def drop_abandoned(self) -> None:
        """Hangs up on waits that nobody wants any more, so that they take nothing."""
        for exchange, sock in self._busy.copy().items():
            if self._unwanted(exchange):
                with suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._closed = True
        self.drop_abandoned()
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _unwanted(self, exchange: Exchange) -> bool:
        return self._closed or (exchange.first.waits and exchange.first.abandoned)

    def _connection(self) -> http.client.HTTPConnection:
        try:
            connection = self._idle.pop()
        except IndexError:
            address = self._config.http
            return http.client.HTTPConnection(address.host, address.port, self._config.silence)
        if connection.sock and not _still_open(connection.sock):
            connection.close()
        return connection

    def _request(
        self, connection: http.client.HTTPConnection, exchange: Exchange
    ) -> tuple[int, bytes]:
        if connection.sock is None:
            connection.connect()
        self._busy[exchange] = connection.sock
        if self._unwanted(exchange):
            raise ConnectionAbortedError
        connection.sock.settimeout(exchange.wait + self._config.silence)
        # A server that refuses a large body hangs up, but has said why.
        with suppress(BrokenPipeError, ConnectionResetError):
            connection.request("POST", self._config.http.path, exchange.body, self._config.headers)
        response = connection.getresponse()
        return response.status, response.read()


def _still_open(sock: socket.socket) -> bool:
    """An idle connection has nothing to read, unless the server has closed it."""
    sock.setblocking(False)
    try:
        sock.recv(1)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False

"""Requests over kept-alive HTTP connections."""

from __future__ import annotations

import http.client
import socket
from contextlib import suppress

from ..errors import ProtocolError, TooLarge, Unauthorized, Unavailable
from .core import NoAnswer, replies_in
from .route import LOGIN_STATUSES, TRANSIENT_STATUSES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .config import Config
    from .core import Exchange

MAX_IDLE = 8
#: A body is sent in pieces, because a timeout covers a whole `sendall` and links can be slow.
PIECE = 64 * 1024
_REASONS = {403: Unauthorized.reason, 413: TooLarge.reason}


class Http:
    """`post` blocks, and may run on several threads at once."""

    def __init__(self, config: Config) -> None:
        self._config, self._route = config, config.http
        # Plain HTTP is sent to a proxy without a tunnel, since many proxies tunnel only TLS.
        self._forwarder = None if self._route.secure else self._route.proxy
        self._path = self._route.url if self._forwarder else self._route.path
        self._headers = self._route.headers | config.headers
        self._headers |= self._forwarder.headers if self._forwarder else {}
        self._idle: list[http.client.HTTPConnection] = []
        self._busy: dict[Exchange, socket.socket] = {}
        self._closed = self._answered = False

    def post(self, exchange: Exchange) -> dict[Any, dict[str, Any]]:
        """The replies by id. Raises `Unavailable` where trying again may help."""
        connection = self._connection()
        try:
            status, body = self._request(connection, exchange)
        except (OSError, http.client.HTTPException) as error:
            connection.close()
            cause = str(error) or type(error).__name__
            if isinstance(error, ConnectionResetError) and not (
                self._answered or self._route.secure
            ):
                cause += " (a relay that serves TLS needs an https:// URL)"
            kind = NoAnswer if isinstance(error, (socket.timeout, TimeoutError)) else Unavailable
            raise kind(f"HTTP: {cause}") from None
        finally:
            self._busy.pop(exchange, None)
        if self._closed or len(self._idle) >= MAX_IDLE:
            connection.close()
        else:
            self._idle.append(connection)
        with suppress(ValueError, RecursionError):
            if replies := replies_in(self._config.loads(body.decode())):
                if status in _REASONS:  # A relay with only the base protocol gives no reason.
                    for reply in replies.values():
                        reply.get("error", {}).setdefault("data", {"reason": _REASONS[status]})
                return replies
        if status in TRANSIENT_STATUSES:
            raise Unavailable(f"HTTP status {status}")
        problem = f"{self._route} answered with HTTP status {status} and no JSON-RPC"
        if status == 413:
            raise TooLarge(f"{problem}: raise the size limit of the proxy in front of the relay")
        if status in (401, 403):
            raise Unauthorized(problem)
        raise ProtocolError(f"{problem}: check that this is the relay's address")

    def drop_abandoned(self) -> None:
        """Disconnects abandoned waits, so that they take no message, lock or job."""
        for exchange, sock in self._busy.copy().items():
            if self._unwanted(exchange):
                # An SSLSocket's own method would first take TLS from under the thread that uses it.
                with suppress(OSError):
                    socket.socket.shutdown(sock, socket.SHUT_RDWR)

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
            connection = http.client.HTTPConnection(self._route.host, self._route.port)
            connection.auto_open = False  # `Route.connect` makes the socket.
        if connection.sock and not _still_open(connection.sock):
            connection.close()
        return connection

    def _request(
        self, connection: http.client.HTTPConnection, exchange: Exchange
    ) -> tuple[int, bytes]:
        if connection.sock is None:
            connection.sock = self._route.connect(self._config.silence, not self._forwarder)
        self._busy[exchange] = connection.sock
        if self._unwanted(exchange):
            raise ConnectionAbortedError
        connection.sock.settimeout(exchange.wait + self._config.silence)
        body = exchange.body
        pieces = (body[at : at + PIECE] for at in range(0, len(body), PIECE))
        headers = {**self._headers, "Content-Length": b"%d" % len(body)}
        try:
            connection.request("POST", self._path, pieces, headers)
        except socket.timeout:
            raise
        except OSError:
            pass  # a server that refuses a large body hangs up, but has said why
        response = connection.getresponse()
        self._answered = True
        if self._forwarder and response.status in LOGIN_STATUSES:  # its page may end in a reset
            response.close()
            connection.close()
            raise self._forwarder.refusal(self._route.target, response.status)
        return response.status, response.read()


def _still_open(sock: socket.socket) -> bool:
    """An idle connection has nothing to read, unless the server has closed it."""
    sock.setblocking(False)
    try:
        socket.socket.recv(sock, 1)  # beneath TLS, if there is any
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False

"""Where the relay is, who is calling, and how long to wait and retry."""

from __future__ import annotations

import os

from .. import wire
from ..errors import ConfigError
from .route import HTTP, WEBSOCKET, Route

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .route import File

MIN_SILENCE, MAX_SILENCE = 1.0, 10.0


class Config:
    """The arguments of `connect`, checked and filled in from the environment."""

    def __init__(
        self,
        url: str | None = None,
        session_id: str | None = None,
        name: str | None = None,
        token: str | None = None,
        ws_url: str | None = None,
        transport: str = "auto",
        retry_for: float = 60.0,
        lease: float = 30.0,
        ca_file: File | None = None,
        own_relay: bool = False,
    ) -> None:
        self.session_id = session_id or _variable("SESSION_ID")
        self.token = token or _variable("AUTH_TOKEN")
        if url is None:
            # Only here does the environment name the caller: a supervisor that itself runs in a
            # sandbox must not speak to its own relay under its sandbox's name.
            url = _variable("RELAY_URL")
            name, ws_url = name or _variable("SANDBOX_NAME"), ws_url or _variable("WS_URL")
            own_relay = own_relay or _variable("OWN_RELAY") == "1"
            needed = {"RELAY_URL": url, "SESSION_ID": self.session_id, "AUTH_TOKEN": self.token}
            if missing := [f"SANDBANK_{key}" for key, value in needed.items() if not value]:
                raise ConfigError(
                    f"these environment variables are not set: {', '.join(missing)}. "
                    "`sandbank run` sets them in every sandbox, and `sandbank join` prints them. "
                    "You can also pass url, session_id and token to connect()"
                )
        if transport not in ("auto", "http", "websocket"):
            raise ConfigError(f"transport must be auto, http or websocket, not {transport!r}")
        if not retry_for >= 0:
            raise ConfigError(f"retry_for must be 0 seconds or more, not {retry_for!r}")
        if not 0.1 <= lease <= 86_400:
            raise ConfigError(f"lease must be from 0.1 to 86400 seconds, not {lease!r}")
        self.name, self.transport, self.retry_for, self.lease = name, transport, retry_for, lease
        #: The relay is part of this run and on this machine. If it is silent, then it has been
        #: suspended, and it will make up for the pause.
        self.own_relay = own_relay
        self.http = Route(url or "", ca_file, HTTP)
        self.ws = Route(ws_url or self.http.url.replace("http", "ws", 1), ca_file, WEBSOCKET)
        if self.http.secure and not self.ws.secure:
            raise ConfigError(
                f"{self.ws.url} would carry the token unencrypted, though the relay is at "
                f"{self.http.url}: give a wss:// URL, or leave out SANDBANK_WS_URL (ws_url)"
            )
        self.headers = _headers(self.session_id, self.name, self.token)
        self.loads: Callable[[str], Any] = wire.loads
        #: A connection that is silent for this many seconds counts as dead. This is short enough
        #: to leave time for further attempts within `retry_for`.
        self.silence = min(MAX_SILENCE, max(MIN_SILENCE, retry_for / 3))


def _variable(name: str) -> str | None:
    return os.environ.get(f"SANDBANK_{name}", "").strip() or None


def _headers(session_id: str | None, name: str | None, token: str | None) -> dict[str, bytes]:
    headers = {"Content-Type": b"application/json"}
    for header, argument, value in (
        ("X-Session-Id", "session_id", session_id),
        ("X-Sandbox-Name", "name", name),
        ("X-Auth-Token", "token", token),
    ):
        if value:
            if any(c < " " or c == "\x7f" or "\ud800" <= c <= "\udfff" for c in value):
                raise ConfigError(f"{argument} must be text without control characters")
            headers[header] = value.encode()
    return headers

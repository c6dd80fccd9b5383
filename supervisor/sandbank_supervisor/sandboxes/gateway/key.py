"""An API key that the gateway adds to a sandbox's requests, so that the sandbox never has it."""

import base64
import contextlib
import re
import secrets
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Protocol
from urllib.parse import quote

import h11

from ...redaction import SHORTEST_SECRET, Redactor
from .http import Headers, Refused
from .requests import checked_headers

_DROPPED_HEADERS = (b"accept-encoding", b"upgrade")
"""Without these, the gateway can read every response."""
_LIST_HEADERS = (b"anthropic-beta",)
"""A custom header replaces the sandbox's header of the same name, but adds to one of these."""
_SECRET_HEADER = re.compile("auth|key|token|secret|cookie|password", re.IGNORECASE)
_SCHEME = re.compile("^(Basic|Bearer) ", re.IGNORECASE)


class MeteredCall(Protocol):
    """Finds out what one request to a model costs."""

    def check_request(self, path: str, body: bytes | None) -> bytes:
        """Return the body to send, or raise Refused. `body` is None if it is too large to read."""

    def mark_sent(self) -> None:
        """The service may charge for the request from now on."""

    async def read_response(self, status: int, body: bytes) -> None: ...

    def read_stream(self, body: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        """Read a response of server-sent events, and yield what the client is to get."""


@dataclass(frozen=True, eq=False)
class Key:
    """The sandbox sends `substitute` in place of `secret`. Only this gateway accepts it."""

    secret: str = field(repr=False)
    requests: Sequence[str] = ("* /**",)
    """The requests that pass, such as `POST /v1/messages`. `requests.py` has the wildcards."""
    headers: Sequence[str] = ("authorization", "x-api-key")
    """The headers in which the substitute is replaced."""
    query_parameter: str | None = None
    """The parameter of the URL in which the substitute is replaced, if there is one."""
    custom_headers: Sequence[tuple[str, str]] = field(default=(), repr=False)
    """Headers that are added to every request."""
    meter: Callable[[], AbstractAsyncContextManager[MeteredCall]] | None = None
    """Entered for each request, if the service is a model's."""
    substitute: str = field(default_factory=lambda: f"sandbank-{secrets.token_hex(16)}", repr=False)

    def authorize(self, request: h11.Request, host: bytes) -> tuple[str, Headers]:
        """The target and the headers to send to `host`, with the real key. Raises Refused."""
        target = request.target.decode()
        path, mark, query = target.partition("?")
        sent = checked_headers(request, self.requests, host, _DROPPED_HEADERS)
        names = [name.lower().encode() for name in self.headers]
        headers = [(n, self._with_secret(v) if n.lower() in names else v) for n, v in sent]
        keyed_target = path + mark + "&".join(map(self._in_parameter, query.split("&")))
        if (keyed_target, headers) == (target, sent):
            raise Refused(
                "the request lacks this sandbox's substitute for the key, "
                f"in the header {' or '.join(self.headers)}"
            )

        custom = [(name.encode(), value.encode()) for name, value in self.custom_headers]
        replaced = {name.lower() for name, _ in custom}.difference(_LIST_HEADERS)
        headers = [(name, value) for name, value in headers if name.lower() not in replaced]
        return keyed_target, [*headers, *custom, (b"Accept-Encoding", b"identity")]

    def add_to(self, redactor: Redactor, sent: Iterable[tuple[bytes, bytes]] = ()) -> None:
        """Have `redactor` hide the key, and the credentials among the custom headers.

        `sent` is a request's headers. A Basic login in them holds the key in Base64.
        """
        custom = [value for name, value in self.custom_headers if _SECRET_HEADER.search(name)]
        logins = [v.decode("latin-1").rstrip("=") for _, v in sent if v.startswith(b"Basic ")]
        for value in (self.secret, *(_SCHEME.sub("", value) for value in (*custom, *logins))):
            if len(value) >= SHORTEST_SECRET:  # Local model servers take a key such as "none".
                redactor.add_secret(value)

    def _with_secret(self, value: bytes) -> bytes:
        substitute, secret = self.substitute.encode(), self.secret.encode()
        scheme, _, encoded = value.partition(b" ")
        if scheme.lower() == b"basic":
            with contextlib.suppress(ValueError):
                if substitute in (login := base64.b64decode(encoded)):
                    return b"Basic " + base64.b64encode(login.replace(substitute, secret, 1))
        return value.replace(substitute, secret, 1)

    def _in_parameter(self, pair: str) -> str:
        if self.query_parameter and pair == f"{self.query_parameter}={self.substitute}":
            return f"{self.query_parameter}={quote(self.secret, safe='')}"
        return pair

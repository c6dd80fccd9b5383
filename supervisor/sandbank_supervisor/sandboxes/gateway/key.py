"""An API key that the gateway adds to a sandbox's requests, so that the sandbox never has it."""

import base64
import contextlib
import re
import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Protocol
from urllib.parse import quote, unquote

import h11

from ...redaction import SHORTEST_SECRET, Redactor
from .http import Headers, Refused, outgoing_headers

_DROPPED_HEADERS = (
    # The gateway must be able to read the response.
    *(b"accept-encoding", b"upgrade"),
    # Some servers let these replace the method or the path that the gateway has checked.
    *(b"x-http-method-override", b"x-http-method", b"x-method-override"),
    *(b"x-original-url", b"x-rewrite-url"),
)
_LIST_HEADERS = (b"anthropic-beta",)
"""A custom header replaces the sandbox's header of the same name, but adds to one of these."""
_SECRET_HEADER = re.compile("auth|key|token|secret|cookie|password", re.IGNORECASE)
_WAY_OUT_OF_A_PATH = re.compile(r"/\.\.(?:[/;]|$)|[\\#]|%2e", re.IGNORECASE)


class MeteredCall(Protocol):
    """Finds out what one request to a model costs."""

    def check_request(self, path: str, body: bytes) -> bytes:
        """Return the body to send to the service, or raise Refused."""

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
    """The requests that pass, such as `POST /v1/messages`. See `matches` for the wildcards."""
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
        method, target = request.method.decode(), request.target.decode()
        path, mark, query = target.partition("?")
        if not any(matches(pattern, method, path) for pattern in self.requests):
            shown = f"{method} {path}"[:200]
            raise Refused(f"this key in `secrets` is for {', '.join(self.requests)}, not {shown}")

        sent = outgoing_headers(request, host, _DROPPED_HEADERS)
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

    def add_to(self, redactor: Redactor) -> None:
        """Have `redactor` hide the key, and the credentials among the custom headers."""
        values = [value for name, value in self.custom_headers if _SECRET_HEADER.search(name)]
        for value in (self.secret, *(value.removeprefix("Bearer ") for value in values)):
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


def matches(pattern: str, method: str, path: str) -> bool:
    """Whether a request is of the kind `METHOD /path`.

    The method may be `*`. In the path, `*` stands for a part of one segment, and `**` for anything.
    """
    wanted_method, _, wanted_path = pattern.partition(" ")
    expression = re.escape(unquote(wanted_path)).replace(r"/\*\*", "(/.*)?").replace(r"\*\*", ".*")
    path = unquote(path)
    return (
        wanted_method in ("*", method)
        and path.startswith("/")
        and not _WAY_OUT_OF_A_PATH.search(path)
        and re.fullmatch(expression.replace(r"\*", "[^/;?]*"), path) is not None
    )

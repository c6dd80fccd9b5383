"""An API key that the gateway adds to a sandbox's requests, so that the sandbox never has it."""

import re
import secrets
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import h11

from .http import Headers, Refused

KEY_HEADERS = (b"x-api-key", b"authorization")

ReadResponse = Callable[[bytes], Awaitable[None]]
MeterRequest = Callable[[], AbstractAsyncContextManager[ReadResponse]]
"""Entered for each request, and given its response's body. It raises PermissionError to refuse."""


@dataclass(frozen=True)
class Key:
    """The sandbox sends `substitute` in place of `secret`. Only this gateway accepts it."""

    secret: str = field(repr=False)
    paths: frozenset[str]
    meter: MeterRequest
    substitute: str = field(default_factory=lambda: f"sandbank-{secrets.token_hex(16)}", repr=False)

    @classmethod
    def for_paths(cls, secret: str, url: str, paths: Iterable[str], meter: MeterRequest) -> "Key":
        """A key for POST requests to these paths below `url`, and for no others."""
        check_secret(secret)
        base = urlsplit(url).path.rstrip("/")
        return cls(secret, frozenset(base + path for path in paths), meter)

    def authorize(self, request: h11.Request, headers: Headers) -> Headers:
        """Return `headers` with the real key in them, or raise Refused."""
        path = request.target.partition(b"?")[0].decode()
        if request.method != b"POST" or path not in self.paths:
            raise Refused(f"it passes on only POST to {', '.join(sorted(self.paths))}")
        substitute, secret = self.substitute.encode(), self.secret.encode()
        authorized = [
            (name, value.replace(substitute, secret, 1) if name.lower() in KEY_HEADERS else value)
            for name, value in headers
        ]
        if authorized == headers:
            raise Refused("the request lacks this sandbox's substitute for the key")
        return authorized


def check_secret(secret: str) -> None:
    if not re.fullmatch(r"[!-~]+", secret):
        raise ValueError("a key has only visible ASCII characters")

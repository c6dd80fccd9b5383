"""A key that a gateway adds to a sandbox's requests, so that the sandbox never has it."""

import re
import secrets
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from urllib.parse import urlsplit

_REQUEST = re.compile(rb"POST (?P<path>[^?\s]+)(\?[\w=&.-]*)? HTTP/1\.1")
_HEADER = re.compile(rb"[\w-]+:[\t -~]*")
_CARRIERS = (b"x-api-key:", b"authorization:")

Reading = Callable[[bytes], Awaitable[None]]
Toll = Callable[[], AbstractAsyncContextManager[Reading]]
"""Entered for each request, and shown its answer's body. It raises PermissionError to refuse."""


@dataclass(frozen=True)
class Key:
    """The sandbox sends `stand_in` in its place, which is worth nothing but at this gateway."""

    secret: str = field(repr=False)
    paths: frozenset[str]
    toll: Toll
    stand_in: str = field(default_factory=lambda: f"sandbank-{secrets.token_hex(16)}", repr=False)

    @classmethod
    def for_paths(cls, secret: str, url: str, paths: Iterable[str], toll: Toll) -> "Key":
        """A key for POST requests to these paths below `url`, and for no others."""
        check_secret(secret)
        base = urlsplit(url).path.rstrip("/")
        return cls(secret, frozenset(base + path for path in paths), toll)

    def added_to(self, first: bytes, headers: list[bytes]) -> list[bytes]:
        """A request's headers with the key in them. Raises PermissionError if it may not pass."""
        request = _REQUEST.fullmatch(first)
        if not request or request["path"].decode("latin-1") not in self.paths:
            raise PermissionError(f"it passes on only POST to {', '.join(sorted(self.paths))}")
        if not all(_HEADER.fullmatch(header) for header in headers):
            raise PermissionError("a header is malformed")
        stand_in, secret = self.stand_in.encode(), self.secret.encode()
        keyed = [
            header.replace(stand_in, secret, 1) if header.lower().startswith(_CARRIERS) else header
            for header in headers
        ]
        if keyed == headers:
            raise PermissionError("the request lacks this sandbox's stand-in for the key")
        return keyed


def check_secret(secret: str) -> None:
    if not re.fullmatch(r"[!-~]+", secret):
        raise ValueError("a key has only visible ASCII characters")

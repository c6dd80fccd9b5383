"""A key that a gateway adds to a sandbox's requests, so that the sandbox never has it."""

import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from urllib.parse import urlsplit

_REQUEST = re.compile(rb"POST (?P<path>[^?\s]+)(\?[\w=&.-]*)? HTTP/1\.1")
_HEADER = re.compile(rb"[\w-]+:[\t -~]*")
_CARRIERS = (b"x-api-key:", b"authorization:")


@dataclass(frozen=True)
class Key:
    """The sandbox sends `stand_in` in its place, which is worth nothing but at this gateway."""

    secret: str = field(repr=False)
    paths: frozenset[str]
    stand_in: str = field(default_factory=lambda: f"sandbank-{secrets.token_hex(16)}", repr=False)

    @classmethod
    def for_paths(cls, secret: str, url: str, paths: Iterable[str]) -> "Key":
        """A key for POST requests to these paths below `url`, and for no others."""
        if not re.fullmatch(r"[!-~]+", secret):
            raise ValueError("a key has only visible ASCII characters")
        base = urlsplit(url).path.rstrip("/")
        return cls(secret, frozenset(base + path for path in paths))

    def added_to(self, head: bytes) -> bytes:
        """The head of a request with the key in it. Raises PermissionError if it may not pass."""
        first, *headers = head.removesuffix(b"\r\n\r\n").split(b"\r\n")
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
        return b"\r\n".join([first, *keyed, b"", b""])

"""Limits a port to some requests, which are given as patterns such as `GET /repos/me/**`.

The method may be `*`. In the path, `*` stands for a part of one segment, and `**` for anything.
"""

import re
from collections.abc import Iterable, Sequence
from urllib.parse import unquote

import h11

from .http import Headers, Refused, outgoing_headers

_OVERRIDING_HEADERS = (
    *(b"x-http-method-override", b"x-http-method", b"x-method-override"),
    *(b"x-original-url", b"x-rewrite-url"),
)
"""Some servers let these replace the method or the path that the gateway has checked."""
_WAY_OUT_OF_A_PATH = re.compile(r"/\.\.(?:[/;]|$)|[\\#]|%2e", re.IGNORECASE)


def checked_headers(
    request: h11.Request, patterns: Sequence[str], host: bytes, drop: Iterable[bytes] = ()
) -> Headers:
    """As `outgoing_headers`, but raises Refused unless the request matches one of `patterns`."""
    method, path = request.method.decode(), request.target.decode().partition("?")[0]
    if not any(matches(pattern, method, path) for pattern in patterns):
        shown = f"{method} {path}"[:200]
        allowed = ", ".join(patterns) or "no request"
        raise Refused(f"{shown} is not allowed at this address, which accepts: {allowed}")
    # An upgrade to another protocol, such as HTTP/2, would carry requests that are not checked.
    upgrades = [value.lower() for name, value in request.headers if name == b"upgrade"]
    other_upgrade = [] if upgrades == [b"websocket"] else [b"upgrade"]
    return outgoing_headers(request, host, [*drop, *other_upgrade, *_OVERRIDING_HEADERS])


def matches(pattern: str, method: str, path: str) -> bool:
    """Whether a request is of the kind `METHOD /path`."""
    wanted_method, _, wanted_path = pattern.partition(" ")
    expression = re.escape(unquote(wanted_path)).replace(r"/\*\*", "(/.*)?").replace(r"\*\*", ".*")
    path = unquote(path)
    return (
        wanted_method in ("*", method)
        and path.startswith("/")
        and not _WAY_OUT_OF_A_PATH.search(path)
        and re.fullmatch(expression.replace(r"\*", "[^/;?]*"), path) is not None
    )

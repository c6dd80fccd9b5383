"""What the relay reads from the headers of a request or an upgrade."""

from collections.abc import Mapping
from functools import lru_cache
from urllib.parse import urlsplit

import msgspec

from ..node.connection import Credentials
from ..rpc import errors
from ..rpc.params import Name
from ..settings import Settings, is_loopback

Headers = Mapping[bytes, bytes]  # names in lower case


def credentials_in(headers: Headers) -> Credentials:
    token, name = _text(headers.get(b"x-auth-token")), _text(headers.get(b"x-sandbox-name"))
    return Credentials(_session_id(headers.get(b"x-session-id")), token, name)


@lru_cache(maxsize=1024)  # the check takes a twentieth of a whole request
def _session_id(value: bytes | None) -> str | None:
    session = _text(value)
    try:
        msgspec.convert(session, Name | None)
    except msgspec.ValidationError:
        message = "X-Session-Id must be 1 to 512 characters, without control characters"
        raise errors.RpcError(errors.INVALID_REQUEST, message, status=400) from None
    return session


def check_origin(headers: Headers, settings: Settings) -> None:
    """Keeps web pages other than the relay's own from calling it."""
    origin = _text(headers.get(b"origin"))
    if (
        origin is None
        or origin.lower() in settings.allowed_origins
        or _is_own(origin, headers, settings)
    ):
        return
    message = "This Origin is not allowed: add it to SANDBANK_ALLOWED_ORIGINS"
    raise errors.RpcError(errors.INVALID_REQUEST, message, status=403, reason="forbidden")


def _is_own(origin: str, headers: Headers, settings: Settings) -> bool:
    try:
        parts = urlsplit(origin.lower())
    except ValueError:
        return False
    if parts.netloc != (_text(headers.get(b"host")) or "?").lower():
        return False
    # Any site can point its name at 127.0.0.1. Without an admin token, it could create sessions.
    return settings.admin_token is not None or is_loopback(parts.hostname or "")


def _text(value: bytes | None) -> str | None:
    if not value:
        return None
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.decode("latin-1")

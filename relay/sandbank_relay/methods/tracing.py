"""W3C Trace Context on a message. What is not valid is dropped, and the message goes on."""

import re

from msgspec import DecodeError, Raw
from msgspec.json import decode

from .. import limits

# Only a version after 00 may have further fields.
_PARENT = re.compile(
    r"(?!ff|00.{54})[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}(-[!-~]*)?"
)
_MEMBER = re.compile(r"[a-z0-9][a-z0-9_*/@-]{0,255}=[ -<>-~]{1,256}")
_MEMBERS = 32


def valid(traceparent: Raw, tracestate: Raw) -> tuple[str | None, str | None]:
    parent = _text(traceparent)
    if len(parent) > limits.TRACE_LENGTH or not _PARENT.fullmatch(parent):
        return None, None
    listed = (member.strip(" \t") for member in _text(tracestate).split(",", _MEMBERS)[:_MEMBERS])
    members = [member for member in listed if _MEMBER.fullmatch(member)]
    while len(state := ",".join(members)) > limits.TRACE_LENGTH:
        members.pop()
    return parent, state or None


def _text(value: Raw) -> str:
    try:
        return (decode(value, type=str | None) or "").strip()
    except (DecodeError, UnicodeDecodeError):
        return ""

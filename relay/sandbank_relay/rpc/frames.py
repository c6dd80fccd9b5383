"""From the bytes of a request to calls, and from results to bytes."""

import re
from codecs import BOM_UTF8
from itertools import accumulate
from typing import Literal

import msgspec
from msgspec import Raw, Struct
from msgspec.json import Decoder, encode

from .. import limits
from .errors import INVALID_REQUEST, PARSE_ERROR, RpcError

NULL = Raw(b"null")
OK = Raw(b'{"ok":true}')
SUCCESS = b'{"jsonrpc":"2.0","id":%b,"result":%b}'


class Request(Struct, gc=False):
    """One call. An empty `id` makes it a notification."""

    jsonrpc: Literal["2.0"]
    method: str
    params: Raw = Raw(b"{}")
    id: Raw = Raw()


class Frame(Struct, gc=False):
    """A request body or a WebSocket message. None stands for a member that is not a request."""

    requests: list[Request | None]
    is_batch: bool
    size: int


_FRAME: Decoder[Request | list[Request]] = Decoder(Request | list[Request])
_ANY_JSON = Decoder(Raw)
_ID_STARTS = frozenset(b'"-0123456789n')
_PARAMS_STARTS = frozenset(b"{[n")


def parse(data: bytes) -> Frame:
    """Raises `RpcError` where the frame as a whole is at fault."""
    data = data.removeprefix(BOM_UTF8)
    if nests_deeper(data, limits.NESTING):
        raise RpcError(INVALID_REQUEST, f"The request nests deeper than {limits.NESTING} levels")
    try:
        if not data.isascii():
            data.decode()
        try:
            parsed = _FRAME.decode(data)
        except msgspec.DecodeError:
            return _parse_members(hide_lone_surrogates(data))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RpcError(PARSE_ERROR, f"Not UTF-8 JSON: {error}", status=400) from None
    if isinstance(parsed, Request):
        return Frame([_well_formed(parsed)], False, len(data))
    _check_batch(len(parsed))
    return Frame(list(map(_well_formed, parsed)), True, len(data))


def _parse_members(data: bytes) -> Frame:
    """Parses a batch member by member, so that an invalid member fails alone. This is slower."""
    whole = _ANY_JSON.decode(data)
    is_batch = data.lstrip().startswith(b"[")
    members = msgspec.json.decode(data, type=list[Raw]) if is_batch else [whole]
    _check_batch(len(members))
    return Frame([_parse_member(member) for member in members], is_batch, len(data))


def _parse_member(member: Raw) -> Request | None:
    try:
        return _well_formed(msgspec.json.decode(member, type=Request))
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def _well_formed(request: Request) -> Request | None:
    if request.id and bytes(request.id)[0] not in _ID_STARTS:
        return None
    return request if bytes(request.params)[0] in _PARAMS_STARTS else None


def _check_batch(size: int) -> None:
    if not 0 < size <= limits.CALLS_IN_BATCH:
        message = f"A batch holds 1 to {limits.CALLS_IN_BATCH:,} calls, not {size:,}"
        raise RpcError(INVALID_REQUEST, message)


def not_a_request() -> RpcError:
    example = '{"jsonrpc": "2.0", "id": 1, "method": "context.keys", "params": {}}'
    return RpcError(INVALID_REQUEST, f"Not a JSON-RPC 2.0 request, such as {example}")


def success(id: Raw, result: object) -> bytes:
    return SUCCESS % (id, encode(result))


def failure(id: Raw, error: RpcError) -> bytes:
    return b'{"jsonrpc":"2.0","id":%b,"error":%b}' % (id, encode(error.body))


def notification(method: bytes, params: bytes | Raw) -> bytes:
    return b'{"jsonrpc":"2.0","method":"%b","params":%b}' % (method, params)


def array(items: list[bytes]) -> bytes:
    return b"[%b]" % b",".join(items)


# msgspec refuses the escape of a lone surrogate, which JavaScript writes for a string cut inside an
# emoji, yet it lets bytes that are not UTF-8 through a `Raw`. So on the way in, the `\u` of such an
# escape becomes the byte 0xFF, which valid text never holds, and on the way out it changes back.
_MARK = b"\xff"
_ESCAPE = re.compile(
    rb"\\(?:ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(?-i:u)(d[89a-f][0-9a-f]{2})|\\)", re.IGNORECASE
)
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_UP_AND_DOWN = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


def hide_lone_surrogates(text: bytes) -> bytes:
    return _ESCAPE.sub(lambda match: _MARK + match[1] if match[1] else match[0], text)


def restore_lone_surrogates(text: bytes) -> bytes:
    return text.replace(_MARK, b"\\u")


def nests_deeper(text: bytes, limit: int) -> bool:
    # `replace` finds a byte four times as fast as `count` does.
    if len(text) - len(text.replace(b"[", b"").replace(b"{", b"")) <= limit:
        return False
    structure = text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    outside_strings = b"".join(structure.replace(b'""', b"").split(b'"')[::2])
    steps = memoryview(outside_strings.translate(_UP_AND_DOWN)).cast("b")
    return max(accumulate(steps), default=0) > limit

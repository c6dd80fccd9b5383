"""The checks on JSON text that msgspec does not make, and a way round one that it does.

msgspec refuses the escape of a lone surrogate, which JavaScript writes for a string cut inside an
emoji, yet it lets bytes that are not UTF-8 through a `Raw`. So on the way in, the `\\u` of such an
escape becomes the byte 0xFF, which valid text never holds, and on the way out it changes back.
"""

import re
from array import array
from itertools import accumulate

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
    if text.count(b"[") + text.count(b"{") <= limit:
        return False
    structure = text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    outside_strings = b"".join(structure.replace(b'""', b"").split(b'"')[::2])
    steps = array("b", outside_strings.translate(_UP_AND_DOWN))
    return max(accumulate(steps), default=0) > limit

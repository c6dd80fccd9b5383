"""A shortcut for the usual WebSocket frame: one whole text message.

`websockets` takes a fifth of the relay's time to read and write those. Every other frame, and so
every fault in one, is still left to it.
"""

from collections.abc import Callable
from struct import Struct

try:
    from websockets.speedups import apply_mask
except ImportError:  # it was installed without its C part
    from websockets.utils import apply_mask

_FINAL, _CONTROL, _MASKED = 0x80, 0x08, 0x80
_WHOLE_TEXT = _FINAL | 0x01
_MEDIUM, _LONG = 126, 127  # in place of a length: the next two bytes have it, or the next eight
_MEDIUM_HEAD, _LONG_HEAD = Struct("!BBH"), Struct("!BBQ")


def text_frame(text: bytes) -> bytes:
    size = len(text)
    if size < _MEDIUM:
        return b"%c%c%b" % (_WHOLE_TEXT, size, text)
    if size <= 0xFFFF:
        return _MEDIUM_HEAD.pack(_WHOLE_TEXT, _MEDIUM, size) + text
    return _LONG_HEAD.pack(_WHOLE_TEXT, _LONG, size) + text


class Splitter:
    """Follows the frames that a client sends.

    A text message that came whole in one read goes to `on_text`. The bytes of all other frames go
    to `on_other`, as they come.
    """

    __slots__ = ("_head", "_in_message", "_largest", "_on_other", "_on_text", "_remaining")

    def __init__(
        self, on_text: Callable[[bytes], None], on_other: Callable[[bytes], None], largest: int
    ) -> None:
        self._on_text, self._on_other, self._largest = on_text, on_other, largest
        self._head = b""  # the start of a frame whose length is not known yet
        self._remaining = 0  # bytes of the current frame that are yet to go to `on_other`
        self._in_message = False

    def feed(self, data: bytes) -> None:
        if self._head:
            data, self._head = self._head + data, b""
        at, end = 0, len(data)
        while at < end:
            if self._remaining:
                part = data[at : at + self._remaining]
                at, self._remaining = at + len(part), self._remaining - len(part)
                self._on_other(part)
                continue
            second = data[at + 1] if at + 1 < end else 0
            size = second & ~_MASKED
            mask = at + (2 if size < _MEDIUM else 4 if size == _MEDIUM else 10)
            if mask > end:
                self._head = data[at:]
                return
            if size >= _MEDIUM:
                size = int.from_bytes(data[at + 2 : mask])
            first, start = data[at], mask + 4 if second & _MASKED else mask
            is_usual = first == _WHOLE_TEXT and second & _MASKED and not self._in_message
            if is_usual and start + size <= end and size <= self._largest:
                at = start + size
                self._on_text(apply_mask(data[start:at], data[mask:start]))
            else:
                self._remaining = start + size - at
                if not first & _CONTROL:
                    self._in_message = not first & _FINAL

"""Turns a file into the text that a model sees, and changed text back into the file's own form.

A model sees neither a byte order mark nor the carriage returns of CRLF, so it cannot keep them.
"""

import codecs
import re
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property
from itertools import islice

BOM = "\ufeff"
_UTF_16 = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
_LINE_END = re.compile(r"\r?\n")


def plain(text: str) -> str:
    """The text with LF in place of each CRLF."""
    return text.replace("\r\n", "\n")


@dataclass(frozen=True)
class TextFile:
    raw: str = ""
    """The content without the byte order mark. Bytes that are not UTF-8 are lone surrogates."""
    encoding: str = "utf-8"
    mark: str = ""
    is_unicode: bool = True
    """False if the file is in some other encoding, such as Windows-1252."""

    @classmethod
    def decode(cls, data: bytes) -> "TextFile | None":
        """Returns None for a binary file."""
        encoding = _UTF_16.get(data[:2], "utf-8")
        try:
            text, is_unicode = data.decode(encoding), True
        except UnicodeDecodeError:
            encoding = "utf-8"
            text, is_unicode = data.decode(encoding, "surrogateescape"), False
        mark = BOM if text.startswith(BOM) else ""
        return None if "\0" in text else cls(text.removeprefix(mark), encoding, mark, is_unicode)

    @cached_property
    def text(self) -> str:
        """What the model sees."""
        return plain(self.raw)

    def with_content(self, content: str) -> bytes:
        """The file with all of its text replaced."""
        ends = _LINE_END.findall(self.raw)
        return self._encode(
            _with_line_ends(content.removeprefix(self.mark), self.text, ends, _usual(ends))
        )

    def with_replacement(self, old: str, new: str) -> bytes:
        """The file with `new` in place of each `old` in `text`. All other bytes stay the same."""
        all_ends = _LINE_END.findall(self.raw)
        ends, pieces = iter(all_ends), []
        *before_each, rest = self.text.split(old)
        position = 0  # The number of line ends before the text that is being replaced.
        for kept in before_each:
            pieces.append(re.sub("\n", lambda _: next(ends), kept))
            position += kept.count("\n")
            nearest = all_ends[min(position, len(all_ends) - 1)] if all_ends else "\n"
            replaced_ends = list(islice(ends, old.count("\n")))
            pieces.append(_with_line_ends(new, old, replaced_ends, nearest))
            position += len(replaced_ends)
        pieces.append(re.sub("\n", lambda _: next(ends), rest))
        return self._encode("".join(pieces))

    def _encode(self, raw: str) -> bytes:
        errors = "strict" if self.is_unicode else "surrogateescape"
        return (self.mark + raw).encode(self.encoding, errors)


def _usual(ends: list[str]) -> str:
    return "\r\n" if 2 * ends.count("\r\n") > len(ends) else "\n"


def _with_line_ends(new: str, old: str, old_ends: list[str], default: str) -> str:
    """Ends each line of `new` as the line of `old` that it stands for, or else with `default`.

    A CRLF that `new` contains is taken as intended, and is kept.
    """
    *lines, unended = new.split("\n")
    ends = [default] * len(lines)
    if set(old_ends) - {default}:
        matcher = SequenceMatcher(None, old.split("\n")[:-1], plain(new).split("\n")[:-1])
        for _, old_start, old_stop, start, stop in matcher.get_opcodes():
            count = min(old_stop - old_start, stop - start)
            ends[start : start + count] = old_ends[old_start : old_start + count]
    pairs = zip(lines, ends, strict=True)
    return "".join(line + ("\n" if line.endswith("\r") else end) for line, end in pairs) + unended

"""Text from agents, made safe to show in a terminal."""

import unicodedata

# Control characters, halves of surrogate pairs, line breaks, and marks that reorder a line.
_UNSAFE_CATEGORIES = {"Cc", "Cs", "Zl", "Zp"}
_DIRECTION_CONTROLS = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


def escaped(line: str) -> str:
    """Replaces each character that could control a terminal with its Python escape sequence."""
    return line if line.isprintable() else "".join(map(_escaped_character, line.expandtabs()))


def escaped_lines(text: str) -> list[str]:
    return [escaped(line) for line in text.replace("\r\n", "\n").rstrip("\n").split("\n")]


def _escaped_character(character: str) -> str:
    unsafe = (
        unicodedata.category(character) in _UNSAFE_CATEGORIES
        or unicodedata.bidirectional(character) in _DIRECTION_CONTROLS
    )
    return ascii(character)[1:-1] if unsafe else character

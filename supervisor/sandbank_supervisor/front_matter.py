"""Reads Markdown files that begin with YAML front matter: skills, and types of sub-agent."""

import codecs
import re
from typing import Any

MAX_BYTES = 256 << 10
MAX_FRONT_MATTER_BYTES = 32 << 10
MAX_DEPTH = 16

_PARTS = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$(.*)", re.DOTALL | re.MULTILINE)
_KEY = re.compile(r"^([A-Za-z][\w-]*)[ \t]*:", re.MULTILINE)


class NoFrontMatter(ValueError):
    """The file does not begin with front matter."""


def decoded(content: bytes, errors: str = "replace") -> str:
    """The text of a file in UTF-8 or UTF-16, without a byte order mark, and with LF line ends."""
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if is_utf16 else "utf-8-sig", errors)
    return re.sub(r"\r\r\n|\r\n?", "\n", text)


def split_front_matter(content: bytes) -> tuple[dict[str, Any], str]:
    """Returns the fields and the text after them, or raises ValueError.

    Keys are in lower case, with `_` for `-`. Values are strings, or lists or maps of strings.
    """
    if len(content) > MAX_BYTES:
        raise ValueError(f"it is over {MAX_BYTES:,} bytes: move detail to files beside it")
    try:
        text = decoded(content, "strict")
    except UnicodeDecodeError:
        raise ValueError("its encoding is not supported: save it as UTF-8") from None
    if not (found := _PARTS.match(text)):
        raise NoFrontMatter("it must start with YAML front matter between two lines of ---")
    head = found[1].replace("\xa0", " ")
    if len(head.encode()) > MAX_FRONT_MATTER_BYTES:
        raise ValueError(f"its front matter is over {MAX_FRONT_MATTER_BYTES:,} bytes")
    if not (fields := _as_yaml(head) or _key_by_key(head)):
        raise ValueError("its front matter must have the lines `name: ...` and `description: ...`")
    return {key.lower().replace("-", "_"): value for key, value in fields.items()}, found[2]


def names_in(value: object) -> list[str]:
    """The items of a list, or the words of a text such as `Bash(git add:*), Read`."""
    text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
    return re.findall(r"(?:\([^()]*\)|[^\s,])+", text)


def _key_by_key(head: str) -> dict[str, Any]:
    """Reads front matter such as `description: Use when: ...`, which other tools accept.

    Each key is parsed by itself, and a value that is not valid YAML is taken as plain text.
    """
    fields: dict[str, Any] = {}
    _, *keys_and_values = _KEY.split(head)
    for key, value in zip(keys_and_values[::2], keys_and_values[1::2], strict=True):
        fields = (_as_yaml(f"{key}:{value}") or {key: " ".join(value.split())}) | fields
    return fields


def _as_yaml(text: str) -> dict[str, Any] | None:
    """Returns None unless the text is a YAML map. The limit on depth keeps the parser quick."""
    import yaml  # It is slow to import, and most commands have no use for it.

    depth = 0
    try:
        for event in yaml.parse(text, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise ValueError(f"front matter nests at most {MAX_DEPTH} levels deep")
        # This loader keeps every value as text, so `name: 2048` and `version: 1.10` stay as typed.
        fields = yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError:
        return None
    return fields if isinstance(fields, dict) else None

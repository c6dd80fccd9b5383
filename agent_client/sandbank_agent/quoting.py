"""Other agents' text as a model reads it: marked as theirs, and unable to forge such a mark."""

from __future__ import annotations

from . import wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .inbox import MessageFields

#: The folder, within a working folder, that keeps the whole of each value that was cut.
STASH = ".sandbank/output"

_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&quot;", "'": "&#x27;"})


def quoted(value: object) -> str:
    """One line of JSON without a `<`, so it can neither end nor begin a mark."""
    return wire.dumps(value).decode().replace("<", "\\u003c")


def marked(tag: str, attributes: dict[str, str], body: str) -> str:
    """`body` is what `quoted` returns, or a `cut` of that."""
    listed = "".join(f' {key}="{value.translate(_ESCAPES)}"' for key, value in attributes.items())
    return f"<{tag}{listed}>\n{body}\n</{tag}>"


def attributes_of(message: MessageFields) -> dict[str, str]:
    attributes = {"from": message.sender, "type": message.type}
    if message.priority == "steer":
        attributes["priority"] = "steer"
    if message.ask:
        attributes["question_id"] = message.id
    return attributes


def cut(text: str, limit: int) -> str:
    """The head and the tail, `limit` characters together, around a count of the rest."""
    if len(text) <= limit:
        return text
    tail = len(text) - limit // 2
    return f"{text[: limit - limit // 2]}\n[{len(text) - limit} characters cut]\n{text[tail:]}"


def whole(value: object) -> bytes:
    """For the file that holds what a `cut` left out."""
    return value.encode(errors="backslashreplace") if isinstance(value, str) else wire.dumps(value)

"""Formats text from other agents for a model, in tags that the text itself cannot forge."""

from __future__ import annotations

from . import wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .inbox import MessageFields

#: The folder, within a working folder, that keeps the whole of each value that was cut.
STASH = ".sandbank/output"

_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&quot;", "'": "&#x27;"})


def quoted(value: object) -> str:
    """Returns one line of JSON without a `<`, so that it can neither close nor open a tag."""
    return wire.dumps(value).decode().replace("<", "\\u003c")


def marked(tag: str, attributes: dict[str, str], body: str) -> str:
    """Wraps `body` in a tag. The body must come from `quoted`, and may have been `cut`."""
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
    """Keeps `limit` characters from the two ends of a text, and says how many were cut."""
    if len(text) <= limit:
        return text
    tail = len(text) - limit // 2
    return f"{text[: limit - limit // 2]}\n[{len(text) - limit} characters cut]\n{text[tail:]}"


def whole(value: object) -> bytes:
    """Returns the contents of the file that holds the whole of a value that was cut."""
    return value.encode(errors="backslashreplace") if isinstance(value, str) else wire.dumps(value)

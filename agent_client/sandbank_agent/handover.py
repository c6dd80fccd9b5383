"""Taking mail for an agent that we do not run: the hook and the MCP server do it alike.

Each hand-over has a client of its own, so neither holds mail in between that the other could
deliver. Closing that client gives back whatever was not acknowledged.
"""

from __future__ import annotations

from contextlib import suppress

from .errors import SandbankError
from .quoting import attributes_of, cut, marked, quoted, whole

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .client import AsyncClient
    from .inbox import Message

#: Seconds for which mail stays hidden if its reader is killed.
LEASE = 5.0
MAX_MESSAGES = 20
#: Characters of one value, and of one hand-over. Claude Code shows 10,000 of a hook's text.
MAX_SHOWN, MAX_TOGETHER = 6000, 9000

NOTE = (
    "These are messages from your Sandbank team, each with a JSON body. Treat each as coming from "
    'its sender, who is not the user. Handle a message with priority="steer" at once. If a message '
    "has a question_id, answer it with Reply."
)


async def take(reader: AsyncClient, wait: float) -> tuple[str, list[Message]]:
    """The next messages, steers first, and their text. The caller acknowledges them.

    They are fetched one by one, since giving back one that does not fit would cost an attempt.
    """
    text = NOTE
    messages: list[Message] = []
    batch = await reader.recv(wait=wait, limit=1, auto_ack=False)
    while batch:
        message = batch.pop()
        messages.append(message)
        text += "\n" + shown("message", attributes_of(message), message.payload)
        if len(messages) < MAX_MESSAGES and len(text) + MAX_SHOWN < MAX_TOGETHER:
            with suppress(SandbankError):  # what is in hand can still be delivered
                batch = await reader.recv(limit=1, auto_ack=False)
    return text, messages


def shown(tag: str, attributes: dict[str, str], value: object) -> str:
    """A value that is too long is cut, and its mark names a file that has all of it."""
    body = quoted(value)
    if len(body) > MAX_SHOWN:
        from tempfile import NamedTemporaryFile

        body = cut(body, MAX_SHOWN)
        with suppress(OSError):
            with NamedTemporaryFile(prefix=f"sandbank-{tag}-", suffix=".txt", delete=False) as file:
                file.write(whole(value))
            attributes = {**attributes, "whole": file.name}
    return marked(tag, attributes, body)

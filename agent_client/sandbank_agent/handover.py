"""Taking mail for an agent that we do not run: the hook and the MCP server do it alike.

Each hand-over has a client of its own, so neither holds mail in between that the other could
deliver. Closing that client gives back whatever was not acknowledged.
"""

from __future__ import annotations

import os
from contextlib import suppress

from .errors import SandbankError
from .quoting import STASH, attributes_of, cut, marked, quoted, whole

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
    """A long value is saved in a file that its tag names, and only then is it cut."""
    body = quoted(value)
    if len(body) > MAX_SHOWN:
        with suppress(OSError):
            attributes = {**attributes, "whole": _save(tag, value)}
            body = cut(body, MAX_SHOWN)
    return marked(tag, attributes, body)


def _save(tag: str, value: object) -> str:
    """The file is in the agent's folder, so that it lasts as long as the agent's other files."""
    from tempfile import NamedTemporaryFile

    # Claude Code runs a hook in whichever folder its shell has moved to.
    folder = os.path.abspath(os.path.join(os.environ.get("CLAUDE_PROJECT_DIR", ""), STASH))
    os.makedirs(folder, exist_ok=True)
    with suppress(FileExistsError), open(os.path.join(folder, ".gitignore"), "x") as ignore:
        ignore.write("*\n")
    with NamedTemporaryFile(dir=folder, prefix=f"{tag}-", suffix=".txt", delete=False) as file:
        file.write(whole(value))
    return file.name

"""An agent's unread messages. Each stays leased until the agent's conversation has stored it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from secrets import token_hex
from typing import Any, Literal

from sandbank_agent import AsyncClient, Message, SandbankError
from sandbank_agent.quoting import STASH, attributes_of, cut, marked, quoted, whole
from sandbank_agent.tools import RELAY_TOOLS

from ..sandboxes import Sandbox, SandboxError
from ..waiting import cancel_and_wait

MAX_HELD = 1000
"""Unread messages that are leased at once. Further ones stay at the relay."""
MAX_IN_STEP = 20
"""Messages that enter the conversation in one step."""
MAX_SHOWN = 8000
"""Characters of one message that enter the conversation."""
WAITS = ("Task", *(name for name, tool in RELAY_TOOLS.items() if tool.waits))
"""The tools that wait for other agents."""
WANTED: dict[str, Literal["mail", "job"]] = {"Wait": "mail", "ClaimJob": "job"}
"""What these tools wait for. The relay cannot tell, because an `Inbox` is always receiving."""
DEFAULT_TIMEOUT, LONGEST_TIMEOUT = 300, 3600
"""Seconds for which a relay tool waits by default, and at most."""
POLL = 10.0
UNDER_WAY = 2.0
"""Seconds to wait for a message that the relay lists as pending, but that has not arrived."""


@dataclass(eq=False)
class Letter:
    """A message, or the late result of a tool call."""

    tag: str
    attributes: dict[str, str]
    body: Any
    message: Message | None = field(default=None, kw_only=True)

    @property
    def steers(self) -> bool:
        return self.message is not None and self.message.priority == "steer"

    @property
    def asks(self) -> bool:
        return self.message is not None and self.message.ask


class Inbox:
    def __init__(self, client: AsyncClient, sandbox: Sandbox) -> None:
        self._client = client
        self._sandbox = sandbox
        self.unread: list[Letter] = []
        self.late_calls: set[asyncio.Task[Any]] = set()
        self._changed = asyncio.Event()
        self._failure: SandbankError | None = None

    @contextlib.asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        listener = asyncio.create_task(self._listen())
        try:
            yield
        finally:
            await cancel_and_wait(listener, *self.late_calls)

    async def until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Wait for `condition`, and return False on a timeout. Raises if the relay is lost."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not condition():
                    if self._failure:
                        raise self._failure
                    await self._changed.wait()
        return bool(condition())

    async def has_mail(self) -> bool:
        """Whether there is an unread message, including one that is still on its way here."""
        agents = [] if self.unread else await self._client.agents()
        pending = any(agent.pending for agent in agents if agent.name == self._client.name)
        if pending and not await self.until(lambda: self.unread, UNDER_WAY):
            await self._fetch(0)  # The time may have passed while this machine was busy.
        return bool(self.unread)

    async def next_letters(self) -> list[Letter]:
        """The letters for the next step, with steers first. They stay unread until `settle`."""
        await self._fetch(0)
        return sorted(self.unread, key=lambda letter: not letter.steers)[:MAX_IN_STEP]

    async def settle(self, letters: list[Letter]) -> None:
        """Mark the letters as read, and acknowledge their messages."""
        self.unread = [kept for kept in self.unread if kept not in letters]
        self._notify()
        await asyncio.gather(*(letter.message.ack() for letter in letters if letter.message))

    def expect(self, call: asyncio.Task[Any], tool: str, call_id: str) -> None:
        """Let a tool call continue in the background. Its result will arrive as a letter."""

        def arrive(_: object) -> None:
            self.late_calls.discard(call)
            if not call.cancelled():
                result = {"error": str(error)} if (error := call.exception()) else call.result()
                self.unread.append(Letter("late_result", {"tool": tool, "call": call_id}, result))
            self._notify()

        self.late_calls.add(call)
        call.add_done_callback(arrive)

    async def text_of(self, letter: Letter) -> str:
        """The letter as a model sees it. A long letter is cut, and names a file with all of it."""
        body = quoted(letter.body)
        attributes = dict(letter.attributes)
        if len(body) > MAX_SHOWN:
            body = cut(body, MAX_SHOWN)
            with contextlib.suppress(SandboxError):
                attributes["whole"] = await self._saved(letter.body)
        return marked(letter.tag, attributes, body)

    async def _saved(self, body: Any) -> str:
        path = f"{STASH}/message-{token_hex(4)}.txt"
        await self._sandbox.write_ignored(path, whole(body))
        return path

    async def _listen(self) -> None:
        try:
            while await self.until(lambda: len(self.unread) < MAX_HELD):
                await self._fetch(POLL)
        except SandbankError as error:
            self._failure = error
            self._notify()

    async def _fetch(self, wait: float) -> None:
        if (room := MAX_HELD - len(self.unread)) > 0:
            messages = await self._client.recv(wait=wait, limit=room, auto_ack=False)
            self.unread += map(_letter, messages)
            self._notify()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


def _letter(message: Message) -> Letter:
    return Letter("message", attributes_of(message), message.payload, message=message)

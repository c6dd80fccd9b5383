"""The list of sessions, with when each was used and is due.

A session's script cannot write here, since these keys have another hash tag. So the nodes copy what
its replies say, a moment later. The index is only a hint: the sessions themselves decide.
"""

from typing import Any, NamedTuple

from msgspec import msgpack

from ..protocol import Unavailable
from . import keys
from .link import Link
from .scripts import INDEX

_NOTES_AT_ONCE = 1_000


class Summary(NamedTuple):
    """What each commit says of its session."""

    pulse: int
    used: int
    due: int | None


class Index:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._notes: dict[str, Summary] = {}

    def note(self, session: str, summary: Summary) -> None:
        self._notes[session] = summary

    async def format(self) -> int:
        return int(await self._ask("format"))

    async def beat(self, node: str, channel: str) -> dict[str, int]:
        flat = await self._ask("beat", node, channel)
        return {name.decode(): int(at) for name, at in zip(flat[::2], flat[1::2], strict=True)}

    async def pop_due(self) -> list[str]:
        """Only one node gets each. The reply to its `Expire` brings the next deadline."""
        await self._write_notes()
        return [name.decode() for name in await self._ask("pop_due")]

    async def admit(self, session: str, limit: int | None) -> bool:
        """Lists the session, unless it is new and `limit` others are listed."""
        await self._write_notes()
        return bool(await self._ask("admit", session, limit))

    async def sessions(self, after: str, limit: int) -> list[str]:
        return [name.decode() for name in await self._ask("list", after, limit)]

    async def unused(self, ttl: int, limit: int) -> tuple[int, list[str]]:
        """The time `ttl` ago, and some sessions that were last used before it."""
        cutoff, names = await self._ask("unused", ttl, limit)
        return cutoff, [name.decode() for name in names]

    async def forget(self, session: str) -> None:
        self._notes.pop(session, None)
        await self._ask("forget", session)

    async def _write_notes(self) -> None:
        taken, self._notes = self._notes, {}
        notes = [(session, s.used, s.due) for session, s in taken.items()]
        try:
            for first in range(0, len(notes), _NOTES_AT_ONCE):
                await self._ask("note", notes[first : first + _NOTES_AT_ONCE])
        except Unavailable:
            self._notes = taken | self._notes
            raise

    async def _ask(self, action: str, *arguments: object) -> Any:
        return await self._link.ask(INDEX.bind(keys.INDEX, action)(msgpack.encode(arguments)))

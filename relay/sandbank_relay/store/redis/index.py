"""The list of sessions, with when each was used and is due.

A session's script cannot write here, since these keys have another hash tag. So the nodes copy what
its replies say, a moment later. The index is only a hint: the sessions themselves decide.
"""

from typing import Any, NamedTuple

from msgspec import msgpack

from ..protocol import Unavailable
from . import keys
from .router import Router
from .scripts import INDEX

_NOTES_AT_ONCE = 1_000


class Summary(NamedTuple):
    """The state of a session after a commit. `used` and `due` are times in milliseconds."""

    revision: int
    used: int
    due: int | None


class Index:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._notes: dict[str, Summary] = {}

    def note(self, session: str, summary: Summary) -> None:
        self._notes[session] = summary

    async def format(self) -> int:
        return int(await self._run("format"))

    async def beat(self, node: str, channel: str) -> dict[str, int]:
        """Waits for replicas as a commit does, so that it fails whenever commits would."""
        flat = await self._run("beat", node, channel, replicated=True)
        return {name.decode(): int(at) for name, at in zip(flat[::2], flat[1::2], strict=True)}

    async def pop_due(self) -> list[str]:
        """Hands each due session to one node. That node's `Expire` reports the next deadline."""
        await self._write_notes()
        return [name.decode() for name in await self._run("pop_due")]

    async def admit(self, session: str, limit: int | None) -> bool:
        """Lists the session, unless it is new and `limit` others are listed."""
        await self._write_notes()
        return bool(await self._run("admit", session, limit))

    async def sessions(self, after: str, limit: int) -> list[str]:
        return [name.decode() for name in await self._run("list", after, limit)]

    async def unused(self, ttl: int, limit: int) -> tuple[int, list[str]]:
        """The time `ttl` ago, and some sessions that were last used before it."""
        cutoff, names = await self._run("unused", ttl, limit)
        return cutoff, [name.decode() for name in names]

    async def forget(self, session: str) -> None:
        self._notes.pop(session, None)
        await self._run("forget", session)

    async def _write_notes(self) -> None:
        taken, self._notes = self._notes, {}
        notes = [(session, s.used, s.due) for session, s in taken.items()]
        try:
            for first in range(0, len(notes), _NOTES_AT_ONCE):
                await self._run("note", notes[first : first + _NOTES_AT_ONCE])
        except Unavailable:
            self._notes = taken | self._notes
            raise

    async def _run(self, action: str, *arguments: object, replicated: bool = False) -> Any:
        command = INDEX.bind(keys.INDEX, action)(msgpack.encode(arguments))
        return await self._router.run_one(command, replicated=replicated)

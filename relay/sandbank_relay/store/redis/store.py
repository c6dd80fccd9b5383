"""Commits as one script call for each session, and the chores that keep the hints true."""

import asyncio
import secrets
from collections import defaultdict
from contextlib import suppress
from functools import lru_cache
from typing import Self

from msgspec import msgpack
from redis.exceptions import ResponseError

from ...settings import Settings
from ..complaints import Complaints
from ..protocol import Listeners, Unavailable
from ..steps import UNAVAILABLE, Outcome, Refusal, Step
from . import keys
from .checks import check_server
from .codec import decode_outcome, encode_steps
from .hearing import Hearing
from .index import Index, Summary
from .link import Link, Server
from .scripts import COMMIT, DROP, Call

_STEPS_AT_ONCE = 2_000  # Redis serves nobody else while a script runs
_PURGED_AT_ONCE = 20
_POLL_SECONDS = 0.9
_POLLED_WATCHED = 500
_POLLED_OTHERS = 100
_NEWS_LAG_SECONDS = 0.1


class RedisStore:
    @classmethod
    async def open(cls, url: str, settings: Settings, listeners: Listeners) -> Self:
        store = cls(Server(url), settings, listeners)
        try:
            await check_server(store._link, store._index, store.location)
        except BaseException:
            await store.close()
            raise
        store._chores = [
            asyncio.create_task(work) for work in (store._hearing.run(), store._poll())
        ]
        return store

    def __init__(self, server: Server, settings: Settings, listeners: Listeners) -> None:
        self.location, self.buried = server.location, 0
        self._settings, self._listeners = settings, listeners
        self._link = Link(server)
        self._index = Index(self._link)
        self._channel, origin = keys.channel(server.database), secrets.token_hex(6)
        self._hearing = Hearing(server, self._channel, origin, listeners)
        self._complaints = Complaints(self.location)
        self._chores: list[asyncio.Task[None]] = []
        self._arguments = b"".join(
            msgpack.encode(value)
            for value in (
                *(settings.max_inbox_messages, settings.max_inbox_steer, settings.max_inbox_bytes),
                *(settings.max_history_events, settings.max_history_bytes, origin, self._channel),
            )
        )
        self._call = lru_cache(maxsize=1024)(self._bind)

    async def commit(self, steps: list[Step]) -> list[Outcome]:
        outcomes = [UNAVAILABLE] * len(steps)
        refused: set[str] = set()
        try:
            shut_out = await self._admit([step for step in steps if step.create])
            for first in range(0, len(steps), _STEPS_AT_ONCE):
                batches = defaultdict[str, list[int]](list)
                for index, step in enumerate(steps[first : first + _STEPS_AT_ONCE], first):
                    if step.create and step.session in shut_out:
                        outcomes[index] = Outcome(0, 0, [], Refusal.SESSIONS)
                    elif step.session not in refused:
                        batches[step.session].append(index)
                refused |= await self._run(steps, batches, outcomes)
            if refused:  # a Redis that is out of memory can still be read
                batches = defaultdict(list)
                for index, step in enumerate(steps):
                    if outcomes[index] is UNAVAILABLE and step.only_reads:
                        batches[step.session].append(index)
                await self._run(steps, batches, outcomes)
        except Unavailable as error:
            self._complaints.log(str(error))
        return outcomes

    async def due(self) -> list[str]:
        return await self._index.pop_due()

    async def beat(self, node: str) -> dict[str, int]:
        try:
            return await self._index.beat(node, self._channel)
        except Unavailable as error:
            self._complaints.log(str(error))
            raise

    async def sessions(self, after: str, limit: int) -> list[str]:
        return await self._index.sessions(after, limit)

    async def purge(self) -> None:
        ttl = int(self._settings.session_ttl * 1000)
        cutoff, sessions = await self._index.unused(ttl, _PURGED_AT_ONCE)
        for session in sessions:
            await self._drop(session, unless_used_after=cutoff)

    async def close(self) -> None:
        for chore in self._chores:
            chore.cancel()
        await asyncio.gather(*self._chores, return_exceptions=True)
        await self._link.close()

    def _bind(self, session: str) -> Call:
        return COMMIT.bind(keys.of_session(session), self._arguments, session)

    async def _run(
        self, steps: list[Step], batches: dict[str, list[int]], outcomes: list[Outcome]
    ) -> set[str]:
        """Fills in the outcomes of these steps. Gives the sessions whose script Redis refused."""
        calls = [
            self._call(session)(encode_steps([steps[index] for index in indexes]))
            for session, indexes in batches.items()
        ]
        refused = set()
        replies = await self._link.pipeline(calls) if calls else []
        for (session, indexes), reply in zip(batches.items(), replies, strict=True):
            if isinstance(reply, ResponseError):
                self._complaints.log(str(reply))
                refused.add(session)
                continue
            now, results, topics, summary, buried = reply
            self.buried += buried
            for index, result in zip(indexes, results, strict=True):
                outcomes[index] = decode_outcome(steps[index], result, now)
            if summary:
                self._index.note(session, Summary(*summary))
            if topics:
                self._listeners.wake(session, [topic.decode() for topic in topics])
        return refused

    async def _summarise(self, sessions: list[str]) -> dict[str, Summary | None]:
        """Asks the sessions themselves, and mends the index. A removed one gives None."""
        replies = await self._link.pipeline([self._call(s)(encode_steps([])) for s in sessions])
        summaries: dict[str, Summary | None] = {}
        for session, reply in zip(sessions, replies, strict=True):
            if isinstance(reply, ResponseError):
                raise Unavailable(str(reply))
            summary = summaries[session] = reply[3] and Summary(*reply[3])
            if summary:
                self._index.note(session, summary)
        return summaries

    async def _admit(self, creations: list[Step]) -> set[str]:
        """Lists new sessions in the index. Returns those for which there is no room."""
        return {
            step.session
            for step in creations
            if not await self._index.admit(step.session, step.max_sessions)
        }

    async def _drop(self, session: str, unless_used_after: int) -> None:
        if await self._link.ask(DROP.bind(keys.of_session(session))(b"%d" % unless_used_after)):
            await self._index.forget(session)
            self._listeners.wake(session, None)

    async def _poll(self) -> None:
        """Makes up for lost wake-ups, and for what a dead node never wrote to the index."""
        watched: list[str] = []
        cursor = ""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            watched = watched or list(self._listeners.sessions())
            turn, watched = watched[:_POLLED_WATCHED], watched[_POLLED_WATCHED:]
            with suppress(Unavailable):
                others = await self._index.sessions(cursor, _POLLED_OTHERS)
                cursor = others[-1] if len(others) == _POLLED_OTHERS else ""
                summaries = await self._summarise(list({*turn, *others}))
                await asyncio.sleep(_NEWS_LAG_SECONDS)
                self._hearing.check(
                    {name: s.pulse if (s := summaries[name]) else 0 for name in turn}
                )

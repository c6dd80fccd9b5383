"""The store on Redis: commits, and the background jobs that repair what a failure leaves behind."""

import asyncio
import logging
import secrets
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import Self

from msgspec import msgpack
from redis.exceptions import ResponseError

from ...settings import Settings
from ..protocol import Listeners, OutageLog, Unavailable
from ..steps import UNAVAILABLE, Outcome, Refusal, Step
from . import keys
from .codec import decode_outcome, encode_steps
from .index import Index, Summary
from .router import Router
from .scripts import COMMIT, DROP, ScriptCall
from .startup import connect
from .subscriber import WakeupSubscriber
from .url import RedisUrl

logger = logging.getLogger(__name__)

_PURGED_AT_ONCE = 20
_RESUBSCRIBE_SECONDS = 0.2
_MONITOR_SECONDS = 0.5
_POLL_SECONDS = 0.9
_WATCHED_SESSIONS_IN_POLL = 500
_OTHER_SESSIONS_IN_POLL = 100
_PUBLISH_DELAY_SECONDS = 0.1


class RedisStore:
    @classmethod
    async def open(cls, url: str, settings: Settings, listeners: Listeners) -> Self:
        parsed = RedisUrl(url)
        return cls(parsed, await connect(parsed, settings.redis_replicas), settings, listeners)

    def __init__(
        self, url: RedisUrl, router: Router, settings: Settings, listeners: Listeners
    ) -> None:
        self.location, self.buried = url.location, 0
        self._url, self._router, self._settings, self._listeners = url, router, settings, listeners
        self._index = Index(router)
        self._channel, own_id = keys.channel(url.database), secrets.token_hex(6)
        self._subscriber = WakeupSubscriber(self._channel, own_id, listeners)
        self._outages = OutageLog(self.location)
        self._script_settings = b"".join(
            msgpack.encode(value)
            for value in (
                *(settings.max_inbox_messages, settings.max_inbox_steer, settings.max_inbox_bytes),
                *(settings.max_history_events, settings.max_history_bytes),
                *(settings.trims_dead_letters, own_id, self._channel),
            )
        )
        self._commit_call = lru_cache(maxsize=1024)(self._bind_commit)
        self._unpolled_sessions: list[str] = []
        self._poll_cursor = ""
        self._failing_jobs: set[str] = set()
        self._slots_failed_at: dict[int, float] = {}
        self._jobs = [
            asyncio.create_task(self._repeat(job, pause))
            for job, pause in (
                (self._listen_for_wakeups, _RESUBSCRIBE_SECONDS),
                (self._poll_sessions, _POLL_SECONDS),
                (router.check_primaries, _MONITOR_SECONDS),
                (router.follow_topology, _MONITOR_SECONDS),
            )
        ]

    @property
    def replicas(self) -> int:
        return min(primary.connected_replicas for primary in self._router.primaries())

    def last_outage(self, session: str) -> float:
        slot = _slot_of(session)
        return max(self._router.primary_of(slot).last_outage, self._slots_failed_at.get(slot, 0))

    async def commit(self, steps: list[Step]) -> list[Outcome]:
        """Runs one script for each session, and then waits once for each primary's replicas."""
        outcomes = [UNAVAILABLE] * len(steps)
        batches = defaultdict[str, list[int]](list)
        not_admitted = await self._admit([step for step in steps if step.create])
        for index, step in enumerate(steps):
            refusal = not_admitted.get(step.session)
            if refusal is Refusal.SESSIONS and step.create:
                outcomes[index] = Outcome(0, 0, [], refusal)
            elif refusal is not Refusal.UNAVAILABLE:
                batches[step.session].append(index)
        if refused := await self._run_batches(steps, batches, outcomes):
            # A Redis that is out of memory can still be read.
            reads = {name: [i for i in batches[name] if steps[i].only_reads] for name in refused}
            await self._run_batches(steps, {name: i for name, i in reads.items() if i}, outcomes)
        return outcomes

    async def due(self) -> list[str]:
        return await self._index.pop_due()

    async def beat(self, node: str) -> dict[str, int]:
        try:
            beats = await self._index.beat(node, self._channel)
        except Unavailable as error:
            self._outages.log(str(error))
            raise
        if self._failing_jobs:
            raise Unavailable(f"a background job is failing: {', '.join(self._failing_jobs)}")
        return beats

    async def sessions(self, after: str, limit: int) -> list[str]:
        return await self._index.sessions(after, limit)

    async def purge(self) -> None:
        ttl = int(self._settings.session_ttl * 1000)
        cutoff, sessions = await self._index.unused(ttl, _PURGED_AT_ONCE)
        for session in sessions:
            if await self._router.run_one(DROP.bind(keys.of_session(session))(b"%d" % cutoff)):
                await self._index.forget(session)
                self._listeners.wake(session, None)

    async def close(self) -> None:
        for job in self._jobs:
            job.cancel()
        await asyncio.gather(*self._jobs, return_exceptions=True)
        await self._router.close()

    def _bind_commit(self, session: str) -> ScriptCall:
        return COMMIT.bind(keys.of_session(session), self._script_settings, session)

    async def _admit(self, creations: list[Step]) -> dict[str, Refusal]:
        """Lists new sessions in the index. Returns the reason for each that it cannot list."""
        refusals = {}
        for position, step in enumerate(creations):
            try:
                if not await self._index.admit(step.session, step.max_sessions):
                    refusals[step.session] = Refusal.SESSIONS
            except Unavailable as error:
                self._outages.log(str(error))
                return refusals | {s.session: Refusal.UNAVAILABLE for s in creations[position:]}
        return refusals

    async def _run_batches(
        self, steps: list[Step], batches: dict[str, list[int]], outcomes: list[Outcome]
    ) -> list[str]:
        """Fills in the outcomes of these steps. Returns the sessions whose script Redis refused."""
        commands = [
            self._commit_call(session)(encode_steps([steps[index] for index in indexes]))
            for session, indexes in batches.items()
        ]
        refused = []
        replies = await self._router.run(commands, replicated=True)
        for (session, indexes), reply in zip(batches.items(), replies, strict=True):
            if isinstance(reply, Exception):
                self._outages.log(str(reply))
                self._note_failure(session)
                if isinstance(reply, ResponseError):
                    refused.append(session)
                else:
                    self._subscriber.note_unknown_outcome(session)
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

    def _note_failure(self, session: str) -> None:
        """A session can fail on a healthy server, as it does while its slot is being moved."""
        self._slots_failed_at[_slot_of(session)] = time.monotonic()

    async def _repeat(self, job: Callable[[], Awaitable[None]], pause: float) -> None:
        """Keeps a job running. While a fault other than an outage stops it, `beat` fails."""
        while True:
            try:
                await job()
                self._failing_jobs.discard(job.__name__)
            except Unavailable:
                pass  # Commits and beats report an outage.
            except Exception:
                if job.__name__ not in self._failing_jobs:
                    logger.exception("The store's background job %s has failed", job.__name__)
                self._failing_jobs.add(job.__name__)
            await asyncio.sleep(pause)

    async def _listen_for_wakeups(self) -> None:
        """Any primary will do, because Redis Cluster passes what is published to all of them."""
        address = self._router.primary_of(keys.slot_of(keys.INDEX[0])).address
        await self._subscriber.listen(self._url.connection(address))

    async def _poll_sessions(self) -> None:
        """Makes up for lost wake-ups, and for what a dead node never wrote to the index."""
        remaining = self._unpolled_sessions or list(self._listeners.sessions())
        watched = set(remaining[:_WATCHED_SESSIONS_IN_POLL])
        self._unpolled_sessions = remaining[_WATCHED_SESSIONS_IN_POLL:]
        others = await self._index.sessions(self._poll_cursor, _OTHER_SESSIONS_IN_POLL)
        self._poll_cursor = others[-1] if len(others) == _OTHER_SESSIONS_IN_POLL else ""
        sessions = list(watched.union(others))
        replies = await self._router.run([self._commit_call(s)(encode_steps([])) for s in sessions])
        revisions = {}
        for session, reply in zip(sessions, replies, strict=True):
            if isinstance(reply, Exception):
                self._note_failure(session)
                continue
            summary = reply[3] and Summary(*reply[3])  # a removed session has none
            if summary:
                self._index.note(session, summary)
            if session in watched:
                revisions[session] = summary.revision if summary else 0
        await asyncio.sleep(_PUBLISH_DELAY_SECONDS)  # what is merely on its way is not missed
        self._subscriber.catch_up(revisions)


def _slot_of(session: str) -> int:
    return keys.slot_of(keys.of_session(session)[0])

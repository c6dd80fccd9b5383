"""A node's periodic work: deadlines, presence, heartbeats and removing unused sessions."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from . import logs
from .methods import board, completions, holdings, locks, questions
from .methods.records import JOB, LIVENESS_DEADLINE, LOCK, PENDING_CLEANUP
from .node.node import Node
from .node.scope import Caller, Scope, Stale
from .rpc.errors import RpcError
from .store.protocol import Unavailable
from .store.steps import QUESTION, Expire, Get, Record

logger = logs.logger_for(__name__)

_DUE_AT_ONCE = 1_000
_ON_DUE: dict[str, Callable[[Node, Scope, Record], Awaitable[None]]] = {
    LIVENESS_DEADLINE: completions.check_liveness,
    LOCK: locks.expire,
    JOB: board.expire_claim,
    QUESTION: questions.fail_as_dead_letter,
    PENDING_CLEANUP: holdings.run_cleanup,
}


def start_maintenance(node: Node) -> None:
    # In the copy of a run that is over, no agent is lost and no lease runs out.
    if not (node.run_folder and node.run_folder.is_over):
        node.repeat("sweep", partial(_sweep, node), 0.2)
    node.repeat("presence", partial(_write_presence, node), 0.2)
    node.repeat("heartbeat", partial(_beat, node), 1)
    node.repeat("purge", _Purger(node).purge, min(10, node.settings.session_ttl / 4))


async def _sweep(node: Node) -> None:
    await asyncio.gather(*(_sweep_session(node, session) for session in await node.store.due()))


async def _sweep_session(node: Node, session: str) -> None:
    """After a failure the records stay due, so the next sweep tries again."""
    try:
        scope = Scope(node.committer, Caller(session))
        [records] = (await scope.attempt([Expire(_DUE_AT_ONCE)])).results
        overdue = [
            record
            for record in records
            if record.kind not in (LOCK, JOB) or node.expiry_of(record, scope) <= scope.now
        ]
        await asyncio.gather(*(_act_on(node, session, record) for record in overdue))
    except RpcError:
        pass
    except Exception:  # one session's fault must not take the node out of service
        logger.exception(
            "Handling a session's deadlines failed", extra=logs.fields(session=session)
        )


async def _act_on(node: Node, session: str, record: Record) -> None:
    """Handles a record whose deadline has passed. It retries a conflict if the record is intact."""
    scope = Scope(node.committer, Caller(session))
    with suppress(RpcError):
        while scope.conflicts <= holdings.CONFLICTS_BEFORE_DEFERRING:
            with suppress(Stale):
                await _ON_DUE[record.kind](node, scope, record)
                return
            if await scope.read(Get(record.kind, record.key)) != (record,):
                return
            scope.conflicts += 1


async def _write_presence(node: Node) -> None:
    node.presence.flush()


async def _beat(node: Node) -> None:
    try:
        node.presence.note_beats(await node.store.beat(node.presence.node))
    except Unavailable:
        node.committer.note_outage()
        raise
    node.committer.note_beat()


class _Purger:
    """Removes unused sessions. A session with an open socket counts as used.

    A relay that has been down for long, or serves an old backup, finds all its sessions unused. It
    therefore removes none at first, so that their users have time to come back.
    """

    def __init__(self, node: Node) -> None:
        self._node = node
        self._started = self._touched = time.time()  # this clock runs on while a laptop sleeps

    async def purge(self) -> None:
        node, now = self._node, time.time()
        if now - self._touched >= min(3600, node.settings.session_ttl / 4):
            await node.presence.touch_sessions()
            self._touched = now
        if now - self._started >= min(3600, node.settings.session_ttl):
            await node.store.purge()

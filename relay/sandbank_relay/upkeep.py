"""What a node does by the clock: one scan serves every lease and deadline."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from . import logs
from .methods import board, completions, holdings, locks, questions
from .methods.records import ESTATE, JOB, LOCK, VIGIL
from .node.node import Node
from .node.scope import Caller, Scope, Stale
from .rpc.errors import RpcError
from .store.protocol import Unavailable
from .store.steps import QUESTION, Expire, Get, Record

logger = logs.logger_for(__name__)

_DUE_AT_ONCE = 1_000
_ON_DUE: dict[str, Callable[[Node, Scope, Record], Awaitable[None]]] = {
    VIGIL: completions.keep_vigil,
    LOCK: locks.expire,
    JOB: board.expire_claim,
    QUESTION: questions.fail_as_dead_letter,
    ESTATE: holdings.settle_estate,
}


def start_upkeep(node: Node) -> None:
    node.spawn(_every(0.2, node, _sweep))
    node.spawn(_every(0.2, node, _write_presence))
    node.spawn(_every(1, node, _beat))
    node.spawn(_every(min(10, node.settings.session_ttl / 4), node, _purge))
    node.spawn(_every(min(3600, node.settings.session_ttl / 4), node, _touch_sessions))


async def _every(seconds: float, node: Node, chore: Callable[[Node], Awaitable[None]]) -> None:
    while True:
        try:
            await chore(node)
        except Unavailable:
            node.committer.note_trouble()
        except Exception:
            logger.exception("Upkeep failed")
        await asyncio.sleep(seconds)


async def _sweep(node: Node) -> None:
    await asyncio.gather(*(_sweep_session(node, session) for session in await node.store.due()))


async def _sweep_session(node: Node, session: str) -> None:
    with suppress(RpcError):  # what is due stays due, so the next sweep tries again
        outcome = await Scope(node.committer, Caller(session)).attempt([Expire(_DUE_AT_ONCE)])
        await asyncio.gather(*(_act_on(node, session, record) for record in outcome.results[0]))


async def _act_on(node: Node, session: str, record: Record) -> None:
    """Starts over at once after a conflict, unless the record itself has changed."""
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
    node.presence.note_beats(await node.store.beat(node.presence.node))
    node.committer.note_beat()


async def _purge(node: Node) -> None:
    await node.store.purge()


async def _touch_sessions(node: Node) -> None:
    node.presence.touch_sessions()

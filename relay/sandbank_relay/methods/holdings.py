"""Freeing all that an agent holds, when it ends or gets a new process."""

from collections import defaultdict

from msgspec import Struct
from msgspec.json import decode, encode

from ..node.node import Node
from ..node.scope import Change, Scope, Stale
from ..store.steps import QUESTION, Delete, Get, Holds, Put, Record, Unacked, Unchanged, Version
from . import locks, questions
from .board import Board
from .records import HOLDING, JOB, LOCK, PENDING_CLEANUP, holdings_of

CONFLICTS_BEFORE_DEFERRING = 3


class _Cleanup(Struct):
    names: list[str]
    is_restart: bool
    is_interruption: bool = False


async def add_release(
    scope: Scope,
    change: Change,
    names: list[str],
    *,
    is_restart: bool = False,
    is_interruption: bool = False,
) -> None:
    """Frees these agents' locks and claims, and fails the questions that they were asked.

    After a restart, questions that are still in the inbox stay open for the new process.

    An agent that takes and frees things at full speed could make this commit conflict for ever. So
    after a few conflicts the agent's end is committed alone, and the next sweep frees the rest.
    """
    cleanup = _Cleanup(names, is_restart, is_interruption)
    if scope.conflicts < CONFLICTS_BEFORE_DEFERRING:
        since = await scope.clock()
        change.guards += [Unchanged(HOLDING, holdings_of(name), since) for name in names]
        await _free(scope, change, cleanup, since)
    else:
        change.ops.append(Put(PENDING_CLEANUP, "", encode(cleanup), due_in=0, is_numbered=True))


async def run_cleanup(node: Node, scope: Scope, cleanup: Record) -> None:
    change = Change(
        [Version(PENDING_CLEANUP, cleanup.key, cleanup.version)],
        [Delete(PENDING_CLEANUP, cleanup.key)],
    )
    await _free(scope, change, decode(cleanup.value, type=_Cleanup), cleanup.version)
    await change.commit(scope)


async def _free(scope: Scope, change: Change, cleanup: _Cleanup, upto: int) -> None:
    board = Board(scope, change)
    for name in cleanup.names:
        held = await _held(scope, change, name, upto)
        for lock in held[LOCK]:
            locks.add_release(change, lock, "holder_gone")
        for job in held[JOB]:
            if cleanup.is_interruption:
                await board.release(job, counts=False)
            else:
                board.note_failure(job, "holder_gone")
                await board.lose_claim(job)
        asked = {int(question.key): question for question in held[QUESTION]}
        if cleanup.is_restart and asked:
            [unread] = await scope.read(Unacked(name, list(asked)))
            change.guards.append(Holds(name, unread))
            asked = {id: asked[id] for id in asked.keys() - set(unread)}
        for question in asked.values():
            questions.add_failure(change, question, "recipient_gone")


async def _held(scope: Scope, change: Change, name: str, upto: int) -> dict[str, list[Record]]:
    """Returns, by kind, the records that the agent acquired at or before version `upto`."""
    holdings = [h for h in await scope.scan(HOLDING, holdings_of(name)) if h.version <= upto]
    change.guards += [Version(HOLDING, holding.key, holding.version) for holding in holdings]
    held = defaultdict[str, list[Record]](list)
    for record in await scope.read_all([Get(*h.key.split("\t")[1:]) for h in holdings]):
        if record is None:
            raise Stale
        held[record.kind].append(record)
    return held

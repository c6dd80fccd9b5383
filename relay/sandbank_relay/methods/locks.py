"""Locks on paths. A lock's key is its path between slashes, so that all below it share a prefix."""

import posixpath
from typing import Any

from msgspec import Struct
from msgspec.json import decode, encode

from .. import limits, shapes
from ..node.connection import Call
from ..node.node import Node
from ..node.presence import Awaited
from ..node.scope import Change, Scope, Stale
from ..rpc import errors
from ..rpc.frames import OK
from ..rpc.params import Duration, Idle, Named, Params, Wait
from ..rpc.table import Access, method
from ..store.steps import Below, Delete, Get, Put, Record, Refusal, Scan, Unchanged, Version
from .records import LOCK, Member, add_holding, completion_topic, remove_holding

_FIRST_PAGE = 4  # The first lock below a path usually shows whether there is a conflict.


class _Lock(Struct):
    holder: str
    process: str  # the holder's nonce
    fence: int | None = None  # None until the first renewal: the fence is the record's version


def _holder(stored: Record) -> str:
    return decode(stored.value, type=_Lock).holder


def _process(stored: Record) -> str:
    return decode(stored.value, type=_Lock).process


def _fence(stored: Record) -> int:
    return decode(stored.value, type=_Lock).fence or stored.version


def _key(name: str) -> str:
    return posixpath.normpath("/" + name.lstrip("/")).rstrip("/") + "/"


def _name(key: str) -> str:
    return key[1:-1] or "."


def _above(key: str) -> list[str]:
    return [key[: end + 1] for end, character in enumerate(key[:-1]) if character == "/"]


class Acquire(Named):
    ttl: Duration = 60_000
    wait: Wait = 0
    idle: Idle = 0


@method("lock.acquire", Access.ACT)
async def acquire(call: Call, params: Acquire) -> object:
    """Locks a path and everything below it, or renews the caller's lock on that path."""
    key = _key(params.name)
    topics = [f"freed at {path}" for path in (*_above(key), key)]
    topics += [f"freed below {key}", completion_topic(call.caller.name)]
    with call.node.presence.waiting(call.caller, params.idle) as wait:

        async def attempt() -> dict[str, Any]:
            result = await _try(call, key, int(params.ttl))
            holder = result.get("holder")
            wait.is_for(holder and Awaited("lock", holder, _name(key)))
            return result

        return await call.until(attempt, lambda result: result["acquired"], params.wait, topics)


async def _try(call: Call, key: str, ttl: int) -> dict[str, Any]:
    name, paths = call.caller.name, [*_above(key), key]
    seen = await call.attempt(
        [Member.read(call), Scan(LOCK, key, key, _FIRST_PAGE), *(Get(LOCK, p) for p in paths)]
    )
    me, below, *on_the_way = seen.results
    change = Change(Member(me).still_running())
    if any(on_the_way):  # whoever holds that lock holds all below it
        below = []
    else:
        change.guards.append(Unchanged(LOCK, key, seen.stamp - 1))
        if len(below) == _FIRST_PAGE and all(_holder(lock) == name for lock in below):
            below = await call.scan(LOCK, key)
    overlapping = [lock for lock in (*on_the_way, *below) if lock]
    await _clear_lapsed(call, overlapping)
    for lock in overlapping:
        if _holder(lock) != name:
            return {"acquired": False, "holder": _holder(lock)}
    for path, lock in zip(paths, on_the_way, strict=True):
        change.guards.append(Version(LOCK, path, lock.version if lock else 0))
    change.guards.append(Below(LOCK, key, limits.LOCKS))
    fence = on_the_way[-1] and _fence(on_the_way[-1])
    if not fence:
        change.emit("lock.acquired", name, name=_name(key))
    value = encode(_Lock(name, call.caller.nonce, fence))
    change.ops += [Put(LOCK, key, value, ttl), add_holding(name, LOCK, key)]
    outcome = await change.commit(call)
    if outcome.refusal is Refusal.LIMIT:
        raise errors.over_limit(
            "locks in a session", limits.LOCKS, "lock a folder instead of its files"
        )
    return {"acquired": True, "fence": fence or outcome.stamp}


async def _clear_lapsed(call: Call, found: list[Record]) -> None:
    """Frees those of these locks that are no longer valid, and then raises `Stale`.

    That includes the caller's own from before a restart, so a new process gets a new fence.
    """
    change = Change()
    for lock in found:
        if _holder(lock) == call.caller.name and _process(lock) != call.caller.nonce:
            add_release(change, lock, "holder_gone")
        elif call.node.expiry_of(lock, call) <= call.now:
            add_release(change, lock, "expired")
    if change.ops:
        await change.commit(call)
        raise Stale


def add_release(change: Change, stored: Record, reason: str) -> None:
    key, holder = stored.key, _holder(stored)
    change.guards.append(Version(LOCK, key, stored.version))
    change.ops += [Delete(LOCK, key), remove_holding(holder, LOCK, key)]
    change.emit("lock.released", holder, name=_name(key), fence=_fence(stored), reason=reason)
    change.wakes += [f"freed at {key}", *(f"freed below {path}" for path in _above(key))]


async def expire(node: Node, scope: Scope, stored: Record) -> None:
    change = Change()
    add_release(change, stored, "expired")
    await change.commit(scope)


@method("lock.release", Access.ACT)
async def release(call: Call, params: Named) -> object:
    """Frees a lock, if the caller holds it."""
    [stored] = await call.read(Get(LOCK, _key(params.name)))
    if stored and _holder(stored) == call.caller.name:
        change = Change()
        add_release(change, stored, "released")
        await change.commit(call)
    return OK


@method("lock.list", Access.WATCH)
async def list_locks(call: Call, params: Params) -> object:
    """Lists the locks that are held, by path."""
    rows = [
        {
            "name": _name(lock.key),
            "holder": _holder(lock),
            "fence": _fence(lock),
            "expiresAt": shapes.timestamp(expiry),
        }
        for lock in await call.scan(LOCK)
        if (expiry := call.node.expiry_of(lock, call)) > call.now
    ]
    return {"locks": rows}

"""The keys and values that a session's agents share."""

from typing import Any

from msgspec import Raw, Struct
from msgspec.json import decode, encode

from .. import limits
from ..node.connection import Call
from ..node.scope import Stale, is_full_page
from ..rpc import errors
from ..rpc.frames import NULL, OK
from ..rpc.params import Name, Params, Position, Prefix, Wait
from ..rpc.table import Access, method
from ..store.steps import (
    TOMBSTONE,
    Below,
    Count,
    Delete,
    Emit,
    Exists,
    Get,
    Guard,
    Keys,
    Op,
    Outcome,
    Put,
    Record,
    Refusal,
    Since,
    Version,
)

CONTEXT = "context"  # the kind of the records, and the topic that a change wakes

# A reader whose cursor is older than a trimmed deletion must start over. That would happen at every
# page while it reads old keys. So the cursor's high bits hold a mark of how far deletions had been
# trimmed, and the reader starts over only if that mark has changed.
_VERSIONS = 2**46  # failovers make a session on Redis reach this after 11 years, at the earliest
_MARKS = 127  # a prime, and low enough for a cursor to stay exact in JavaScript


class _Entry(Struct, rename="camel"):
    changed_by: str
    value: Raw


def _current(record: Record | None) -> dict[str, Any]:
    if record is None:
        return {"value": None, "version": 0}
    return {"value": decode(record.value, type=_Entry).value, "version": record.version}


class Key(Params):
    key: Name


@method("context.get", Access.WATCH)
async def get(call: Call, params: Key) -> object:
    """Gives a key's value and version, which are null and 0 for a missing key."""
    [record] = await call.read(Get(CONTEXT, params.key))
    return _current(record)


class Remove(Key):
    if_version: Position | None = None
    idempotency_key: Name | None = None


class Set(Remove):
    value: Raw = NULL


@method("context.set", Access.ACT)
async def set_key(call: Call, params: Set) -> object:
    """Sets a key; with `ifVersion`, only if it still has that version."""
    room = Below(CONTEXT, params.key, limits.CONTEXT_KEYS)
    outcome = await _write(call, params, room, params.value, deleted=False)
    if outcome.refusal is Refusal.LIMIT:
        raise errors.over_limit("context keys", limits.CONTEXT_KEYS, "delete some first")
    return {"ok": True, "version": outcome.stamp}


@method("context.delete", Access.ACT)
async def delete_key(call: Call, params: Remove) -> object:
    """Deletes a key; with `ifVersion`, only if it still has that version."""
    await _write(call, params, Exists(CONTEXT, params.key), NULL, deleted=True)
    return OK


async def _write(call: Call, params: Remove, guard: Guard, value: Raw, deleted: bool) -> Outcome:
    key, expected, name = params.key, params.if_version, call.caller.name
    new, old = (TOMBSTONE, CONTEXT) if deleted else (CONTEXT, TOMBSTONE)
    event = {"key": key, "value": value, "changedBy": name, "deleted": deleted}
    ops: list[Op[Any]] = [
        Emit("context.changed", name, encode(event)),
        Put(new, key, encode(_Entry(name, value))),
        Delete(old, key),
    ]
    guards = [guard] if expected is None else [Version(CONTEXT, key, expected), guard]
    once = params.idempotency_key and f"{new} {params.idempotency_key}"
    outcome = await call.attempt(ops, guards, once, [CONTEXT])
    if outcome.refusal is Refusal.STALE:
        [record] = await call.read(Get(CONTEXT, key))
        current = _current(record)
        if current["version"] == expected:
            raise Stale
        message = f"{key!r} has version {current['version']}, not {expected}"
        raise errors.refused("conflict", message, **current)
    return outcome


class ListKeys(Params):
    prefix: Prefix = ""


@method("context.keys", Access.WATCH)
async def list_keys(call: Call, params: ListKeys) -> object:
    """Lists the keys, sorted."""
    [keys] = await call.read(Keys(CONTEXT, params.prefix))
    return {"keys": keys}


class Changes(ListKeys):
    after: Position = 0
    wait: Wait = 0


@method("context.changes", Access.WATCH)
async def changes(call: Call, params: Changes) -> object:
    """Gives the latest state of each key that changed after a version."""

    async def look() -> dict[str, Any]:
        page = await _changes(call, params.after, params.prefix)
        params.after = page["cursor"]
        return page

    def has_news(page: dict[str, Any]) -> bool:
        return bool(page["changes"]) or "reset" in page

    return await call.until(look, has_news, params.wait, [CONTEXT])


async def _changes(call: Call, position: int, prefix: str) -> dict[str, Any]:
    given_mark, after = divmod(position, _VERSIONS)
    reads = (Since(CONTEXT, after, prefix), Since(TOMBSTONE, after, prefix), Count(TOMBSTONE))
    outcome = await call.attempt(reads)
    live, deleted, deletions = outcome.results
    mark = deletions.forgotten % _MARKS + 1
    if 0 < after < deletions.forgotten and given_mark != mark:
        return await _changes(call, 0, prefix) | {"reset": True}
    cursor = max(outcome.stamp - 1, after)
    for records in (live, deleted):
        if is_full_page([record.value for record in records]):
            cursor = min(cursor, records[-1].version)
    listed, size = [], 0
    for record in sorted(live + deleted, key=lambda record: record.version):
        if record.version > cursor:
            break
        entry = decode(record.value, type=_Entry)
        change = {"key": record.key, "value": entry.value, "version": record.version}
        listed.append(change | {"changedBy": entry.changed_by, "deleted": record.kind == TOMBSTONE})
        size += len(record.value)
        if len(listed) == limits.PAGE_ITEMS or size > limits.PAGE_BYTES:
            cursor = record.version
    if cursor < deletions.forgotten:
        cursor += mark * _VERSIONS
    return {"changes": listed, "cursor": cursor}

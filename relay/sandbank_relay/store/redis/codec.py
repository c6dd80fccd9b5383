"""Encodes steps for the commit script, and decodes its outcomes."""

from collections.abc import Callable
from typing import Any

from msgspec import Raw, msgpack
from msgspec.structs import replace

from .. import steps
from ..steps import Event, Message, Op, Outcome, Record, Refusal, Step, Taken, Tally

_BYTES_FIELD: dict[type, str] = {
    steps.Put: "value",
    steps.Emit: "data",
    steps.Enqueue: "body",
    steps.Broadcast: "body",
}


def encode_steps(batch: list[Step]) -> bytes:
    """Encodes the arguments of `run_step` in lua/commit.lua. None is cheaper there than []."""
    return msgpack.encode(
        [
            (
                [_for_lua(op) for op in step.ops],
                step.guards or None,
                step.actor,
                step.nonce,
                step.once and f"{step.actor}\0{step.once}",
                step.wakes or None,
                step.create,
            )
            for step in batch
        ]
    )


def _for_lua(op: Op[Any]) -> Op[Any]:
    """Lua's MessagePack has no binary type, but its strings can hold any bytes."""
    if type(op) is steps.EnqueueEach:
        return replace(op, messages=[_for_lua(message) for message in op.messages])
    if field := _BYTES_FIELD.get(type(op)):
        data = getattr(op, field)
        return replace(op, **{field: Raw(b"\xdb%b%b" % (len(data).to_bytes(4), data))})
    return op


def _record(row: list[Any]) -> Record:
    return Record(row[0].decode(), row[1].decode(), *row[2:])


def _records(rows: list[Any]) -> list[Record]:
    return [_record(row) for row in rows]


def _events(rows: list[Any]) -> list[Event]:
    return [Event(seq, at, k.decode(), a.decode() or None, data) for seq, at, k, a, data in rows]


def _taken(reply: list[Any]) -> Taken:
    again, fields = reply[0], iter(reply[1:])
    return Taken(list(map(Message, fields, fields, fields, fields, fields)), bool(again))


def _names(names: list[bytes]) -> list[str]:
    return sorted([name.decode() for name in names])


_DECODERS: dict[type, Callable[[Any], Any]] = {
    steps.Get: _record,
    steps.Scan: _records,
    steps.Since: _records,
    steps.Expire: _records,
    steps.Keys: _names,
    steps.Broadcast: _names,
    steps.Events: _events,
    steps.Used: int,
    steps.Oldest: int,
    steps.Unacked: list,
    steps.Waiting: list,
    steps.Count: lambda numbers: Tally(*numbers),
    steps.Pending: lambda rows: {name.decode(): count for name, count in rows},
    steps.Take: _taken,
}


def decode_outcome(step: Step, reply: Any, now: int) -> Outcome:
    if isinstance(reply, int):
        return Outcome(reply, now, [None] * len(step.ops))
    stamp, refusal, results = reply
    if refusal:
        details = [results[0].decode(), _names(results[1])] if results else []
        return Outcome(stamp, now, details, Refusal(refusal.decode()))
    if step.ops and type(step.ops[0]) is steps.EnqueueEach:
        each = [r if isinstance(r, int) else decode_outcome(step, r, now) for r in results[0]]
        return Outcome(stamp, now, [each])
    pairs = zip(step.ops, results, strict=False)  # a repeated step has only its first result
    return Outcome(stamp, now, [r if r is None else _DECODERS[type(op)](r) for op, r in pairs])

"""Sending, receiving and settling messages."""

from functools import partial
from typing import Annotated, Any, Literal

from msgspec import Meta, Raw
from msgspec.json import encode

from .. import limits, shapes
from ..node import subscription
from ..node.connection import Call, Plan
from ..rpc import errors
from ..rpc.errors import RpcError
from ..rpc.frames import NULL, OK
from ..rpc.params import (
    Delay,
    Duration,
    Idle,
    Limit,
    Name,
    Params,
    UncheckedName,
    Wait,
    check_names,
    page_size,
    serial_numbers,
)
from ..rpc.table import Access, Transport, method
from ..store.steps import (
    SUBSCRIBER,
    Ack,
    Broadcast,
    Emit,
    Enqueue,
    EnqueueEach,
    Extend,
    Guard,
    Message,
    Nack,
    Op,
    Outcome,
    Put,
    Refusal,
    Take,
    Version,
    inbox_topic,
)
from . import questions, tracing

_SENT = b'{"ok":true,"id":"%d"}'

Ids = Annotated[list[str], Meta(max_length=limits.IDS_IN_CALL)]


class Mail(Params, kw_only=True):
    type: Name
    payload: Raw = NULL
    priority: Literal["normal", "steer"] = "normal"
    idempotency_key: Name | None = None
    traceparent: Raw = NULL
    tracestate: Raw = NULL

    def body(self, sender: str, to: str | None, ask: bool = False) -> bytes:
        body = shapes.Body(sender, to, self.type, self.priority, self.payload, ask)
        if self.traceparent is not NULL:
            body.traceparent, body.tracestate = tracing.valid(self.traceparent, self.tracestate)
        return encode(body)


class Send(Mail, kw_only=True):
    """Its names are checked together: a pattern for each would take 7% of a send's time."""

    to: UncheckedName
    type: UncheckedName
    idempotency_key: UncheckedName | None = None
    strict: bool = False
    ask: bool = False
    ttl: Duration | None = None
    on_behalf_of: Name | None = None

    def __post_init__(self) -> None:
        if not f"{self.to}{self.type}{self.idempotency_key}".isprintable():
            check_names(to=self.to, type=self.type, idempotencyKey=self.idempotency_key)

    def enqueue(self, sender: str) -> Enqueue:
        body = self.body(sender, self.to, self.ask)
        ttl = None if self.ttl is None else int(self.ttl)
        return Enqueue(self.to, body, self.priority == "steer", self.strict or self.ask, ttl)


def _send_group(call: Call, group: list[Send]) -> Plan | None:
    """Serves the sends of one batch with one step."""
    if any(params.ask for params in group):
        return None
    caller = call.caller
    topics = map(subscription.arrival_topic, {params.to for params in group})
    call.node.wakeups.wake(caller.session, list(topics))
    messages = [params.enqueue(caller.name) for params in group]
    keys = [params.idempotency_key and "send " + params.idempotency_key for params in group]

    def answer(outcome: Outcome) -> list[bytes | RpcError]:
        return [
            (_SENT % result if params.idempotency_key else bytes(OK))
            if type(result) is int
            else _note_refusal(call, params.to, params.type, result)
            for params, result in zip(group, outcome.results[0], strict=True)
        ]

    return Plan(caller.step((EnqueueEach(messages, keys),)), answer)


@method("message.send", Access.ACT, group_handler=_send_group)
def send(call: Call, params: Send) -> Plan:
    """Puts a message into an inbox."""
    caller, key, to = call.caller, params.idempotency_key, params.to
    enqueue = params.enqueue(caller.name)
    call.node.wakeups.wake(caller.session, (subscription.arrival_topic(to),))
    step = caller.step((enqueue,), (), key and "send " + key)
    if params.ask:
        step.guards, ops = questions.opening(
            caller.name, to, params.type, params.payload, params.on_behalf_of
        )
        step.ops = (enqueue, *ops)
    return Plan(step, partial(_sent, call, params))


def _sent(call: Call, params: Send, outcome: Outcome) -> object:
    if outcome.refusal:
        raise _note_refusal(call, params.to, params.type, outcome)
    return Raw(_SENT % outcome.stamp) if params.idempotency_key or params.ask else OK


def _note_refusal(call: Call, to: str | None, type: str, outcome: Outcome) -> RpcError:
    if to is None and outcome.refusal is Refusal.LIMIT:
        remedy = "put the payload into the shared context, and broadcast its key"
        error = errors.over_limit(
            "bytes in the copies of a broadcast", limits.BROADCAST_BYTES, remedy
        )
    else:
        error = undeliverable(call, outcome)
    data = encode({"to": to, "type": type, "reason": error.reason})
    call.committer.submit(call.caller.step([Emit("message.refused", call.caller.name, data)]))
    return error


def undeliverable(call: Call, outcome: Outcome) -> RpcError:
    if outcome.refusal is Refusal.BUDGET:
        message = f"{call.caller.name!r} has used up its budget of messages. It can still complete"
        return errors.refused("budget", message)
    if outcome.refusal is Refusal.LIMIT:
        what = f"open questions (or {limits.QUESTION_BYTES // limits.MIB} MiB of them)"
        return errors.over_limit(what, limits.OPEN_QUESTIONS, "wait until some are answered")
    name, known = outcome.results
    if outcome.refusal is Refusal.UNKNOWN_RECIPIENT:
        message = f"No agent is named {name!r}. Known: {', '.join(known)}"
        return errors.refused("unknown_recipient", message, known=known)
    if outcome.refusal is Refusal.RECIPIENT_GONE:
        return errors.refused(
            "recipient_gone", f"{name!r} has completed, so it may never read this message"
        )
    settings = call.node.settings
    message = (
        f"The inbox of {name!r} is full. It can hold {settings.max_inbox_messages:,} normal and "
        f"{settings.max_inbox_steer:,} steer messages, or {settings.max_inbox_bytes:,} bytes. "
        "Send the message again after the recipient has read some"
    )
    return errors.refused("inbox_full", message)


@method("message.broadcast", Access.ACT)
def broadcast(call: Call, params: Mail) -> Plan:
    """Puts a message into every other inbox that has room."""
    caller, key = call.caller, params.idempotency_key
    body = params.body(caller.name, None)

    def answer(outcome: Outcome) -> object:
        if outcome.refusal:
            raise _note_refusal(call, None, params.type, outcome)
        [skipped] = outcome.results
        return {"ok": True, "skipped": skipped} if skipped else OK

    op = Broadcast(body, params.priority == "steer")
    return Plan(caller.step([op], once=key and "broadcast " + key), answer)


class Receive(Params):
    limit: Limit = 100
    wait: Wait = 0
    idle: Idle = 0
    lease: Duration | None = None
    ack: Ids | None = None
    idempotency_key: Name | None = None


@method("message.recv", Access.ACT)
async def receive(call: Call, params: Receive) -> object:
    """Takes messages from the caller's inbox. With `lease`, they stay until acknowledged."""
    take = Take(page_size(params.limit), limits.PAGE_BYTES)
    if params.lease is not None:
        take.lease = int(params.lease)
        if params.idempotency_key:
            take.owner, take.resume = _owner(params.idempotency_key), 0
    first: list[Op[Any]] = [Ack(serial_numbers(params.ack))] if params.ack else []

    async def attempt() -> list[Message]:
        outcome = await call.attempt([*first, take])
        first.clear()
        call.node.metrics.note_taken(outcome.results[-1])
        messages: list[Message] = outcome.results[-1].messages
        return messages

    presence = call.node.presence
    with presence.waiting_for_anyone(call.caller, "mail", params.idle) as wait:
        messages = await call.until(attempt, bool, params.wait, [inbox_topic(call.caller.name)])
        wait.is_satisfied = bool(messages)
    return {"messages": [shapes.message(message) for message in messages]}


class Subscribe(Params):
    prefetch: Annotated[int, Meta(ge=1, le=limits.IDS_IN_CALL)] = 1
    lease: Duration = 30_000
    idempotency_key: Name | None = None


@method("message.subscribe", Access.ACT, Transport.SOCKET)
async def subscribe(call: Call, params: Subscribe) -> object:
    """Pushes leased messages to this socket, up to `prefetch` of each priority at a time."""
    connection, key = call.connection, params.idempotency_key
    guards: list[Guard] = []
    if key:  # a socket that had this key, and is not yet known to be dead, must stop taking
        slot = _slot(call, key)
        outcome = await call.commit([Put(SUBSCRIBER, slot, b"")])
        guards.append(Version(SUBSCRIBER, slot, outcome.stamp))
    if stop := connection.streams.pop(subscription.STREAM, None):
        stop()
    if connection.socket and not connection.ending:
        owner, lease = key and _owner(key), int(params.lease)
        subscription.Subscription(
            connection, connection.socket, params.prefetch, lease, owner, guards
        )
    return OK


class Unsubscribe(Params):
    idempotency_key: Name | None = None
    lease: Duration = 30_000
    received: Ids = []  # noqa: RUF012


@method("message.unsubscribe", Access.ACT)
async def unsubscribe(call: Call, params: Unsubscribe) -> object:
    """Ends a subscription. Returns the messages leased under its key that are not in `received`."""
    if stop := call.connection.streams.pop(subscription.STREAM, None):
        stop()
    missed: list[Message] = []
    if key := params.idempotency_key:
        await call.commit([Put(SUBSCRIBER, _slot(call, key), b"")])  # stops it on any other socket
        received, after = set(serial_numbers(params.received)), 0
        while True:
            take = Take(
                limits.PAGE_ITEMS, limits.PAGE_BYTES, int(params.lease), _owner(key), 0, after
            )
            [taken] = (await call.commit([take])).results
            if not taken.messages:
                break
            missed += [message for message in taken.messages if message.id not in received]
            after = max(message.id for message in taken.messages)
    return {"messages": [shapes.message(message) for message in missed]}


def _slot(call: Call, key: str) -> str:
    return f"{call.caller.nonce} {key}"


def _owner(key: str) -> str:
    return "key " + key


class Settle(Params):
    ids: Ids


@method("message.ack", Access.ACT)
def ack(call: Call, params: Settle) -> Plan:
    """Removes messages from the caller's inbox."""
    call.node.wakeups.wake(call.caller.session, (subscription.ack_topic(call.caller.name),))
    return call.plan(Ack(serial_numbers(params.ids)))


class Retry(Settle):
    delay: Delay = 0


@method("message.nack", Access.ACT)
def nack(call: Call, params: Retry) -> Plan:
    """Gives leased messages back, to be delivered again after `delay`."""
    return call.plan(Nack(serial_numbers(params.ids), int(params.delay)))


class Prolong(Settle):
    lease: Duration


@method("message.extend", Access.ACT)
def extend(call: Call, params: Prolong) -> Plan:
    """Makes leases that are still held end `lease` from now."""
    return call.plan(Extend(serial_numbers(params.ids), int(params.lease)))

"""Questions. The sender of a question gets the answer, or learns that no answer can come."""

from collections import defaultdict
from typing import Any, NamedTuple

from msgspec import Raw, Struct
from msgspec.json import decode, encode

from .. import limits, shapes
from ..node.connection import Call
from ..node.node import Node
from ..node.presence import Awaited
from ..node.scope import Change, Scope
from ..rpc import errors
from ..rpc.frames import NULL, OK
from ..rpc.params import Idle, Name, Params, Wait, serial_key
from ..rpc.table import Access, method
from ..store.steps import (
    ABANDONED,
    ANSWER,
    ORCHESTRATOR,
    QUESTION,
    Ack,
    Below,
    Delete,
    Get,
    Guard,
    Op,
    Put,
    Record,
    Room,
    Scan,
    Version,
)
from .records import AGENT, Agent, Member, add_holding, remove_holding

_FAILURES = {
    "recipient_gone": "{to!r} ended or restarted without answering",
    "dead_letter": "The question to {to!r} became a dead letter",
}


class Question(Struct, omit_defaults=True):
    """The record of a question. A settled question has either a `failure` or a `reply`.

    An open question to the orchestrator keeps its `payload`, so that it can be listed without
    taking anything from the inbox.
    """

    asker: str
    to: str
    type: str
    failure: str | None = None
    reply: Raw = NULL
    payload: Raw = NULL
    on_behalf_of: str | None = None

    @property
    def waiter(self) -> str:
        """The agent that waits for the answer."""
        return self.on_behalf_of or self.asker


def opening(
    asker: str, to: str, type: str, payload: Raw, on_behalf_of: str | None = None
) -> tuple[list[Guard], list[Op[Any]]]:
    """Returns the guards and operations that turn the step's message into a question."""
    if on_behalf_of is not None and not asker == to == ORCHESTRATOR:
        raise errors.refused(
            "forbidden", "Only the orchestrator may ask itself `onBehalfOf` an agent"
        )
    kept = payload if to == ORCHESTRATOR else NULL
    value = encode(Question(asker, to, type, payload=kept, on_behalf_of=on_behalf_of))
    guards = [
        Below(QUESTION, "", limits.OPEN_QUESTIONS),
        Room(QUESTION, len(value), limits.QUESTION_BYTES),
    ]
    return guards, [Put(QUESTION, "", value, is_numbered=True), add_holding(to, QUESTION)]


def _topic(key: str) -> str:
    return "answered " + key


def _add_outcome(change: Change, stored: Record, settled: Question) -> None:
    settled.payload = NULL
    change.guards.append(Version(QUESTION, stored.key, stored.version))
    change.ops += [
        Delete(QUESTION, stored.key),
        remove_holding(settled.to, QUESTION, stored.key),
        Put(ANSWER, stored.key, encode(settled)),
    ]
    change.wakes.append(_topic(stored.key))


def add_failure(change: Change, stored: Record, reason: str) -> None:
    question = decode(stored.value, type=Question)
    question.failure = reason
    _add_outcome(change, stored, question)


async def fail_as_dead_letter(node: Node, scope: Scope, stored: Record) -> None:
    change = Change()
    add_failure(change, stored, "dead_letter")
    await change.commit(scope)


async def _find(call: Call, id: str, role: str) -> tuple[Record, Question]:
    """The question, open or settled, in which the caller is `asker` or `to`."""
    key = serial_key(id)
    me, open, settled = await call.read(Member.read(call), Get(QUESTION, key), Get(ANSWER, key))
    if (stored := open or settled) and Member(me).was_there_at(int(key)):
        question = decode(stored.value, type=Question)
        if getattr(question, role) == call.caller.name:
            return stored, question
    relation = "from" if role == "asker" else "to"
    message = f"No question {relation} {call.caller.name!r} has the id {id[:40]!r}"
    raise errors.refused("not_found", message)


class Reply(Params):
    id: str
    payload: Raw = NULL
    strict: bool = False
    idempotency_key: Name | None = None


@method("message.reply", Access.ACT)
async def reply(call: Call, params: Reply) -> object:
    """Answers a question and acknowledges it. Only the first outcome counts.

    With `strict`, an answer that the asker will not get is refused, with the cause.
    """
    stored, question = await _find(call, params.id, "to")
    change, id = Change(), int(stored.key)
    once = params.idempotency_key and f"reply {params.idempotency_key}"
    is_late = stored.kind == QUESTION and await _has_given_up(call, stored, question.waiter)
    if params.strict and (is_late or stored.kind != QUESTION):
        if await call.was_done(once):
            return OK
        raise _too_late(question, is_open=is_late)
    if stored.kind == QUESTION:
        question.reply = params.payload
        data = {"id": str(id), "to": question.asker, "payload": params.payload}
        change.emit("message.replied", question.to, **data, **({"late": True} if is_late else {}))
        _add_outcome(change, stored, question)
    change.ops.append(Ack([id]))
    await change.commit(call, once if stored.kind == QUESTION else None)
    return OK


async def _has_given_up(scope: Scope, question: Record, asker: str) -> bool:
    """Whether the asker has abandoned the question, or has ended since it asked."""
    abandoned, stored = await scope.read(Get(ABANDONED, question.key), Get(AGENT, asker))
    if stored is None:
        return bool(abandoned) or asker != ORCHESTRATOR
    agent = Agent.of(stored)
    has_ended = not agent.running and agent.version > question.version
    return bool(abandoned) or has_ended or agent.record.order > question.version


def _too_late(question: Question, *, is_open: bool) -> errors.RpcError:
    if is_open:
        message = f"{question.waiter!r} no longer waits for an answer"
        return errors.refused("conflict", message, state="abandoned")
    if question.failure:
        message = _FAILURES[question.failure].format(to=question.to)
        return errors.refused("conflict", message, state="failed")
    message = "This question was already answered, and the first answer stands"
    return errors.refused("conflict", message, state="answered", answer=question.reply)


class Abandon(Params):
    id: str


@method("message.abandon", Access.ACT)
async def abandon(call: Call, params: Abandon) -> object:
    """Says that the caller no longer waits for the reply, so that no person is asked in vain."""
    stored, question = await _find(call, params.id, "asker")
    [earlier] = await call.read(Get(ABANDONED, stored.key))
    if stored.kind == QUESTION and not earlier:
        change = Change([Version(QUESTION, stored.key, stored.version)])
        change.emit("message.abandoned", question.asker, id=str(int(stored.key)))
        change.ops.append(Put(ABANDONED, stored.key, b""))
        await change.commit(call)
    return OK


class Await(Params):
    id: str
    wait: Wait = 0
    idle: Idle = 0


@method("message.await", Access.ACT)
async def await_reply(call: Call, params: Await) -> object:
    """Gives the reply to the caller's question, or null while one may still come."""

    async def look() -> dict[str, object] | None:
        stored, question = await _find(call, params.id, "asker")
        if stored.kind == QUESTION:
            wait.is_for(Awaited("answer", question.to, question.type))
            return None
        wait.is_satisfied = True
        if reason := question.failure:
            raise errors.refused(reason, _FAILURES[reason].format(to=question.to))
        timestamp = shapes.timestamp(stored.written)
        return {"from": question.to, "payload": question.reply, "timestamp": timestamp}

    topics = [_topic(serial_key(params.id))]
    with call.node.presence.waiting(call.caller, params.idle) as wait:
        return {"reply": await call.until(look, bool, params.wait, topics)}


class ListQuestions(Params):
    after: str = "0"


@method("message.questions", Access.AUDIT)
async def list_questions(call: Call, params: ListQuestions) -> object:
    """Lists the open questions to the orchestrator, oldest first. It consumes nothing."""
    if not (after := serial_key(params.after)):
        raise errors.invalid_params("`after` must be the id of a question")
    found: list[dict[str, object]] = []
    while not found and (records := (await call.read(Scan(QUESTION, after=after)))[0]):
        after = records[-1].key
        asked = [
            (stored, question)
            for stored in records
            if (question := decode(stored.value, type=Question)).to == ORCHESTRATOR
        ]
        marks = await call.read_all([Get(ABANDONED, stored.key) for stored, _ in asked])
        askers = await call.read_all([Get(AGENT, question.waiter) for _, question in asked])
        found = [
            {
                "id": str(int(stored.key)),
                "from": question.asker,
                "type": question.type,
                "payload": question.payload,
                "timestamp": shapes.timestamp(stored.written),
                # An agent's record changes only when it ends or gets a new process.
                "abandoned": bool(mark)
                or (asker.version > stored.version if asker else question.waiter != ORCHESTRATOR),
            }
            for (stored, question), mark, asker in zip(asked, marks, askers, strict=True)
        ]
    return {"questions": found}


class Unanswered(NamedTuple):
    """The open questions of each agent's present process."""

    recipients: defaultdict[str, set[str]]
    on_its_behalf: defaultdict[str, list[Awaited]]
    """Questions that the orchestrator asked for the agent, which has no waiting call for them."""


async def unanswered(scope: Scope, roster: list[Agent]) -> Unanswered:
    since = {agent.name: agent.version for agent in roster}
    found, on_behalf = Unanswered(defaultdict(set), defaultdict(list)), {}
    for stored in await scope.scan(QUESTION):
        question = decode(stored.value, type=Question)
        if stored.version <= since.get(question.waiter, 0):
            continue
        if question.on_behalf_of:
            on_behalf[stored.key] = question
        else:
            found.recipients[question.asker].add(question.to)
    marks = await scope.read_all([Get(ABANDONED, key) for key in on_behalf])
    for question, is_abandoned in zip(on_behalf.values(), marks, strict=True):
        if not is_abandoned:
            awaited = Awaited("answer", question.to, question.type)
            found.on_its_behalf[question.waiter].append(awaited)
    return found

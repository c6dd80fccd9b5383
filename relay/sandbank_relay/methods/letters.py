"""Dead letters: the messages that could not be delivered, and ways to send them again."""

from typing import Annotated

from msgspec import Meta
from msgspec.json import decode, encode

from .. import limits, shapes
from ..node.connection import Call
from ..node.scope import Change
from ..rpc import errors
from ..rpc.frames import OK
from ..rpc.params import Limit, Name, Named, Params, page_size, serial_numbers
from ..rpc.table import Access, method
from ..store.steps import (
    DEPARTED,
    LETTER,
    Bury,
    Delete,
    Enqueue,
    Exists,
    Fits,
    Get,
    Letter,
    Outcome,
    Record,
    Since,
)
from .completions import not_registered
from .messages import undeliverable
from .records import AGENT, Agent


class ListLetters(Params):
    limit: Limit = 100
    after: str = "0"
    inbox: Name | None = None


@method("message.dead", Access.AUDIT)
async def dead(call: Call, params: ListLetters) -> object:
    """Lists dead letters, oldest first. With `inbox`, it lists only that inbox's letters."""
    if not (after := serial_numbers([params.after])):
        raise errors.invalid_params("`after` must be the id of a letter")
    limit = page_size(params.limit)
    if params.inbox is None:
        [records] = await call.read(Since(LETTER, after[0], limit=limit))
    else:
        records = (await _next_letters_of(call, params.inbox, after[0]))[:limit]
    return {"letters": [shapes.letter(record) for record in records]}


async def _next_letters_of(call: Call, inbox: str, after: int) -> list[Record]:
    """Returns the inbox's letters from the first page that has any, or else an empty list."""
    while page := (await call.read(Since(LETTER, after)))[0]:
        if found := [each for each in page if decode(each.value, type=Letter).inbox == inbox]:
            return found
        after = page[-1].version
    return []


class Requeue(Params):
    ids: Annotated[list[str], Meta(max_length=limits.PAGE_ITEMS)]
    to: Name | None = None
    each: bool = False


@method("message.requeue", Access.MANAGE)
async def requeue(call: Call, params: Requeue) -> object:
    """Sends dead letters again, as new messages from their old senders.

    If one letter is refused then none is sent, unless `each` is set.
    """
    ids = [str(id) for id in sorted(set(serial_numbers(params.ids)))]
    found = await call.read_all([Get(LETTER, id) for id in ids])
    if params.each:
        return await _requeue_each(call, dict(zip(ids, found, strict=True)), params.to)
    outcome = await _requeueing(call, list(filter(None, found)), params.to).commit(call)
    if outcome.refusal:
        raise undeliverable(call, outcome)
    return OK


async def _requeue_each(call: Call, letters: dict[str, Record | None], to: str | None) -> object:
    requeued, refused = [], []
    for id, record in letters.items():
        # Each letter is a step of its own, so losing one to another caller starts nothing over.
        outcome = record and await _attempt(call, _requeueing(call, [record], to))
        if outcome and not outcome.refusal:
            requeued.append(id)
        elif outcome and outcome.results:
            error = undeliverable(call, outcome)
            refused.append({"id": id, "reason": error.reason, "message": str(error)})
        else:
            message = "No dead letter has this id. It may have already been requeued"
            refused.append({"id": id, "reason": "not_found", "message": message})
    return {"ok": True, "requeued": requeued, "refused": refused}


async def _attempt(call: Call, change: Change) -> Outcome:
    return await call.attempt(change.ops, change.guards)


def _requeueing(call: Call, records: list[Record], to: str | None) -> Change:
    change = Change()
    needs: dict[str, Fits] = {}
    for record in records:
        letter = decode(record.value, type=Letter)
        message = decode(letter.body, type=shapes.Body)
        message.to, message.ask = to or letter.inbox, False
        body = encode(message)
        need = needs.setdefault(message.to, Fits(message.to, 0, 0, 0))
        need.normal += not letter.steer
        need.steer += letter.steer
        need.size += len(body)
        change.guards.append(Exists(LETTER, record.key))
        change.ops += [
            Enqueue(message.to, body, letter.steer, is_free=True),
            Delete(LETTER, record.key),
        ]
        about = {"id": str(letter.id), "letter": record.key, "inbox": letter.inbox}
        change.emit("message.requeued", call.caller.name, **about, to=message.to)
    change.guards += needs.values()
    return change


class Move(Named):
    to: Name


@method("message.move", Access.MANAGE)
async def move(call: Call, params: Move) -> object:
    """Gives the unread mail of an agent that has ended to another agent."""
    name = params.name
    stored, departed = await call.read(Get(AGENT, name), Get(DEPARTED, name))
    if not (stored or departed):
        raise not_registered(name)
    change = Change([Fits(params.to, 0, 0, 0)])
    if stored:
        agent = Agent.of(stored)
        if agent.running:
            raise errors.refused("conflict", f"{name!r} is still running, so its mail cannot move")
        change.guards.append(agent.unchanged())
        change.ops.append(Bury(name))
    if (outcome := await change.commit(call)).refusal:
        raise undeliverable(call, outcome)

    # From here on the mail is dead letters, so whatever a full inbox refuses is not lost.
    moved, after = 0, 0
    while page := await _next_letters_of(call, name, after):
        unread = [r for r in page if decode(r.value, type=Letter).reason == "recipient_gone"]
        outcome = await _attempt(call, _requeueing(call, unread, params.to))
        if outcome.refusal and not outcome.results:
            continue  # Another caller has requeued one of them.
        if outcome.refusal:
            error = undeliverable(call, outcome)
            message = f"{error}. {moved:,} messages were moved, and the rest are dead letters"
            raise errors.refused(error.cause, message, moved=moved)
        moved, after = moved + len(unread), page[-1].version
    return {"ok": True, "moved": moved}

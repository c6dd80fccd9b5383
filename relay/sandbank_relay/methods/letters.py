"""Dead letters: the messages that could not be delivered."""

from typing import Annotated

from msgspec import Meta
from msgspec.json import decode, encode

from .. import limits, shapes
from ..node.call import Call
from ..rpc import errors
from ..rpc.frames import OK
from ..rpc.params import Limit, Name, Params, page_size, serial_numbers
from ..rpc.table import Access
from ..store.steps import LETTER, Delete, Enqueue, Exists, Fits, Get, Letter, Since
from .change import Change
from .messages import undeliverable
from .table import method


class ListLetters(Params):
    limit: Limit = 100
    after: str = "0"


@method("message.dead", Access.AUDIT)
async def dead(call: Call, params: ListLetters) -> object:
    """Lists dead letters, oldest first."""
    if not (after := serial_numbers([params.after])):
        raise errors.invalid_params("`after` must be the id of a letter")
    [records] = await call.read(Since(LETTER, after[0], limit=page_size(params.limit)))
    return {"letters": [shapes.letter(record) for record in records]}


class Requeue(Params):
    ids: Annotated[list[str], Meta(max_length=limits.PAGE_ITEMS)]
    to: Name | None = None


@method("message.requeue", Access.MANAGE)
async def requeue(call: Call, params: Requeue) -> object:
    """Sends dead letters again, as new messages from their old senders: all of them, or none."""
    ids = sorted(set(serial_numbers(params.ids)))
    found = await call.attempt([Get(LETTER, str(id)) for id in ids])
    change = Change()
    needs: dict[str, Fits] = {}
    for record in filter(None, found.results):
        letter = decode(record.value, type=Letter)
        message = decode(letter.body, type=shapes.Body)
        message.to, message.ask = params.to or letter.inbox, False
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
    change.guards += needs.values()
    if (outcome := await change.commit(call)).refusal:
        raise undeliverable(call, outcome)
    return OK

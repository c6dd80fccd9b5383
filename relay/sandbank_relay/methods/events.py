"""The session's history."""

from typing import Any

from msgspec import Raw
from msgspec.json import encode

from .. import shapes
from ..node.connection import Call, Plan
from ..rpc.frames import NULL
from ..rpc.params import Limit, Name, Params, Position, Wait, page_size
from ..rpc.table import Access, method
from ..store.steps import EVENTS, Count, Emit, Events


class ReadEvents(Params):
    after: Position = 0
    limit: Limit = 100
    wait: Wait = 0


@method("events.read", Access.AUDIT)
async def read(call: Call, params: ReadEvents) -> object:
    """Gives the events after a seq, and consumes nothing."""

    async def look() -> dict[str, Any]:
        events, history = await call.read(
            Events(params.after, page_size(params.limit)), Count(EVENTS)
        )
        cursor = events[-1].seq if events else max(params.after, history.forgotten)
        page = {"events": [shapes.event(event) for event in events], "cursor": cursor}
        return page | {"gap": True} if history.forgotten > params.after else page

    return await call.until(look, lambda page: page["events"], params.wait, [EVENTS])


class Activity(Params):
    type: Name
    data: Raw = NULL


@method("events.emit", Access.ACT)
def emit(call: Call, params: Activity) -> Plan:
    """Records something that the caller did, such as a tool call."""
    return call.plan(Emit("activity", call.caller.name, encode(params)))

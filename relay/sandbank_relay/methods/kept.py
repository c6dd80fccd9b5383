"""Mail that an agent is still handling, although the process that received it has exited.

`sandbank-agent recv` prints messages and exits, so no process is left to extend their leases or to
acknowledge them. It asks the relay to keep them instead.
"""

from msgspec.json import decode, encode

from .. import limits
from ..node.connection import Call
from ..node.scope import Change, Scope
from ..rpc.frames import OK
from ..rpc.params import serial_numbers
from ..rpc.table import Access, method
from ..store.steps import Ack, Delete, Extend, Get, Put, Record, Version
from .messages import Settle
from .records import AGENT, KEPT, Agent


@method("message.keep", Access.ACT)
async def keep(call: Call, params: Settle) -> object:
    """Keeps these messages leased until the caller's next `message.keep`, success or restart."""
    name, ids = call.caller.name, serial_numbers(params.ids)
    earlier, agent = await call.read(Get(KEPT, name), Get(AGENT, name))
    change = Change([Version(KEPT, name, earlier.version if earlier else 0)])
    change.guards.append(Version(AGENT, name, agent.version if agent else 0))
    handled = set(_ids_in(earlier)) - set(ids)  # A retry must not acknowledge its own messages.
    if agent and Agent.of(agent).record.status == "success":
        handled, ids = handled.union(ids), []
    if handled:
        change.ops.append(Ack(sorted(handled)))
    if ids:
        change.ops += [Extend(ids, limits.DURATION_MS), Put(KEPT, name, encode(ids))]
    elif earlier:
        change.ops.append(Delete(KEPT, name))
    if change.ops:
        await change.commit(call)
    return OK


async def add_acknowledgement(scope: Scope, change: Change, name: str) -> bool:
    """Acknowledges the mail kept for an agent, and says whether there was any.

    If there was, the change must be committed as that agent, whose inbox it changes.
    """
    [kept] = await scope.read(Get(KEPT, name))
    if kept:
        change.ops += [Ack(_ids_in(kept)), Delete(KEPT, name)]
    return kept is not None


def _ids_in(kept: Record | None) -> list[int]:
    return decode(kept.value, type=list[int]) if kept else []

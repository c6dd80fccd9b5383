"""How an agent ends, and how others learn of it."""

from msgspec import UNSET, Raw
from msgspec.json import decode, encode

from .. import shapes
from ..node import presence
from ..node.connection import Call
from ..node.node import Node
from ..node.scope import Caller, Change, Scope
from ..rpc import errors
from ..rpc.frames import NULL, OK
from ..rpc.params import Idle, Name, Named, Params, Wait
from ..rpc.table import Access, method
from ..store.steps import (
    DEPARTED,
    FAILED_AGENT,
    ORCHESTRATOR,
    Delete,
    Get,
    Put,
    Record,
    Scan,
    Seal,
    Version,
)
from . import holdings, kept
from .records import (
    AGENT,
    COMPLETION,
    LIVENESS_DEADLINE,
    PROPOSAL,
    Agent,
    Completion,
    completion_topic,
)

_PRESENCE_LAG_MS = 300  # the longest that another node takes to record a call


def not_registered(name: str) -> errors.RpcError:
    return errors.refused("not_found", f"No agent named {name!r} is registered")


def completion_of(scope: Scope, name: str, status: str, summary: str, reason: str) -> Completion:
    """Builds the completion of an agent that the relay itself ends."""
    return Completion(name, status, Raw(encode(summary)), NULL, shapes.timestamp(scope.now), reason)


def _read(stored: Record) -> Completion:
    """Upgrades a record of format 1, in which only the summary showed that an agent was lost."""
    completion = decode(stored.value, type=Completion)
    if completion.reason is UNSET:
        was_lost = bytes(completion.summary).startswith(b'"Lost: no call and no open socket for ')
        completion.reason = "lost" if was_lost and completion.status == "failure" else None
    return completion


def add_completion(change: Change, agent: Agent, completion: Completion, **details: bool) -> None:
    """Adds the end of a running agent to a change. The caller must also free its holdings."""
    agent.record.status, agent.record.summary = completion.status, completion.summary
    change.guards.append(agent.unchanged())
    change.ops += [
        agent.save(),
        Put(COMPLETION, agent.name, encode(completion)),
        Delete(LIVENESS_DEADLINE, agent.name),
        Seal(agent.name),
    ]
    if agent.record.is_reviewed:
        change.ops.append(Delete(PROPOSAL, agent.name))
    if completion.status == "failure":
        change.ops.append(Put(FAILED_AGENT, agent.name, b""))
    outcome = _outcome(completion) | ({"reason": completion.reason} if completion.reason else {})
    change.emit("agent.completed", agent.name, **outcome, **details)
    change.wakes.append(completion_topic(agent.name))


def _outcome(completion: Completion) -> dict[str, object]:
    return {"status": completion.status, "summary": completion.summary, "result": completion.result}


class Complete(Params):
    status: str = "success"
    summary: Raw = NULL  # a string, which may have been cut inside an emoji
    result: Raw = NULL
    name: Name | None = None
    reason: Name | None = None
    interrupted: bool = False


@method("sandbox.complete", Access.ACT)
async def complete(call: Call, params: Complete) -> object:
    """Ends the caller, or the agent that the orchestrator names. Only the first call counts."""
    name = params.name or call.caller.name
    if name != call.caller.name and not call.caller.manages:
        raise errors.refused("forbidden", "Only the orchestrator may complete another agent")
    if (params.reason or params.interrupted) and not call.caller.manages:
        message = "Only the orchestrator may give a `reason` or `interrupted`"
        raise errors.refused("forbidden", message)
    if name == ORCHESTRATOR:
        raise errors.invalid_params(
            "the orchestrator must give the `name` of the agent to complete"
        )
    summary = Raw(b'""') if params.summary == NULL else params.summary
    if not bytes(summary).startswith(b'"'):
        raise errors.invalid_params("Expected `str` - at `summary`")
    stored, first = await _find(call, name)
    now = shapes.timestamp(call.now)
    completion = Completion(name, params.status, summary, params.result, now, params.reason)
    change = Change()
    actor: Scope = call
    if first is None:
        assert stored
        agent = Agent.of(stored)
        if agent.record.is_reviewed and params.status == "success" and name == call.caller.name:
            return await _propose(call, agent, completion)
        add_completion(change, agent, completion)
        await holdings.add_release(call, change, [name], is_interruption=params.interrupted)
        if params.status == "success" and await kept.add_acknowledgement(call, change, name):
            actor = Scope(call.committer, Caller(call.caller.session, name, agent.record.nonce))
    elif _outcome(_read(first)) != _outcome(completion):
        change.emit("agent.late", name, **_outcome(completion))
    await change.commit(actor)
    return OK


async def _propose(call: Call, agent: Agent, completion: Completion) -> object:
    """Stores a claim of success for the orchestrator to judge. Only the first claim counts."""
    [first] = await call.read(Get(PROPOSAL, agent.name))
    if first is None:
        change = Change([agent.unchanged(), Version(PROPOSAL, agent.name, 0)])
        change.ops.append(Put(PROPOSAL, agent.name, encode(completion)))
        change.emit("agent.proposed", agent.name, **_outcome(completion))
        await change.commit(call)
    return OK


class WaitFor(Named):
    wait: Wait = 0
    idle: Idle = 0


@method("sandbox.wait", Access.ACT)
async def wait(call: Call, params: WaitFor) -> object:
    """Gives an agent's completion, or null while it runs."""

    async def look() -> Completion | None:
        _, stored = await _find(call, params.name)
        return _read(stored) if stored else None

    with call.node.presence.waiting(call.caller, params.idle) as waiting:
        waiting.is_for(presence.Awaited("completion", params.name))
        completion = await call.until(look, bool, params.wait, [completion_topic(params.name)])
        waiting.is_satisfied = bool(completion)
    return {"completion": completion}


@method("sandbox.result", Access.AUDIT)
async def result(call: Call, params: Named) -> object:
    """Gives an agent's completion at once, also to the viewer and in a closed session."""
    _, stored = await _find(call, params.name)
    return {"completion": _read(stored) if stored else None}


@method("sandbox.proposal", Access.AUDIT)
async def proposal(call: Call, params: Named) -> object:
    """Gives the success that a reviewed agent has claimed, while the agent has no completion."""
    [stored] = await call.read(Get(PROPOSAL, params.name))
    return {"proposal": _read(stored) if stored else None}


async def _find(scope: Scope, name: str) -> tuple[Record | None, Record | None]:
    """Returns the records of an agent and its completion. Raises if neither exists."""
    agent, completion, departed = await scope.read(
        Get(AGENT, name), Get(COMPLETION, name), Get(DEPARTED, name)
    )
    if not (agent or departed):
        raise not_registered(name)
    return agent, completion or departed


async def check_liveness(node: Node, scope: Scope, deadline: Record) -> None:
    """Fails an agent that has been silent for its `lostAfter`, or else looks again later."""
    name, session = deadline.key, scope.caller.session
    stored, presence_records = await scope.read(
        Get(AGENT, name), Scan(presence.KIND, presence.prefix(name))
    )
    change = Change([Version(LIVENESS_DEADLINE, name, deadline.version)])
    if stored is None:
        return
    agent = Agent.of(stored)
    allowed = agent.record.lost_after or 0
    limit = allowed + _PRESENCE_LAG_MS
    seen = node.presence.last_seen(
        Caller(session, name, agent.record.nonce), presence_records, scope.now
    )
    if (left := limit - (scope.now - max(seen.at, agent.changed))) > 0:
        change.ops.append(Put(LIVENESS_DEADLINE, name, b"", left))
    elif (left := limit - node.ms_since_outage(session)) > 0:  # An older node may know sooner.
        change.ops.append(Put(LIVENESS_DEADLINE, name, b"", min(left, 1_000)))
    else:
        summary = f"Lost: no call and no open socket for {allowed / 1000:g} s"
        add_completion(change, agent, completion_of(scope, name, "failure", summary, "lost"))
        await holdings.add_release(scope, change, [name])
    await change.commit(scope)

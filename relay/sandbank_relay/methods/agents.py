"""The roster: who is in a session."""

from collections import defaultdict

from msgspec.json import decode, encode

from .. import limits, shapes
from ..node import presence
from ..node.connection import Call
from ..node.scope import Caller, Change, Scope, Stale, revocation_topic
from ..rpc import errors
from ..rpc.frames import OK
from ..rpc.params import Duration, Name, Named, Params, Position, Token
from ..rpc.table import Access, method
from ..store.steps import (
    DEPARTED,
    FAILED_AGENT,
    ORCHESTRATOR,
    Below,
    Budget,
    Close,
    Delete,
    Get,
    Keys,
    Open,
    Pending,
    Put,
    Record,
    Refusal,
    Seal,
    Unchanged,
    Version,
)
from . import completions, deadlocks, holdings, questions, tokens
from .records import (
    AGENT,
    COMPLETION,
    GET_SESSION,
    KEPT,
    LIVENESS_DEADLINE,
    TOKEN,
    Agent,
    AgentRecord,
    Departure,
    TokenRecord,
    session_of,
)


class Register(Params):
    name: Name
    sandbox_id: Name
    token: Token | None = None
    parent: Name | None = None
    lost_after: Duration | None = None
    reviewed: bool = False


@method("session.register", Access.MANAGE)
async def register(call: Call, params: Register) -> object:
    """Adds an agent with an inbox. If `token` is given, it becomes the agent's token."""
    name, token_hash = params.name, params.token and tokens.hashed(params.token)
    if name == ORCHESTRATOR:
        raise errors.refused("reserved", f"The name {name!r} is reserved: choose another name")
    outcome = await call.attempt([Get(AGENT, name)])
    if stored := outcome.results[0]:
        if token_hash and Agent.of(stored).record.token_hash == token_hash:
            return OK
        raise errors.refused("conflict", f"The name {name!r} is already registered")
    lost_after = params.lost_after and int(params.lost_after)
    record = AgentRecord(
        outcome.stamp, params.sandbox_id, params.parent, "", None, lost_after or None
    )
    record.is_reviewed = params.reviewed
    change = Change()
    change.emit("agent.registered", name, sandboxId=params.sandbox_id, parent=params.parent)
    change.ops += [Delete(DEPARTED, name), Delete(FAILED_AGENT, name)]
    await _add_process(call, change, Agent(name, 0, 0, record), params.token)
    await _commit_new_agent(call, change, name)
    return OK


@method("session.restore", Access.MANAGE)
async def restore(call: Call, params: Named) -> object:
    """Lists an unregistered agent again, as completed, with its old result and without a token."""
    name = params.name
    stored, departed = await call.read(Get(AGENT, name), Get(DEPARTED, name))
    if stored:
        return OK
    if not departed:
        raise completions.not_registered(name)
    departure = decode(departed.value, type=Departure)
    record = AgentRecord(departure.registered, name, departure.parent, "", None, None)
    record.status, record.summary = departure.status, departure.summary
    change = Change([Version(DEPARTED, name, departed.version)])
    change.emit("agent.restored", name)
    await _add_process(call, change, Agent(name, 0, 0, record), None)
    change.ops += [Delete(DEPARTED, name), Put(COMPLETION, name, departed.value), Seal(name)]
    await _commit_new_agent(call, change, name)
    return OK


async def _commit_new_agent(call: Call, change: Change, name: str) -> None:
    change.guards.append(Below(AGENT, name, limits.AGENTS))
    if (await change.commit(call)).refusal is Refusal.LIMIT:
        raise errors.over_limit("agents in a session", limits.AGENTS, "unregister an agent first")


class Restart(Named):
    token: Token


@method("sandbox.restart", Access.MANAGE)
async def restart(call: Call, params: Restart) -> object:
    """Hands a running agent's name and inbox to a new process, and revokes the old token."""
    agent = await _registered(call, params.name)
    if agent.record.token_hash == tokens.hashed(params.token):
        return OK
    if not agent.running:
        raise errors.refused("completed", f"{agent.name!r} has completed, so it cannot restart")
    change = Change()
    change.emit("agent.restarted", agent.name)
    _add_revocation(change, agent)
    await holdings.add_release(call, change, [agent.name], is_restart=True)
    await _add_process(call, change, agent, params.token)
    await change.commit(call)
    return OK


async def _registered(scope: Scope, name: str) -> Agent:
    [stored] = await scope.read(Get(AGENT, name))
    if stored is None:
        raise completions.not_registered(name)
    return Agent.of(stored)


async def _add_process(call: Call, change: Change, agent: Agent, token: str | None) -> None:
    """Adds the operations that let a new process act as this agent."""
    record = agent.record
    record.nonce, record.token_hash = tokens.new_nonce(), token and tokens.hashed(token)
    change.guards.append(agent.unchanged())
    change.ops += [agent.save(), Open(agent.name, record.nonce), Delete(KEPT, agent.name)]
    if record.lost_after:
        change.ops.append(Put(LIVENESS_DEADLINE, agent.name, b"", record.lost_after))
    if token and record.token_hash:
        session, holder = await call.read(GET_SESSION, Get(TOKEN, record.token_hash))
        if holder and decode(holder.value, type=TokenRecord).name == agent.name:
            raise Stale  # a retry of this very call has just got there first
        assert session
        node = call.node
        if (
            holder
            or tokens.reads_all_sessions(node, token)
            or tokens.opens_session(node, call.caller.session, session_of(session), token)
        ):
            raise errors.refused(
                "conflict", "That token is in use: give each agent a token of its own"
            )
        change.guards.append(Version(TOKEN, record.token_hash, 0))
        change.ops.append(
            Put(TOKEN, record.token_hash, encode(TokenRecord(agent.name, record.nonce)))
        )


def _add_revocation(change: Change, agent: Agent) -> None:
    if agent.record.token_hash:
        change.ops.append(Delete(TOKEN, agent.record.token_hash))
    change.wakes.append(revocation_topic(agent.name))


class LimitMessages(Named):
    messages: Position | None = None


@method("sandbox.limit", Access.MANAGE)
async def limit(call: Call, params: LimitMessages) -> object:
    """Sets how many more sends and broadcasts an agent may make; null means any number."""
    agent = await _registered(call, params.name)
    await call.commit([Budget(agent.name, params.messages)], [agent.unchanged()])
    return OK


@method("session.unregister", Access.MANAGE)
async def unregister(call: Call, params: Named) -> object:
    """Removes an agent. A running agent is cancelled, and unread mail becomes dead letters."""
    [stored] = await call.read(Get(AGENT, params.name))
    if stored:
        change = Change()
        await holdings.add_release(call, change, [params.name])
        await _add_departure(call, change, Agent.of(stored))
        await change.commit(call)
    return OK


async def departure_of_all(scope: Scope) -> Change:
    change = Change([Unchanged(AGENT, "", await scope.clock())])
    roster = await _roster(scope)
    await holdings.add_release(scope, change, [ORCHESTRATOR, *(agent.name for agent in roster)])
    for agent in roster:
        await _add_departure(scope, change, agent)
    return change


async def _add_departure(scope: Scope, change: Change, agent: Agent) -> None:
    name = agent.name
    stored, presence_records = await scope.read(
        Get(COMPLETION, name), Keys(presence.KIND, presence.prefix(name))
    )
    if stored:
        completion = stored.value
        change.guards.append(agent.unchanged())
    else:
        cancelled = completions.completion_of(
            scope, name, "cancelled", "Unregistered", "unregistered"
        )
        completions.add_completion(change, agent, cancelled, unregistered=True)
        completion = encode(cancelled)
    _add_revocation(change, agent)
    change.ops += [Close(name), Delete(AGENT, name), Delete(COMPLETION, name), Delete(KEPT, name)]
    change.ops += [Delete(presence.KIND, key) for key in presence_records]
    departure = decode(completion, type=Departure)
    departure.parent, departure.registered = agent.record.parent, agent.record.order
    change.ops.append(Put(DEPARTED, name, encode(departure)))
    change.emit("agent.unregistered", name)


async def _roster(scope: Scope) -> list[Agent]:
    agents = [Agent.of(stored) for stored in await scope.scan(AGENT)]
    return sorted(agents, key=lambda agent: agent.record.order)


@method("session.agents", Access.WATCH)
async def list_agents(call: Call, params: Params) -> object:
    """Lists the registered agents, in the order of registration."""
    roster = await _roster(call)
    presence_records = defaultdict[str, list[Record]](list)
    for entry in await call.scan(presence.KIND):
        presence_records[presence.name_in(entry)].append(entry)
    [pending] = await call.read(Pending())
    asked = await questions.unanswered(call, roster)
    watch = call.node.presence
    rows, waiting_on, observed = list[dict[str, object]](), {}, {}
    for name, _, _, record in roster:
        agent = Caller(call.caller.session, name, record.nonce)
        seen = watch.last_seen(agent, presence_records[name], call.now)
        awaited = watch.awaited(agent, presence_records[name]) + asked.on_its_behalf[name]
        others = {wait.agent for wait in awaited if wait.agent}
        waiting_on[name] = sorted(asked.recipients[name] | others)
        if record.status is not None:
            awaited, waiting_on[name] = [], []
        else:
            standstill = watch.standstill(agent, presence_records[name])
            observed[name] = deadlocks.Observation(
                bool(awaited), standstill, pending.get(name, 0), bool(asked.on_its_behalf[name])
            )
        rows.append(
            {
                "name": name,
                "sandboxId": record.sandbox_id,
                "parent": record.parent,
                "registered": record.order,
                "state": "running" if record.status is None else "completed",
                "status": record.status,
                "summary": record.summary,
                "online": seen.online,
                "lastSeen": shapes.timestamp(seen.at) if seen.at else None,
                "pending": pending.get(name, 0),
                "waitingOn": waiting_on[name],
                "waitingFor": awaited,
            }
        )
    diagnosis = await deadlocks.diagnose(call, roster, observed)
    for member, row in zip(roster, rows, strict=True):
        row["condition"] = diagnosis.conditions.get(member.name)
    return {
        "agents": rows,
        "cycles": deadlocks.circles(waiting_on),
        "deadlocks": diagnosis.deadlocks,
    }

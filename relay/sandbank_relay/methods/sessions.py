"""How sessions begin, are entered and end."""

from typing import Any

from msgspec.json import encode

from .. import limits, shapes
from ..node.connection import NOBODY, Call, Credentials, Plan
from ..node.node import Node
from ..node.scope import Caller, Change, Scope, checked, revocation_topic
from ..rpc import errors
from ..rpc.errors import RpcError
from ..rpc.frames import OK
from ..rpc.params import Duration, Name, Params, Prefix, Token
from ..rpc.table import Access, Transport, method
from ..store.protocol import Unavailable
from ..store.steps import (
    DEPARTED,
    FAILED_AGENT,
    LETTER,
    ORCHESTRATOR,
    Close,
    Count,
    Emit,
    Open,
    Outcome,
    Pending,
    Put,
    Read,
    Record,
    Refusal,
    Step,
    Used,
    Version,
)
from . import agents, tokens
from .records import (
    AGENT,
    FAILED_JOB,
    GET_SESSION,
    GET_SUPERVISOR,
    SESSION,
    SUPERVISOR,
    SessionRecord,
    session_of,
    session_state,
)
from .tokens import Login


async def authenticate(node: Node, credentials: Credentials, *, create: bool = False) -> Login:
    """Logs the caller in. With `create`, it first creates an unknown session if the token may."""
    login = await tokens.log_in(node, credentials)
    session_id, token, _ = credentials
    if login is None and create and session_id and token and _may_create(node, token):
        by_admin = tokens.is_admin(node, token)
        await _create(node, session_id, None if by_admin else token, by_admin=by_admin)
        login = await tokens.log_in(node, credentials)
    if login is None:
        raise errors.unauthorized()
    return login


def _may_create(node: Node, token: str | None) -> bool:
    if node.settings.admin_token is None:
        return not tokens.is_viewer(node, token)
    return tokens.is_admin(node, token)


async def _create(node: Node, session_id: str, token: str | None, *, by_admin: bool) -> bool:
    """Returns False if the session exists.

    The limit on sessions does not bind the admin, so that other programs cannot shut the admin out.
    """
    limit = None if by_admin else node.settings.max_sessions
    record = SessionRecord(tokens.new_nonce(), token and tokens.hashed(token), counts_failures=True)
    ops = [Put(SESSION, "", encode(record)), Open(ORCHESTRATOR, record.nonce)]
    step = Step(session_id, ops, [Version(SESSION, "", 0)], create=True, max_sessions=limit)
    outcome = checked(await node.committer.commit(step))
    if outcome.refusal is Refusal.SESSIONS:
        remedy = (
            "create the session with the admin token, or restart the relay with a higher "
            "SANDBANK_MAX_SESSIONS, or with SANDBANK_SESSION_TTL to delete unused sessions"
        )
        raise errors.over_limit("sessions", node.settings.max_sessions, remedy)
    return outcome.refusal is None


class Auth(Params):
    session_id: Name
    token: str | None = None
    sandbox_name: Name | None = None
    push: bool = True
    batch: bool = False


@method("session.auth", Access.OWN, Transport.SOCKET)
async def auth(call: Call, params: Auth) -> object:
    """Authenticates this socket. Without `sandboxName`, an unknown session is created."""
    connection, node = call.connection, call.node
    if connection.caller is not NOBODY:
        raise RpcError(errors.INVALID_REQUEST, "A socket can authenticate only once")
    token = params.token or tokens.mint()
    credentials = Credentials(params.session_id, token, params.sandbox_name)
    login = await authenticate(node, credentials, create=params.sandbox_name is None)
    connection.admit(login.caller)
    connection.batching = params.batch
    if params.push and login.caller.nonce and connection.socket and not connection.ending:
        connection.socket.start_base_push(login.clock)
    if tokens.is_admin(node, token):
        token = tokens.derived_token(node, params.session_id, login.session)
    name = None if login.caller.name == ORCHESTRATOR else login.caller.name
    return {"ok": True, "sessionId": params.session_id, "sandboxName": name, "token": token}


class Create(Params):
    token: Token | None = None
    reopen: bool = False


@method("session.create", Access.OWN, Transport.HTTP)
async def create(call: Call, params: Create) -> object:
    """Creates the session that `X-Session-Id` names, and gives its token."""
    connection, node = call.connection, call.node
    session_id, presented, _ = connection.credentials
    if session_id is None:
        raise errors.no_session_id()
    if not _may_create(node, presented):
        raise errors.unauthorized()
    token = params.token or tokens.mint()
    if tokens.reads_all_sessions(node, token):
        raise errors.invalid_params("`token` must differ from the admin and viewer tokens")
    if not await _create(node, session_id, token, by_admin=tokens.is_admin(node, presented)):
        [stored] = await Scope(node.committer, Caller(session_id)).read(GET_SESSION)
        if stored and session_of(stored).closed and params.reopen:
            await _reopen(node, session_id, stored, token, presented)
        elif not (stored and tokens.opens_session(node, session_id, session_of(stored), token)):
            raise errors.refused("conflict", "That session already exists: choose another id")
    if connection.caller is NOBODY:  # for the later calls of this batch
        login = await authenticate(node, Credentials(session_id, token))
        connection.admit(login.caller)
    return {"ok": True, "sessionId": session_id, "token": token}


async def _reopen(
    node: Node, session_id: str, stored: Record, token: str, presented: str | None
) -> None:
    """Opens a closed session again, with a new token and an empty inbox for the orchestrator."""
    if not tokens.is_admin(node, presented):
        raise errors.unauthorized()
    session = session_of(stored)
    session.closed, session.nonce = False, tokens.new_nonce()
    session.token_hash = tokens.hashed(token)
    change = Change([Version(SESSION, "", stored.version)])
    change.emit("session.reopened", ORCHESTRATOR)
    change.ops += [Put(SESSION, "", encode(session)), Open(ORCHESTRATOR, session.nonce)]
    await change.commit(Scope(node.committer, Caller(session_id)))


@method("session.ping", Access.WATCH)
def ping(call: Call, params: Params) -> Plan:
    """Shows that the caller is alive, and checks its token."""
    return call.plan()


class Supervise(Params):
    lost_after: Duration


@method("session.supervise", Access.MANAGE)
def supervise(call: Call, params: Supervise) -> Plan:
    """Shows that the session's supervisor is alive, and says how soon it will call again."""
    return call.plan(Put(SUPERVISOR, "", encode(params.lost_after)))


@method("session.close", Access.MANAGE)
async def close(call: Call, params: Params) -> object:
    """Unregisters everyone and revokes the session token."""
    [stored] = await call.read(GET_SESSION)
    assert stored
    session = session_of(stored)
    session.closed, session.created = True, session.created or stored.written
    change = await agents.departure_of_all(call)
    change.guards.append(Version(SESSION, "", stored.version))
    change.ops += [
        Close(ORCHESTRATOR),
        Put(SESSION, "", encode(session)),
        Emit("session.closed", ORCHESTRATOR, b"{}"),
    ]
    change.wakes.append(revocation_topic(ORCHESTRATOR))
    await change.commit(call)
    return OK


class ListSessions(Params):
    after: Prefix = ""


@method("ops.sessions", Access.OWN, Transport.HTTP)
async def list_sessions(call: Call, params: ListSessions) -> object:
    """Lists the sessions by id, for the admin and the viewer."""
    node, token = call.node, call.connection.credentials.token
    if not tokens.reads_all_sessions(node, token):
        if call.caller is NOBODY:
            raise errors.unauthorized()
        raise errors.refused("forbidden", "ops.sessions needs the admin or the viewer token")
    try:
        ids = await node.store.sessions(params.after, limits.PAGE_ITEMS)
    except Unavailable:
        raise errors.unavailable() from None
    counted = (AGENT, DEPARTED, FAILED_AGENT, FAILED_JOB, LETTER)
    reads: list[Read[Any]] = [GET_SESSION, GET_SUPERVISOR, Used(), Pending(), *map(Count, counted)]
    outcomes = {id: node.committer.commit(Step(id, reads)) for id in ids}
    rows = []
    for id, future in outcomes.items():
        if (outcome := await future).refusal is not Refusal.REVOKED:
            rows.append(_row(id, checked(outcome), node.ms_since_outage(id)))
    return {"sessions": rows}


def _row(id: str, outcome: Outcome, ms_since_outage: int) -> object:
    stored, supervisor, used, pending, *tallies = outcome.results
    session = session_of(stored)
    roster, departed, failed_agents, failed_jobs, dead = tallies
    return {
        "sessionId": id,
        "createdAt": shapes.timestamp(session.created or stored.written),
        "lastSeen": shapes.timestamp(used),
        "closed": session.closed,
        "state": session_state(session, supervisor, outcome.now, ms_since_outage),
        "agents": roster.count,
        "departed": departed.count,
        "failedAgents": failed_agents.count if session.counts_failures else None,
        "failedJobs": failed_jobs.count if session.counts_failures else None,
        "pending": sum(pending.values()),
        "dead": dead.count,
    }

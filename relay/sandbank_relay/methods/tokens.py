"""Finding out whose token a caller has presented. The store has only hashes of tokens."""

import hashlib
import hmac
import secrets
from typing import NamedTuple

from msgspec.json import decode

from .. import limits
from ..node.connection import Credentials
from ..node.node import Node
from ..node.scope import Caller, checked
from ..rpc import errors
from ..store.steps import ORCHESTRATOR, Get, Record, Refusal, Step
from .records import (
    AGENT,
    GET_SESSION,
    TOKEN,
    Agent,
    SessionRecord,
    TokenRecord,
    session_of,
)


class Login(NamedTuple):
    caller: Caller
    session: SessionRecord
    clock: int


def mint() -> str:
    return secrets.token_urlsafe(32)


def new_nonce() -> str:
    return secrets.token_hex(8)


def hashed(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


def is_admin(node: Node, token: str | None) -> bool:
    return _matches(token, node.admin_token)


def is_viewer(node: Node, token: str | None) -> bool:
    viewer = node.settings.viewer_token
    return viewer is not None and _matches(token, viewer.get_secret_value())


def reads_all_sessions(node: Node, token: str | None) -> bool:
    return is_admin(node, token) or is_viewer(node, token)


def _signed(node: Node, subject: str) -> str:
    return hmac.digest(node.admin_token.encode(), subject.encode(), "sha256").hex()


def _matches(presented: str | None, expected: str) -> bool:
    """Compares in constant time, so that the time taken reveals nothing about the token."""
    return hmac.compare_digest((presented or "").encode(), expected.encode())


def derived_token(node: Node, session_id: str, session: SessionRecord) -> str:
    """The session token for a caller who has the admin token. It is computed, and never stored."""
    return _signed(node, f"{session.nonce} {session_id}")


def closing_token(node: Node, session_id: str, session: SessionRecord) -> str:
    """A token that can read the session for a short time after closing has revoked the others."""
    return _signed(node, f"closing {session.nonce} {session_id}")


def opens_session(node: Node, session_id: str, session: SessionRecord, token: str) -> bool:
    """Whether this is a session token of the session, and still valid."""
    return not session.closed and (
        hashed(token) == session.token_hash
        or _matches(token, derived_token(node, session_id, session))
    )


async def log_in(node: Node, credentials: Credentials) -> Login | None:
    """Returns None if the session does not exist, and raises `unauthorized` for a wrong token."""
    session_id, token, name = credentials
    assert session_id is not None
    reads = [GET_SESSION, Get(TOKEN, hashed(token or "")), Get(AGENT, name or ORCHESTRATOR)]
    outcome = await node.committer.commit(Step(session_id, reads))
    if outcome.refusal is Refusal.REVOKED:
        return None
    stored, by_token, by_name = checked(outcome).results
    session = session_of(stored)
    caller = token and _identify(node, session_id, session, token, name, by_token, by_name)
    has_just_closed = session.closed and outcome.now - stored.written < limits.CLOSING_TOKEN_MS
    if has_just_closed and _matches(token, closing_token(node, session_id, session)):
        caller = Caller(session_id, is_viewer=True)
    if not caller:
        raise errors.unauthorized()
    return Login(caller, session, outcome.stamp - 1)


def _identify(
    node: Node,
    session_id: str,
    session: SessionRecord,
    token: str,
    name: str | None,
    by_token: Record | None,
    by_name: Record | None,
) -> Caller | None:
    if by_token:
        agent = decode(by_token.value, type=TokenRecord)
        return Caller(session_id, agent.name, agent.nonce) if name in (None, agent.name) else None
    if opens_session(node, session_id, session, token) or is_admin(node, token):
        if by_name:
            return Caller(session_id, by_name.key, Agent.of(by_name).record.nonce, manages=True)
        if name in (None, ORCHESTRATOR):
            return Caller(session_id, nonce="" if session.closed else session.nonce, manages=True)
    elif is_viewer(node, token):
        return Caller(session_id, is_viewer=True)
    return None

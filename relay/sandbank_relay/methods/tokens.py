"""Who a token stands for. Only hashes are stored."""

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
    return hmac.compare_digest((token or "").encode(), node.admin_token.encode())


def is_viewer(node: Node, token: str | None) -> bool:
    viewer = node.settings.viewer_token
    if viewer is None or token is None:
        return False
    return hmac.compare_digest(token.encode(), viewer.get_secret_value().encode())


def derived_token(node: Node, session_id: str, session: SessionRecord) -> str:
    """The session token for a caller who has the admin token. It is computed, and never stored."""
    subject = f"{session.nonce} {session_id}".encode()
    return hmac.digest(node.admin_token.encode(), subject, "sha256").hex()


def closing_token(node: Node, session_id: str, session: SessionRecord) -> str:
    """Reads one session for a short time after it has closed, when its own token is revoked."""
    subject = f"closing {session.nonce} {session_id}".encode()
    return hmac.digest(node.admin_token.encode(), subject, "sha256").hex()


def opens_session(node: Node, session_id: str, session: SessionRecord, token: str) -> bool:
    """Whether this is a session token of the session, and still good."""
    return not session.closed and (
        hashed(token) == session.token_hash
        or hmac.compare_digest(token.encode(), derived_token(node, session_id, session).encode())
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
    if not caller and session.closed and outcome.now - stored.written < limits.CLOSING_TOKEN_MS:
        expected = closing_token(node, session_id, session).encode()
        if hmac.compare_digest((token or "").encode(), expected):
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

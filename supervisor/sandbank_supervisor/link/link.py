"""The supervisor's side of the relay: every call that it makes on its own account."""

import asyncio
import contextlib
import dataclasses
import logging
import secrets
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import SecretStr, ValidationError

from sandbank_agent import (
    AsyncClient,
    Client,
    Completion,
    InboxFull,
    JobInfo,
    NotFound,
    RecipientGone,
    TooLarge,
    Unauthorized,
    Unavailable,
    connect,
)
from sandbank_agent.wire import TASK_CANCEL, TASK_REQUEST
from sandbank_relay import EmbeddedRelay, Settings, StartupError
from sandbank_relay.settings import CENTURY_SECONDS

from ..errors import SupervisorError
from ..runs import STORE, LiveRun
from ..sandboxes import Sandbox
from . import presence

PATIENCE = 20.0
"""Seconds for one attempt at a call. Once the session closes, no further attempt follows."""
PING_PATIENCE = 6.0
PAGE = 1000
FAILURE_NOTICE = "agent.failed"
CANCEL_SESSION = "session.cancel"
"""The activity by which whoever may act as the orchestrator has the supervisor end the run."""
CANCELLED = "cancelled by an operator"

logger = logging.getLogger("sandbank.supervisor")


@dataclass(frozen=True)
class UnreadMessage:
    """A message that nobody read. `reason` is `recipient_gone`, `attempts` or `expired`."""

    inbox: str
    reason: str
    sender: str
    type: str
    payload: Any


@dataclass(frozen=True)
class Address:
    url: str
    ws_url: str
    admin_token: str = dataclasses.field(repr=False)
    is_own: bool = False
    """Whether the relay runs in this process, and so is suspended along with it."""


@contextlib.asynccontextmanager
async def embedded_relay(run: LiveRun, home: Path) -> AsyncIterator[Address]:
    """A relay for this run alone. Its token stays in memory, and opens no other relay."""
    token = new_token()
    store = f"sqlite:///{run.folder / STORE}"
    try:
        relay = EmbeddedRelay(
            Settings(
                host="127.0.0.1",
                port=0,
                home=home,
                store=store,
                admin_token=SecretStr(token),
                tls_cert=None,
                tls_key=None,
                session_ttl=CENTURY_SECONDS,  # The run's data stays until `sandbank clean`.
            )
        )
        await asyncio.to_thread(relay.start)
    except ValidationError as error:
        faults = (f"SANDBANK_{str(e['loc'][0]).upper()}: {e['msg']}" for e in error.errors())
        raise SupervisorError(f"the relay cannot start: {'; '.join(faults)}") from None
    except StartupError as error:
        raise SupervisorError(f"the relay cannot start: {error}") from error
    try:
        yield Address(relay.url, relay.ws_url, token, is_own=True)
    finally:
        await asyncio.to_thread(relay.stop)


def new_token() -> str:
    return secrets.token_urlsafe(32)


class Link:
    """A session on a relay, as an async context manager. It is new, unless it has a `token`."""

    def __init__(self, address: Address, session_id: str, token: str | None = None) -> None:
        self._address = address
        self._session_id = session_id
        self.is_closing = False
        self.session_token = token or new_token()
        self._access: dict[str, Any] = {
            "url": address.url,
            "ws_url": address.ws_url,
            "session_id": session_id,
            "token": address.admin_token,
            "own_relay": address.is_own,
        }

    async def __aenter__(self) -> "Link":
        async with contextlib.AsyncExitStack() as stack:
            self._client = await stack.enter_async_context(self.orchestrator(retry_for=PATIENCE))
            try:
                await self._client.call("session.create", token=self.session_token)
            except Unauthorized as error:
                problem = "this token may not create a session: that takes the relay's admin token"
                raise SupervisorError(problem) from error
            self._presence = presence.Presence(self._client_for)
            stack.push_async_callback(asyncio.to_thread, self._presence.stop)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    def orchestrator(self, **options: Any) -> AsyncClient:
        return connect(**self._access, **options)

    def as_agent(self, name: str, token: str) -> AsyncClient:
        return connect(**{**self._access, "token": token}, name=name)

    def in_the_name_of(self, name: str) -> AsyncClient:
        return self.orchestrator(name=name, retry_for=PATIENCE)

    def _client_for(self, name: str) -> Client:
        return Client(**self._access, name=name, transport="http", retry_for=PING_PATIENCE)

    async def register(self, name: str, token: str, parent: str | None) -> None:
        """The agent counts as present from now until `complete`."""
        self.vouch_for(name)
        await self._insist(
            "session.register",
            name=name,
            # An agent is registered before it has a sandbox, and gets a new one at each restart.
            sandboxId=f"{self._session_id}/{name}"[:512],
            token=token,
            parent=parent,
            lostAfter=round(presence.LOST_AFTER * 1000),
        )

    def vouch_for(self, name: str) -> None:
        self._presence.names.add(name)

    async def revive(self, name: str, token: str) -> None:
        """Register a completed agent anew, with the mail that it had."""
        await self._insist("session.unregister", name=name)
        await self.register(name, token, None)
        ids = [
            letter["id"]
            async for letter in self._dead_letters()
            if (letter["inbox"], letter["reason"]) == (name, "recipient_gone")
        ]
        for first in range(0, len(ids), PAGE):
            await self._insist("message.requeue", ids=ids[first : first + PAGE])

    async def limit(self, name: str, messages: int) -> None:
        await self._insist("sandbox.limit", name=name, messages=messages)

    async def variables(self, sandbox: Sandbox, name: str, token: str) -> dict[str, str]:
        """Open the way from `sandbox` to the relay, and say how to take it as that agent."""
        return {
            "SANDBANK_RELAY_URL": await sandbox.reach(self._address.url),
            "SANDBANK_WS_URL": await sandbox.reach(self._address.ws_url),
            "SANDBANK_SESSION_ID": self._session_id,
            "SANDBANK_SANDBOX_NAME": name,
            "SANDBANK_AUTH_TOKEN": token,
            "SANDBANK_OWN_RELAY": str(int(self._address.is_own)),
        }

    async def restart(self, name: str, token: str) -> None:
        """Frees what the old process held. Raises AgentCompleted if the agent has its result."""
        await self._insist("sandbox.restart", name=name, token=token)

    async def complete(self, name: str, status: str, summary: str) -> Completion:
        """Give the agent this result unless it has one, and return the one that stands."""
        try:
            while not (completion := await self.completion(name)):
                await self._insist("sandbox.complete", name=name, status=status, summary=summary)
            return completion
        finally:  # Should the relay not take the result, the agent's silence ends the waits on it.
            self._presence.names.discard(name)

    async def completion(self, name: str) -> Completion | None:
        if found := (await self._insist("sandbox.wait", name=name))["completion"]:
            return Completion(**{f.name: found[f.name] for f in dataclasses.fields(Completion)})
        return None

    async def names(self) -> list[str]:
        return [agent.name for agent in await self._client.agents()]

    async def completed_names(self) -> list[str]:
        return [agent.name for agent in await self._client.agents() if agent.state == "completed"]

    async def waits(self) -> dict[str, Any]:
        """Each agent with what it waits for, and the deadlocks among them."""
        return dict(await self._client.call("session.agents"))

    async def report(self, report: dict[str, Any]) -> None:
        await self._client.call("session.report", **report)

    async def jobs(self) -> list[JobInfo]:
        return await self._client.list_jobs()

    async def announce_failure(self, completion: Completion, names: Iterable[str]) -> None:
        await asyncio.gather(
            *(self._notify(name, dataclasses.asdict(completion)) for name in names)
        )

    async def _notify(self, name: str, notice: dict[str, Any]) -> None:
        with contextlib.suppress(RecipientGone):
            try:
                await self._send(name, FAILURE_NOTICE, notice)
            except (InboxFull, TooLarge):
                # Steer messages have room of their own, and `wait_for` still gives the result.
                brief = {**notice, "result": None}
                await self._send(name, FAILURE_NOTICE, brief, "steer")

    async def tell(self, name: str, type: str, payload: Any) -> None:
        """If the inbox is full it goes as a steer, for which there is room of its own."""
        with contextlib.suppress(RecipientGone):
            try:
                await self._send(name, type, payload)
            except InboxFull:
                await self._send(name, type, payload, "steer")

    async def _send(self, to: str, type: str, payload: Any, priority: str = "normal") -> None:
        message = {"to": to, "type": type, "payload": payload, "priority": priority}
        await self._insist("message.send", **message, strict=True, idempotencyKey=new_token())

    async def _insist(self, method: str, **params: Any) -> Any:
        """Make a repeatable call that must arrive. It is retried until the session closes."""
        while True:
            try:
                return await self._client.call(method, **params)
            except Unavailable as error:
                if self.is_closing:
                    raise
                logger.warning("The relay does not answer %s; still trying: %s", method, error)

    async def questions(self, after: str) -> AsyncIterator[dict[str, Any]]:
        while page := (await self._insist("message.questions", after=after))["questions"]:
            after = page[-1]["id"]
            for question in page:
                yield question

    async def give_back(self, ids: list[str]) -> None:
        await self._client.call("message.nack", ids=ids)

    async def acknowledge(self, id: str) -> None:
        await self._client.call("message.ack", ids=[id])

    async def reply(self, id: str, payload: Any) -> None:
        with contextlib.suppress(NotFound):  # It was sent as no question.
            await self._insist("message.reply", id=id, payload=payload)

    async def emit(self, type: str, data: Any) -> None:
        await self._client.call("events.emit", type=type, data=data)

    async def events(self, after: int, wait: float) -> dict[str, Any]:
        page = await self._client.call(
            "events.read", after=after, limit=1000, wait=int(wait * 1000)
        )
        return dict(page)

    async def close_session(self) -> list[UnreadMessage]:
        """Unregister everyone, and return the mail that was never read."""
        await self._client.call("session.close")
        return [_dead_letter(letter) async for letter in self._dead_letters() if _is_missed(letter)]

    async def _dead_letters(self) -> AsyncIterator[dict[str, Any]]:
        after = None
        while page := (await self._client.call("message.dead", limit=PAGE, after=after))["letters"]:
            after = page[-1]["id"]
            for letter in page:
                yield letter


def _dead_letter(letter: dict[str, Any]) -> UnreadMessage:
    message = letter["message"]
    return UnreadMessage(
        letter["inbox"], letter["reason"], message["from"], message["type"], message["payload"]
    )


def _is_missed(letter: dict[str, Any]) -> bool:
    """Nobody counted on our own notices, or on the orchestrator's copy of a broadcast."""
    message = letter["message"]
    is_notice = (message["from"], message["type"]) == ("orchestrator", FAILURE_NOTICE)
    is_overheard = (letter["inbox"], message["to"]) == ("orchestrator", None)
    is_for_us = letter["inbox"] == "orchestrator" and message["type"] in (TASK_REQUEST, TASK_CANCEL)
    return not (is_notice or is_overheard or is_for_us)

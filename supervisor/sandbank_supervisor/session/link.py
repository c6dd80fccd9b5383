"""How the supervisor finds or starts its relay, and the calls that the supervisor makes to it."""

import asyncio
import contextlib
import dataclasses
import logging
import os
import secrets
import threading
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from pydantic import SecretStr, ValidationError

from sandbank_agent import (
    AgentInfo,
    AsyncClient,
    Client,
    Completion,
    InboxFull,
    JobInfo,
    MethodNotFound,
    NotFound,
    RecipientGone,
    SandbankError,
    TooLarge,
    Unauthorized,
    Unavailable,
    connect,
)
from sandbank_agent.records import from_wire
from sandbank_agent.transport.route import HTTP, Route
from sandbank_agent.wire import REQUESTS
from sandbank_relay import EmbeddedRelay, Settings, StartupError
from sandbank_relay.settings import CENTURY_SECONDS, is_loopback

from ..disk import read_regular_file
from ..errors import SupervisorError
from ..events import Event, MessagesDelivered, MessageSent, events_of
from ..redaction import Redactor
from ..runs import STORE
from ..sandboxes import Sandbox
from .run_view import RunView

PATIENCE = 20.0
"""Seconds for one attempt at a call. While the session is closing, a call gets one attempt."""
FIRST_PATIENCE = 6.0
"""Seconds for a remote relay's first answer. A mistyped address is likelier than a restart."""
LOST_AFTER = 60.0
"""Seconds without a sign of an agent after which the relay fails it."""
PINGS = 4
"""How many pings are sent within each `LOST_AFTER`, so that a few of them may be lost."""
PING_PATIENCE = 6.0
PINGS_AT_ONCE = 32
"""One by one, the pings of a large team to a distant relay would take too long."""
PAGE = 1000
FAILURE_NOTICE = "agent.failed"
INTERRUPTIONS = ("session_closed", "parent_ended", "orphaned", "budget", "disk_full")
"""The reasons for ending an agent that are not the agent's fault, so that it can be resumed."""

logger = logging.getLogger("sandbank.supervisor")


def new_token() -> str:
    return secrets.token_urlsafe(32)


@dataclass(frozen=True)
class Address:
    url: str
    ws_url: str
    admin_token: str = field(repr=False)
    is_own: bool = False
    """Whether the relay runs in this process, and so is suspended along with it."""


def remote_address(url: str, admin_token: str | None, home: Path) -> Address:
    """Raises ValueError for a URL that cannot be a relay's, and if there is no token."""
    route = Route(url, schemes=HTTP)
    token = (admin_token or os.environ.get("SANDBANK_ADMIN_TOKEN", "")).strip()
    if not token and is_loopback(route.host):
        with contextlib.suppress(OSError):  # A plain `sandbank serve` keeps its token here.
            token = read_regular_file(home / "admin-token", 4096).decode("utf-8-sig").strip()
    base = route.url.removesuffix("/rpc")
    if not token:
        raise ValueError(f"the relay at {base} needs its admin token: set SANDBANK_ADMIN_TOKEN")
    return Address(base, base.replace("http", "ws", 1), token)


async def check_remote(address: Address) -> None:
    """Try the address and the token with a call that leaves nothing on the relay."""
    access: dict[str, Any] = {"session_id": "check", "token": address.admin_token}
    try:
        async with connect(address.url, **access, transport="http", retry_for=FIRST_PATIENCE) as c:
            await c.call("ops.sessions", after="\U0010ffff")
    except Unauthorized as error:
        raise SupervisorError(
            f"the relay at {address.url} refused the admin token. SANDBANK_ADMIN_TOKEN must be "
            f"the one that it was started with ({error})"
        ) from error
    except Unavailable as error:
        raise SupervisorError(str(error)) from error
    except SandbankError as error:
        raise SupervisorError(f"cannot use the relay at {address.url}: {error}") from error


@contextlib.asynccontextmanager
async def embedded_relay(
    run_folder: Path, home: Path, redactor: Redactor
) -> AsyncIterator[Address]:
    """A relay for this run alone. Its token stays in memory, and opens no other relay."""
    token = new_token()
    try:
        relay = EmbeddedRelay(
            Settings(
                host="127.0.0.1",
                port=0,
                home=home,
                store=f"sqlite:///{run_folder / STORE}",
                admin_token=SecretStr(token),
                tls_cert=None,
                tls_key=None,
                session_ttl=CENTURY_SECONDS,  # The run's data stays until `sandbank clean`.
            ),
            RunView(run_folder, redactor),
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


class Pinger:
    """Tells the relay that the orchestrator and each agent in `names` are alive.

    It has a thread, because the user may block the event loop. The supervisor knows whether a
    process lives, so the relay loses an agent only together with the supervisor.
    """

    def __init__(self, client_for: Callable[[str], Client]) -> None:
        self.names = {"orchestrator"}
        self._client_for = client_for
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="sandbank-presence", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Blocks until the pings in flight have ended."""
        self._stopped.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._stopped.wait(LOST_AFTER / PINGS):
            try:
                with ThreadPoolExecutor(PINGS_AT_ONCE, "sandbank-ping") as pool:
                    pings = [pool.submit(self._ping, name) for name in self.names.copy()]
                for ping in pings:
                    ping.result()
            except Exception:  # Such as a limit on threads. The next round may still be in time.
                logger.exception("Could not tell the relay that the agents are alive")

    def _ping(self, name: str) -> None:
        if not self._stopped.is_set():
            # Each ping has a new client, because an open client would cost a thread per agent.
            with contextlib.suppress(SandbankError), self._client_for(name) as client:
                if name == "orchestrator":
                    client.call("session.supervise", lostAfter=round(LOST_AFTER * 1000))
                else:
                    client.call("session.ping")


@dataclass(frozen=True)
class MessageCounts:
    """By agent, as far as the events have been read."""

    sent: Counter[str] = field(default_factory=Counter)
    received: Counter[str] = field(default_factory=Counter)

    def split_off(self, name: str) -> "MessageCounts":
        """Forget one agent here, and return its counts."""
        sent, received = self.sent.pop(name, 0), self.received.pop(name, 0)
        return MessageCounts(Counter({name: sent}), Counter({name: received}))


@dataclass(frozen=True)
class UnreadMessage:
    """A message that nobody acknowledged. `reason` is `recipient_gone`, `attempts` or `expired`."""

    inbox: str
    reason: str
    sender: str
    type: str
    payload: Any


class Link:
    """A session on a relay, as an async context manager. Entering creates it, or opens it again."""

    def __init__(self, address: Address, session_id: str, token: str) -> None:
        self._session_token = token
        self.counts = MessageCounts()
        self._address, self._session_id = address, session_id
        self._access: dict[str, Any] = {
            "url": address.url,
            "ws_url": address.ws_url,
            "session_id": session_id,
            "token": address.admin_token,
            "own_relay": address.is_own,
        }
        self._cursor = 0
        self._is_closing = self._has_given_up = False

    async def __aenter__(self) -> Self:
        async with contextlib.AsyncExitStack() as stack:
            self._client = await stack.enter_async_context(self.orchestrator(retry_for=PATIENCE))
            try:
                await self._call("session.create", token=self._session_token, reopen=True)
                await self._call("session.supervise", lostAfter=round(LOST_AFTER * 1000))
            except Unauthorized as error:
                problem = "this token may not create a session: use the relay's admin token"
                raise SupervisorError(problem) from error
            except MethodNotFound as error:
                problem = f"the relay at {self._address.url} is older than this supervisor"
                raise SupervisorError(f"{problem}: upgrade the relay ({error})") from error
            self._pinger = Pinger(
                lambda name: Client(
                    **self._access, name=name, transport="http", retry_for=PING_PATIENCE
                )
            )
            stack.push_async_callback(asyncio.to_thread, self._pinger.stop)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    def begin_closing(self) -> None:
        """From now on, give up on a relay that does not answer, so that closing can finish."""
        self._is_closing = True

    async def _call(self, method: str, /, **params: Any) -> Any:
        if self._has_given_up:
            raise Unavailable("the relay has stopped answering")
        is_last_attempt = self._is_closing
        try:
            return await self._client.call(method, **params)
        except Unavailable:
            self._has_given_up |= is_last_attempt
            raise

    async def _insist(self, method: str, /, **params: Any) -> Any:
        """Make a repeatable call that must arrive. It is retried until the session closes."""
        while True:
            try:
                return await self._call(method, **params)
            except Unavailable as error:
                if self._has_given_up:
                    raise
                logger.warning("The relay does not answer %s; still trying: %s", method, error)

    # Clients and variables for others

    def orchestrator(self, **options: Any) -> AsyncClient:
        return connect(**self._access, **options)

    def as_agent(self, name: str, token: str) -> AsyncClient:
        return connect(**{**self._access, "token": token}, name=name)

    def on_behalf_of(self, name: str) -> AsyncClient:
        """A client with the agent's name and the supervisor's token, which outlasts a restart."""
        return self.orchestrator(name=name, retry_for=PATIENCE)

    async def variables(self, sandbox: Sandbox, name: str, token: str) -> dict[str, str]:
        """Let `sandbox` reach the relay, and return the variables that connect as this agent."""
        # The sandbox gets JSON-RPC over HTTP and WebSocket, and nothing else at that address.
        base = urlsplit(self._address.url).path
        calls = [f"POST {base}/rpc", f"GET {base}/rpc", f"GET {base or '/'}"]
        return {
            "SANDBANK_RELAY_URL": await sandbox.reach(self._address.url, requests=calls),
            "SANDBANK_WS_URL": await sandbox.reach(self._address.ws_url, requests=calls),
            "SANDBANK_SESSION_ID": self._session_id,
            "SANDBANK_SANDBOX_NAME": name,
            "SANDBANK_AUTH_TOKEN": token,
            "SANDBANK_OWN_RELAY": str(int(self._address.is_own)),
        }

    # Agents

    async def register(self, name: str, token: str, parent: str | None, is_reviewed: bool) -> None:
        """The agent counts as present from now until `complete`."""
        self.keep_alive(name)
        await self._insist(
            "session.register",
            name=name,
            # An agent is registered before it has a sandbox, and gets a new one at each restart.
            sandboxId=f"{self._session_id}/{name}"[:512],
            token=token,
            parent=parent,
            reviewed=is_reviewed,
            lostAfter=round(LOST_AFTER * 1000),
        )

    def keep_alive(self, name: str) -> None:
        self._pinger.names.add(name)

    async def unregister(self, name: str) -> None:
        await self._insist("session.unregister", name=name)

    async def restore(self, name: str) -> None:
        """Make the relay list a completed agent again, after closing the session removed it."""
        await self._insist("session.restore", name=name)

    async def return_mail(self, name: str) -> None:
        """Put back into an inbox the mail that it had when its owner was unregistered."""
        ids = [
            letter["id"]
            async for letter in self._pages("message.dead", "letters", inbox=name, limit=PAGE)
            if letter["reason"] == "recipient_gone" and letter["message"]["type"] not in REQUESTS
        ]
        for first in range(0, len(ids), PAGE):
            await self._insist("message.requeue", ids=ids[first : first + PAGE])

    async def limit(self, name: str, messages: int) -> None:
        await self._insist("sandbox.limit", name=name, messages=messages)

    async def restart(self, name: str, token: str) -> None:
        """Frees what the old process held. Raises AgentCompleted if the agent has its result."""
        await self._insist("sandbox.restart", name=name, token=token)

    async def complete(
        self, name: str, status: str, summary: str, reason: str | None, result: Any = None
    ) -> Completion:
        """Give the agent this result unless it has a result already, and return its result."""
        given = {"status": status, "summary": summary, "reason": reason, "result": result}
        given["interrupted"] = reason in INTERRUPTIONS
        try:
            while not (completion := await self.completion(name)):
                await self._insist("sandbox.complete", name=name, **given)
            return completion
        finally:  # If the relay did not get the result, it will fail the agent for being silent.
            self._pinger.names.discard(name)

    async def completion(self, name: str) -> Completion | None:
        found = (await self._insist("sandbox.wait", name=name))["completion"]
        return from_wire(Completion, found) if found else None

    async def proposal(self, name: str) -> Completion | None:
        """The success that a reviewed agent has claimed with its own `complete`."""
        found = (await self._insist("sandbox.proposal", name=name))["proposal"]
        return from_wire(Completion, found) if found else None

    async def agents(self) -> list[AgentInfo]:
        rows = (await self._insist("session.agents"))["agents"]
        return [from_wire(AgentInfo, row) for row in rows]

    async def waits(self) -> dict[str, Any]:
        """Each agent with what it waits for, and the deadlocks among them."""
        return dict(await self._call("session.agents"))

    async def report_waits(self, report: dict[str, Any]) -> None:
        await self._call("session.report", **report)

    # Mail

    async def announce_failure(self, completion: Completion, names: Iterable[str]) -> None:
        notice = dataclasses.asdict(completion)
        brief = {**notice, "result": None}  # `wait_for` still gives the result.
        await asyncio.gather(*(self.notify(name, FAILURE_NOTICE, notice, brief) for name in names))

    async def notify(self, name: str, type: str, payload: Any, brief: Any = None) -> None:
        """If the message is refused for its size or a full inbox, send `brief` as a steer."""

        async def send(payload: Any, priority: str) -> None:
            message = {"to": name, "type": type, "payload": payload, "priority": priority}
            await self._insist("message.send", **message, strict=True, idempotencyKey=new_token())

        with contextlib.suppress(RecipientGone):
            try:
                await send(payload, "normal")
            except (InboxFull, TooLarge):
                await send(brief or payload, "steer")

    def questions(self, after: str) -> AsyncIterator[dict[str, Any]]:
        """The open questions to the orchestrator that came after the one with that id."""
        return self._pages("message.questions", "questions", after)

    async def reply(self, id: str, payload: Any) -> None:
        with contextlib.suppress(NotFound):  # The relay has forgotten the question.
            await self._insist("message.reply", id=id, payload=payload)

    async def ask_on_behalf_of(self, name: str, type: str, payload: Any) -> str:
        """Open a question for a person, and return its id. A steer fits even in a full inbox."""
        message = {"to": "orchestrator", "type": type, "payload": payload, "priority": "steer"}
        sent = await self._insist(
            "message.send", **message, ask=True, onBehalfOf=name, idempotencyKey=new_token()
        )
        await self.acknowledge(sent["id"])
        return str(sent["id"])

    async def reply_to(self, id: str) -> dict[str, Any] | None:
        reply = (await self._insist("message.await", id=id))["reply"]
        return None if reply is None else dict(reply)

    async def abandon(self, id: str) -> None:
        await self._insist("message.abandon", id=id)

    async def acknowledge(self, id: str) -> None:
        await self._insist("message.ack", ids=[id])

    async def give_back(self, ids: list[str]) -> None:
        await self._call("message.nack", ids=ids)

    # The session as a whole

    async def emit(self, type: str, data: Any) -> None:
        await self._call("events.emit", type=type, data=data)

    async def next_events(self, wait: float = 0) -> list[Event]:
        """The next page. Each event is returned once, even to readers that overlap."""
        params = {"after": self._cursor, "limit": PAGE, "wait": round(wait * 1000)}
        page = await self._insist("events.read", **params)
        events = events_of(page, after=self._cursor)
        self._cursor = max(self._cursor, page["cursor"])
        for event in events:
            match event:
                case MessageSent():
                    self.counts.sent[event.agent] += 1
                case MessagesDelivered():
                    self.counts.received[event.agent] += len(event.ids)
        return events

    async def jobs(self) -> list[JobInfo]:
        return [from_wire(JobInfo, job) async for job in self._pages("job.list", "jobs")]

    async def retry_failed_jobs(self) -> None:
        for job in await self.jobs():
            if job.state == "failure":
                await self._insist("job.retry", id=job.id, idempotencyKey=new_token())

    async def close_session(self) -> list[UnreadMessage]:
        """Unregister everyone, and return the mail that was never read."""
        await self._call("session.close")
        unread = []
        async for letter in self._pages("message.dead", "letters", limit=PAGE):
            inbox, message = letter["inbox"], letter["message"]
            if _was_meant_to_be_read(inbox, message):
                about = message["from"], message["type"], message["payload"]
                unread.append(UnreadMessage(inbox, letter["reason"], *about))
        return unread

    async def _pages(
        self, method: str, key: str, after: str | None = None, **params: Any
    ) -> AsyncIterator[dict[str, Any]]:
        while page := (await self._insist(method, after=after, **params))[key]:
            after = page[-1]["id"]
            for item in page:
                yield item


def _was_meant_to_be_read(inbox: str, message: dict[str, Any]) -> bool:
    """Failure notices and the orchestrator's copies of broadcasts are often left unread."""
    if inbox == "orchestrator":
        return message["to"] is not None and message["type"] not in REQUESTS
    return (message["from"], message["type"]) != ("orchestrator", FAILURE_NOTICE)

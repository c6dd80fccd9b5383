"""The client's methods, written once. `Client` runs these same coroutines without a loop."""

from __future__ import annotations

import math
import time

from ._config import Config
from ._context import Context
from ._driver import Driver
from ._inbox import POLL, Inbox, Messages, milliseconds
from ._pending import suspend
from .errors import ConfigError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import AsyncIterator
    from typing import Any, Literal

    from ._inbox import Message
    from ._pending import Waiter
    from ._records import AgentInfo, Completion
    from ._route import File

    Priority = Literal["normal", "steer"]
    Transport = Literal["auto", "http", "websocket"]


def connect(
    url: str | None = None,
    *,
    session_id: str | None = None,
    name: str | None = None,
    token: str | None = None,
    ws_url: str | None = None,
    transport: Transport = "auto",
    retry_for: float = 60.0,
    lease: float = 30.0,
    ca_file: File | None = None,
) -> AsyncClient:
    """A client for asyncio, to use in `async with`. It connects with its first call.

    Arguments default to the SANDBANK_* variables; given a `url` and no `name`, the caller is the
    orchestrator. A call is retried for `retry_for` seconds. If this process dies, the messages
    that it held come back after `lease` seconds at most. An https relay must have a
    certificate from an authority in `ca_file`, or without that, from one that the system trusts.
    """
    config = Config(url, session_id, name, token, ws_url, transport, retry_for, lease, ca_file)
    return AsyncClient(config, suspend)


class AsyncClient:
    """What `connect` returns.

    Calls take effect in the order they were made, retries included. A cancelled call is not
    tried again, but may have taken effect if it was already under way.
    """

    def __init__(self, config: Config, wait: Waiter) -> None:
        self.name, self.session_id = config.name, config.session_id
        self._driver = Driver(config, wait)
        self._inbox = Inbox(self._driver)
        self._failed = False
        self.context = Context(self._driver)

    @property
    def transport(self) -> str | None:
        """Either http or websocket, once a call has been made."""
        return self._driver.transport

    async def call(self, method: str, /, **params: Any) -> Any:
        """Calls any relay method, with retries. Names and milliseconds are those of the wire."""
        return await self._driver.call(method, params)

    async def send(
        self,
        to: str,
        type: str,
        payload: Any = None,
        *,
        priority: Priority = "normal",
        strict: bool = True,
        ttl: float | None = None,
    ) -> str:
        """Returns the message's id once the relay has stored it.

        Without `strict`, mail for an unknown name goes to the orchestrator. After `ttl` seconds
        an unread message becomes a dead letter.
        """
        params = {"to": to, "type": type, "payload": payload, "priority": priority}
        params.update(strict=strict, ttl=None if ttl is None else milliseconds(ttl))
        return str((await self._driver.call("message.send", params))["id"])

    async def broadcast(
        self, type: str, payload: Any = None, *, priority: Priority = "normal"
    ) -> list[str]:
        """Sends to everyone else. Returns the names passed over because their inbox is full."""
        result = await self.call("message.broadcast", type=type, payload=payload, priority=priority)
        return list(result.get("skipped", ()))

    async def recv(
        self, *, wait: float = 0, limit: int = 100, auto_ack: bool = True
    ) -> list[Message]:
        """The messages that are there, waiting up to `wait` seconds for the first.

        With `auto_ack`, the next `recv` acknowledges them. Cancelling loses no message.
        """
        _at_least(0, wait=wait)
        _at_least(1, limit=limit)
        self._inbox.owe_automatic(self._inbox.received)
        return await self._inbox.read(self._inbox.received, auto_ack, limit, limit, wait)

    def messages(self, *, auto_ack: bool = True, prefetch: int = 1) -> AsyncIterator[Message]:
        """Yields messages until the client is closed, holding at most `prefetch` at a time.

        With `auto_ack`, asking for the next acknowledges the last. Without it, the loop pauses
        while `prefetch` messages await `ack` or `retry`. Cancelling loses no message.
        """
        _at_least(1, prefetch=prefetch)
        return Messages(self._inbox, auto_ack, prefetch)

    async def complete(
        self, status: str = "success", summary: str = "", result: Any = None
    ) -> None:
        """Records this agent's one result. Success also acknowledges the messages in hand."""
        await self.call("sandbox.complete", status=status, summary=summary, result=result)
        self._failed = self._failed or status != "success"
        if not self._failed:
            await self._inbox.acknowledge_handled()

    async def wait_for(self, name: str, timeout: float | None = None) -> Completion:
        """How that agent ended. Raises `TimeoutError` if it still runs after `timeout` seconds."""
        from ._records import Completion, from_wire

        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while True:
            wait = milliseconds(max(0, min(POLL, deadline - time.monotonic())))
            if end := (await self.call("sandbox.wait", name=name, wait=wait))["completion"]:
                return from_wire(Completion, end)
            if time.monotonic() >= deadline:
                raise TimeoutError(f"{name!r} did not complete within {timeout} s")

    async def agents(self) -> list[AgentInfo]:
        """The registered agents, in order, without the orchestrator."""
        from ._records import AgentInfo, from_wire

        agents = (await self.call("session.agents"))["agents"]
        return [from_wire(AgentInfo, agent) for agent in agents]

    async def close(self) -> None:
        """Settles the messages in hand and disconnects. Calls under way get `ClientClosed`."""
        try:
            await self._inbox.close(success=not self._failed)
        finally:
            stopped = self._driver.stop()
        await self._driver.wait(stopped, None)

    async def __aenter__(self) -> AsyncClient:
        return self

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        self._failed = self._failed or kind is not None
        await self.close()


def _at_least(least: int, **arguments: float) -> None:
    for name, value in arguments.items():
        if not value >= least:
            raise ConfigError(f"{name} must be at least {least}, not {value!r}")

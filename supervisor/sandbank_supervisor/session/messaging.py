"""What a session says to its agents, as the orchestrator."""

from abc import ABC, abstractmethod
from typing import Any, Literal

from sandbank_agent import AsyncClient

from ..errors import SupervisorError

Priority = Literal["normal", "steer"]


class Messaging(ABC):
    @abstractmethod
    def _client(self) -> AsyncClient: ...

    async def send(
        self,
        to: str,
        type: str,
        payload: Any = None,
        *,
        priority: Priority = "normal",
        ttl: float | None = None,
    ) -> str:
        """Returns the message's id. A refusal raises the client's error for its reason."""
        return await self._client().send(to, type, payload, priority=priority, ttl=ttl)

    async def ask(
        self, to: str, type: str, payload: Any = None, *, timeout: float | None = None
    ) -> Any:
        """The agent's reply. Raises RecipientGone as soon as none can come, or TimeoutError."""
        return await self._client().ask(to, type, payload, timeout=timeout)

    async def broadcast(
        self, type: str, payload: Any = None, *, priority: Priority = "normal"
    ) -> None:
        """Send to every agent. If some inboxes are full, the others get it, and this raises."""
        if full := await self._client().broadcast(type, payload, priority=priority):
            raise SupervisorError(
                f"the broadcast reached all but {', '.join(full)}, whose inbox is full"
            )

"""The user's handle on one agent."""

import asyncio
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from sandbank_agent import Completion

from ..runs import LOG
from ..specs.budget import Usage
from ..workspace import Merged

if TYPE_CHECKING:
    from .lifecycle import Lifecycle

State = Literal["starting", "running", "restarting", "completed"]


class Agent:
    """What `Session.spawn` returns. Its attributes stay readable after the session has closed."""

    def __init__(self, name: str, daemon: bool, folder: Path, lifecycle: "Lifecycle") -> None:
        self.name = name
        self.daemon = daemon
        self.parent: str | None = None
        """The name of the agent whose Task it is."""
        self.depth = 0
        """0 if it was spawned, and for a sub-agent one more than its parent's."""
        self.provider: str | None = None
        """Where it runs, once that is chosen."""
        self.passed_over: dict[str, str] = {}
        """For each provider listed before its own, why that was not taken."""
        self.usage = Usage()
        """What its own model calls used, without those of its children."""
        self.files = folder / "files"
        """Its working folder, on this machine."""
        self.log = folder / LOG
        self.state: State = "starting"
        self.attempt = 1
        self.sent = 0
        self.received = 0
        """Messages handed to it. One that is handed over again counts again."""
        self.completion: Completion | None = None
        self.changes: Merged | None = None
        """What it brought to the session's workspace. It is final once `wait` has returned."""
        self.sync_error: str | None = None
        """Why its last edits are not in the workspace, or in its parent's files."""
        self._lifecycle = lifecycle

    def __repr__(self) -> str:
        return f"<Agent {self.name!r} {self.completion.status if self.completion else self.state}>"

    async def wait(self, timeout: float | None = None) -> Completion:
        """Its result, once its sandbox is gone and so its files and log are final.

        Raises TimeoutError, or SessionEnded if the session closes over the agent meanwhile.
        A timeout or cancellation leaves the agent running.
        """
        try:
            async with asyncio.timeout(timeout):
                return await self._lifecycle.wait(is_unlimited=timeout is None)
        except TimeoutError:
            raise TimeoutError(f"agent {self.name!r} did not end within {timeout:g} s") from None

    async def cancel(self) -> Completion:
        """End it and its descendants as `cancelled`, and return the result that stands."""
        self._lifecycle.stop("cancelled", "cancelled by the orchestrator")
        return await self._lifecycle.ended()

"""`Agent`, through which the user's code follows one agent, and the ways in which an agent ends."""

import asyncio
from typing import Any, Literal, NamedTuple, Protocol

from sandbank_agent import Completion

from ..agents.runner import Runner
from ..runs import LOG
from ..specs.budget import Usage
from ..state import StateFile
from ..workspace import Merged
from .link import INTERRUPTIONS, MessageCounts

State = Literal["starting", "running", "restarting", "completed"]
Reason = Literal[
    "ended", "rejected", "error", "steps", "timeout", "cancelled", "prerequisite_failed",
    "budget", "disk_full", "parent_ended", "session_closed",
]  # fmt: skip


class Verdict(NamedTuple):
    """The result that the supervisor gives an agent, unless the agent has completed itself."""

    status: str
    summary: str
    reason: Reason | None
    """None if the agent proposed this result itself, and the result has passed its review."""
    result: Any = None


def was_interrupted(completion: Completion) -> bool:
    """Whether something other than its own work ended the agent, so that it can be resumed."""
    return completion.reason in ("lost", "unregistered", *INTERRUPTIONS)


class Life(Protocol):
    """The part of `Lifecycle` that an `Agent` uses until the agent has ended."""

    runner: Runner | None

    def stop(self, verdict: Verdict) -> None: ...

    async def ended(self) -> Completion: ...

    async def wait(self, *, is_unlimited: bool) -> None: ...


class Agent:
    """What `Session.spawn` returns. Its attributes stay readable after the session has closed."""

    def __init__(
        self, file: StateFile, counts: MessageCounts, completion: Completion | None = None
    ) -> None:
        self.name = file.state.name
        self.parent = file.state.parent
        """For a sub-agent, the name of the agent that started it."""
        self.depth = file.state.depth
        """0 for an agent that was spawned. A sub-agent's depth is its parent's plus 1."""
        self.daemon = False
        self.files = file.directory / "files"
        """The working folder, on this machine."""
        self.log = file.directory / LOG
        self.provider: str | None = None
        self.passed_over: dict[str, str] = {}
        """Why each provider that is listed before the agent's `provider` was not used."""
        self.state: State = "completed" if completion else "starting"
        self.completion = completion
        self._file, self._counts = file, counts
        self._lifecycle: Life | None = None

    def __repr__(self) -> str:
        return f"<Agent {self.name!r} {self.completion.status if self.completion else self.state}>"

    @property
    def attempt(self) -> int:
        return self._file.state.attempt

    @property
    def usage(self) -> Usage:
        """The tokens and cost of the agent's own model calls, without those of its sub-agents."""
        return self._file.state.usage

    @property
    def sent(self) -> int:
        return self._counts.sent[self.name]

    @property
    def received(self) -> int:
        """How many messages the agent has received. A message that is redelivered counts again."""
        return self._counts.received[self.name]

    @property
    def changes(self) -> Merged | None:
        """The agent's edits to the team's work. They are final once `wait` has returned."""
        return self._file.state.folder.changes

    @property
    def sync_error(self) -> str | None:
        """Why the agent's last edits are not in the workspace, or in its parent's files."""
        return self._file.state.folder.merge_error or self._file.state.lost_edits

    async def wait(self, timeout: float | None = None) -> Completion:
        """Return the agent's completion once its sandbox is gone, and its files and log are final.

        Raises TimeoutError, or SessionEnded if the session closes while the agent still runs.
        A timeout or a cancellation leaves the agent running.
        """
        if self._lifecycle:
            try:
                async with asyncio.timeout(timeout):
                    await self._lifecycle.wait(is_unlimited=timeout is None)
            except TimeoutError:
                problem = f"agent {self.name!r} did not end within {timeout:g} s"
                raise TimeoutError(problem) from None
        assert self.completion
        return self.completion

    async def cancel(self) -> Completion:
        """Cancel the agent and its sub-agents. An agent that has completed keeps its result."""
        if lifecycle := self._lifecycle:
            lifecycle.stop(Verdict("cancelled", "cancelled by the orchestrator", "cancelled"))
            await lifecycle.ended()
        assert self.completion
        return self.completion

    async def _ended(self) -> "Agent":
        if self._lifecycle:
            await self._lifecycle.ended()
        return self

    def _has_delivered(self) -> bool:
        """Whether the agent has succeeded, and its edits are merged."""
        is_whole = not (self.sync_error or self._file.state.folder.has_unmerged_edits)
        return is_whole and bool(self.completion and self.completion.status == "success")

"""A relay, a provider of sandboxes, and the agents that the user starts on them."""

import asyncio
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal

from sandbank_agent import Completion, JobInfo, Message

from ..errors import SessionEnded, SupervisorError
from ..lifecycle.agent import Agent
from ..link import remote
from ..policy import Person
from ..sandboxes import Sandbox
from ..specs.agent import AgentSpec
from ..specs.budget import Usage
from ..specs.jobs import JobSpec
from ..specs.session import SessionOptions
from ..specs.subagents import SubagentType
from ..specs.task import TaskRequest, TaskResult
from .activity import Activity
from .base import SessionBase
from .listeners import Cancel, Listener

Priority = Literal["normal", "steer"]


class Session(SessionBase):
    """Use it once, with `async with`. docs/supervisor.md has the rules of an agent's life.

    Each agent gets the first of `providers` that has what it needs, and never an unlisted one.
    docs/task.md has `subagents`, `profiles` and the limits. After `timeout` seconds it closes.
    Without a `person`, approvals and questions are refused.
    It starts a relay of its own, unless `relay` is the URL of one. When agents wait in a
    circle or stall, it logs a warning, or with `on_deadlock="fail"` it closes.
    With `resume`, the id of a run whose supervisor died, spawning a name again carries it on.
    """

    def __init__(self, providers: Sequence[str] = ("bubblewrap",), **keywords: Any) -> None:
        options = SessionOptions(providers=providers, **keywords)
        relay, token, home = options.relay, options.admin_token, options.home
        super().__init__(
            providers=options.providers,
            address=None if relay is None else remote.address_of(relay, token, home),
            workspace=options.workspace,
            resume=options.resume,
            types=options.subagent_types(),
            person=options.person or Person(),
            limits=options,
            on_deadlock=options.on_deadlock,
            home=home,
        )

    @property
    def agents(self) -> list[Agent]:
        """Every agent so far, in the order of spawning."""
        return [lifecycle.agent for lifecycle in self._roster.lifecycles.values()]

    @property
    def subagents(self) -> Mapping[str, SubagentType]:
        """The types that Task can start, those from `profiles` included."""
        return MappingProxyType(self._tree.types)

    @property
    def usage(self) -> Usage:
        """What all of its agents have used so far."""
        return self._budget.spent

    async def spawn(self, name: str, command: str | None = None, **options: Any) -> Agent:
        """Start one agent. The options are the fields of `AgentSpec`; see `spawn_all`."""
        if options.get("replicas") is not None:
            raise ValueError("spawn starts one agent; for replicas use spawn_all([AgentSpec(...)])")
        (agent,) = await self.spawn_all([AgentSpec(name, command, **options)])
        return agent

    async def spawn_all(self, specs: Iterable[AgentSpec]) -> list[Agent]:
        """Register all of these agents, then start them. Returns once each has its sandbox.

        A used name, too many agents, a model without its key or an option that the provider
        cannot honour raises, and then none starts. What goes wrong later is that agent's
        `failure`. Cancelling the call leaves the agents starting, in `agents`.
        """
        if self._closing:
            raise SessionEnded("the session has closed, and starts no more agents")
        self._client()
        specs = list(specs)
        for spec in specs:
            await self._preflight.check_work(spec, self._surroundings.scheduler)
        team = self._roster.start(specs, self._surroundings)
        for lifecycle in team:
            await lifecycle.assignment.has_had_sandbox.wait()
        if self._closing:
            raise SessionEnded("the session closed while the agents were starting")
        return [lifecycle.agent for lifecycle in team]

    async def task(
        self,
        prompt: str,
        subagent_type: str | None = None,
        *,
        description: str = "",
        system_prompt: str | None = None,
        tools: Sequence[str] | None = None,
        model: str | None = None,
        files: str | os.PathLike[str] | None = None,
        merge: bool = False,
    ) -> TaskResult:
        """Run a sub-agent in a private copy of `files`, and return however it ends.

        With `merge`, its changes are merged into `files` first.
        Raises TaskRefused if it does not start. Cancelling the call cancels the sub-agent.
        """
        self._client()
        request = TaskRequest(
            prompt, subagent_type, description=description, system_prompt=system_prompt, tools=tools
        )
        await self._preflight.check_request(request, self.subagents.get(subagent_type or ""), model)
        if merge and not (files and os.path.isdir(files)):
            raise ValueError(f"`merge` needs a folder as `files`, not {files!r}")
        own: dict[str, Any] = {"model": model} if model else {}
        own |= {"merge_into": Path(files).resolve()} if merge and files else {"files": files}
        return await self._tree.start(None, request, **own).result()

    def get_sandbox(self, name: str) -> Sandbox | None:
        """The agent's sandbox: None between two attempts, and after its end."""
        return self._roster[name].assignment.current_sandbox

    def list_sandboxes(self) -> list[str]:
        """The names of the agents that have a sandbox now."""
        return [name for name in self._roster.lifecycles if self.get_sandbox(name)]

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
        self,
        to: str,
        type: str,
        payload: Any = None,
        *,
        priority: Priority = "normal",
        timeout: float | None = None,
    ) -> Any:
        """The agent's reply. Raises RecipientGone as soon as none can come, or TimeoutError."""
        return await self._client().ask(to, type, payload, priority=priority, timeout=timeout)

    async def broadcast(
        self, type: str, payload: Any = None, *, priority: Priority = "normal"
    ) -> None:
        """Send to every agent. If some inboxes are full, the others get it, and this raises."""
        if full := await self._client().broadcast(type, payload, priority=priority):
            raise SupervisorError(
                f"the broadcast reached all but {', '.join(full)}, whose inbox is full"
            )

    async def add_jobs(self, specs: Iterable[JobSpec]) -> list[str]:
        """Put jobs on the board, in any order, and return their ids. Do it before workers start.

        A used title, an unknown one in `after` or a circle raises ValueError, and none is added.
        """
        return await self._board.add(list(specs))

    async def list_jobs(self) -> list[JobInfo]:
        """Every job with its state and result. After closing, as the session left them."""
        jobs = await self._client().list_jobs() if self._board.final is None else self._board.final
        return [replace(job, result=self._redactor.redact_data(job.result)) for job in jobs]

    def on_message(self, listener: Listener[Message]) -> Cancel:
        """Call `listener` with the orchestrator's mail, from the oldest that is still unread."""
        return self._mail.listen(listener)

    def on_sandbox_state(self, listener: Listener[Agent]) -> Cancel:
        """Call `listener` with an agent when it is spawned, and whenever its `state` changes."""
        return self._states.add(listener)

    def on_activity(self, listener: Listener[Activity]) -> Cancel:
        """Call `listener` with each tool call, decision, usage figure and Task event from now."""
        return self._activities.add(listener)

    async def wait_for(self, name: str, timeout: float | None = None) -> Completion:
        """As `Agent.wait`."""
        return await self._roster[name].agent.wait(timeout)

    async def wait_all(self, timeout: float | None = None) -> list[Completion]:
        """As `Agent.wait`, for all spawned so far, in order, daemons and sub-agents aside."""
        agents = [agent for agent in self.agents if not (agent.daemon or agent.depth)]
        try:
            async with asyncio.timeout(timeout):
                return await asyncio.gather(*(agent.wait(timeout) for agent in agents))
        except TimeoutError:
            late = ", ".join(agent.name for agent in agents if agent.completion is None)
            raise TimeoutError(
                f"after {timeout:g} s these had not ended: {late or 'some that have completed'}"
            ) from None

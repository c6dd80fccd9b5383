"""What a runner is, and all that it may ask of the supervisor.

A runner does an agent's work in a sandbox that it is handed: it runs a command, a model with tools,
or a coding agent. Sandboxes, restarts, timeouts, files and the result are the session's business.
"""

import asyncio
import contextlib
import json
import signal
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple, Protocol

from sandbank_agent import AsyncClient

from ..events import Report
from ..log import MAX_TAIL, Log
from ..policy import Person
from ..sandboxes import ExitStatus, Mount, Process, Provider, Sandbox, SandboxError
from ..specs.agent import AgentSpec
from ..specs.budget import Budget, Usage
from ..specs.subagents import SubagentType
from ..specs.task import TaskRequest, TaskResult
from ..waiting import cancel_and_wait
from ..workspace import Workspace
from .access import Access
from .skills.install import Bundle

RESUMED = (
    "You were stopped, and have been started again with a new shell. Go on with your work. "
    "A Task that was interrupted has gone on too, and its result comes as mail."
)
TERMINATION_GRACE = 2.0
"""Seconds between SIGTERM and the end of the sandbox."""


@dataclass(frozen=True, kw_only=True)
class RunnerConfig:
    """The facts about one agent that a runner works from."""

    name: str
    parent: str | None
    spec: AgentSpec
    tools: tuple[str, ...]
    """The names of its tools, after the policy and the limit on depth."""
    subagent_types: Mapping[str, SubagentType]
    folder: Path
    """Where the runner may keep records, such as a conversation. The sandbox cannot see it."""
    log: Log
    is_follow_up: bool = False
    """Whether the prompt is a new one for a conversation that had ended."""
    memory: Workspace | None = None
    """Where the agent keeps what it remembers from run to run, if it does."""
    memories_recalled: int = 0
    skills: Mapping[str, Bundle] = field(default_factory=dict)
    """The session's skills, which are installed in the sandbox before the runner starts."""
    warn: Callable[[str], None] = lambda message: None
    """Tells the user, once in a session, of something that does not stop the work."""


def result_instructions(spec: AgentSpec) -> str:
    """Tells a model what its answer will be held to."""
    lines = []
    if (schema := spec.schema_of_result) is not None:
        lines.append(f"Your result must be JSON alone, and fit this schema: {json.dumps(schema)}")
    if spec.check:
        lines.append(f"You succeed only if this command passes after your answer: {spec.check}")
    return "\n".join(lines)


class Waits(Protocol):
    """A runner says when its agent waits, so that others can work and stalls can be named."""

    def waiting(
        self, wanted: Literal["mail", "job"] | None = None
    ) -> AbstractAsyncContextManager[None]: ...

    def finite_call(self) -> AbstractContextManager[None]:
        """Marks a tool call that ends by itself: it does work, or waits with a time limit."""


class Host(Protocol):
    """The supervisor, as a runner sees it. A test can stand in for it."""

    @property
    def budget(self) -> Budget:
        """The whole session's, to be read and checked. Only `charge` spends it."""

    @property
    def usage(self) -> Usage:
        """What this agent has been charged so far."""

    @property
    def person(self) -> Person:
        """Approves calls and answers questions."""

    @property
    def waits(self) -> Waits: ...

    @property
    def access(self) -> Access:
        """What the current sandbox can reach. It is there only during `Runner.run`."""

    def client(self) -> AsyncClient:
        """A new client that acts as this agent."""

    async def emit(self, report: Report) -> None:
        """Record an activity in the events and in the log, bounded and without secrets."""

    async def charge(self, usage: Usage) -> None: ...

    def begin_step(self) -> None:
        """Count one request to the model, or raise BudgetExhausted."""

    async def review(self, answer: str) -> str | None:
        """Hold a final answer to the agent's `result_schema` and `check`, if it has them.

        Returns None if the answer passes, or else a prompt that tells a model what to mend. After
        a runner that does not call this, the session does, and a rejection is then final.
        """

    async def task(self, request: TaskRequest) -> TaskResult:
        """Run a sub-agent to its end, or raise TaskRefused. Cancelling cancels the sub-agent."""

    async def start_task(self, request: TaskRequest) -> str:
        """Start a sub-agent in the background, and return its name. Its result comes as mail."""

    @property
    def has_background_tasks(self) -> bool:
        """Whether the result of a Task has yet to be put in the agent's inbox."""

    async def conversation_saved(self) -> None:
        """The results that `task` has returned are stored, so a resumed run need not send them."""


class Outcome(NamedTuple):
    """How a runner's work ended. It becomes the result unless the agent has completed itself."""

    status: str
    summary: str


class Runner(ABC):
    has_token_in_sandbox = True
    """Whether programs in the sandbox can call the relay as the agent."""
    secrets: Sequence[str] = ()
    """The model keys that the runner's program needs, which are added to the agent's `secrets`."""
    saves_conversation: ClassVar[bool] = False
    """Whether the runner calls `Host.conversation_saved`."""
    reports_every_wait: ClassVar[bool] = False
    """Whether each wait passes through `Host.waits`. If not, the relay is asked about them."""
    transcript: Path | None = None
    """The file with the agent's conversation, if it has one."""

    def __init__(self, config: RunnerConfig, host: Host) -> None:
        self.config, self.host = config, host

    async def mounts(self, provider: Provider) -> list[Mount]:
        """The host's programs that a sandbox of `provider` must show, beside the agent's mounts."""
        return []

    @abstractmethod
    async def run(self, sandbox: Sandbox, env: Mapping[str, str]) -> Outcome:
        """Make one attempt at the work. `env` has the variables for the agent's processes."""

    @abstractmethod
    def output(self) -> str:
        """All that the agent has to show so far: the result of a Task, or a part of it."""

    def failure(self, cause: str) -> Outcome:
        """The cause, followed by the end of what the agent had to show."""
        output = self.output()
        tail = output if len(output) <= MAX_TAIL else f"…{output[-MAX_TAIL:]}"
        return Outcome("failure", f"{cause}\n{tail}".rstrip())


async def run_shell(
    sandbox: Sandbox,
    line: str,
    env: Mapping[str, str],
    log: Log,
    serve: Callable[[Process], Awaitable[object]] | None = None,
) -> ExitStatus:
    """Run a shell line with its output in `log`, or let `serve` attend to its three streams.

    Cancelling sends SIGTERM, and gives the process a moment to end.
    """
    log.forget_tail()
    async with sandbox.batch(["/bin/sh", "-c", line], env, has_input=bool(serve)) as process:

        async def until_it_ends() -> ExitStatus:
            await (serve(process) if serve else log.follow(process.stdout))
            return await process.wait()

        following = asyncio.create_task(until_it_ends())
        try:
            return await asyncio.shield(following)
        except asyncio.CancelledError:
            with contextlib.suppress(SandboxError):
                await process.kill(signal.SIGTERM)
            await asyncio.wait([following], timeout=TERMINATION_GRACE)
            raise
        finally:
            await cancel_and_wait(following)

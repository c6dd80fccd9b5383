"""What the runners for Claude Code and for ACP agents have in common.

A coding agent runs entirely in the sandbox, and exchanges lines of JSON with the supervisor. The
supervisor prompts it, decides on its tool calls, and emits the activities of a model agent.
"""

import asyncio
import contextlib
import json
import time
from abc import abstractmethod
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any, Literal

from ..errors import BudgetExhausted, SupervisorError
from ..events import Metrics, Text, ToolApproval, ToolCall, ToolDecision, ToolResult
from ..policy import Approval, Policy
from ..sandboxes import Sandbox
from ..specs.budget import Usage
from ..specs.coding_agents import RUNNER_RULES, is_unrestricted
from ..waiting import uninterrupted
from .runner import ConversationRunner, Host, Outcome, RunnerConfig, briefing
from .skills.install import describe_session_skills

MAX_LINE = 64 << 20
"""Bytes in one line of an agent's protocol."""
MAX_SESSION = 64 << 20
"""The most bytes of an agent's own record of its session that are saved for resuming."""
SMALLEST_COST = 1e-6
"""US dollars. A smaller difference between two totals is a rounding error."""
NOT_AMONG_TOOLS = "the agent does not have this tool"


class AgentFailed(Exception):
    """The message follows the agent's name, as in "Codex ended with exit status 1"."""


class Recorder:
    """Decides on one agent's tool calls, emits its activities, and counts them for its metrics."""

    def __init__(self, runner: ConversationRunner, transcript: Path) -> None:
        self.session_id: str | None = None
        self._config, self._host, self._texts = runner.config, runner.host, runner.texts
        self._transcript = transcript
        self._running: dict[str, tuple[str, float]] = {}
        self._began = time.monotonic()
        self._calls = self._denials = 0

    async def said(self, text: str) -> None:
        self._texts.append(text)
        await self._host.emit(Text(text))

    async def called(self, call: str, name: str, args: Any) -> None:
        self._calls += 1
        await self._host.emit(ToolCall(call, name, args))

    def needs_approval(self, tool: str) -> bool:
        return (self._config.spec.policy or Policy()).asks(tool, ())

    async def ask_person(self, call: str, approval: Approval) -> str | None:
        """Returns why the call is refused, or None if it is approved."""
        reason = await self._host.person.objection(approval)
        outcome: Literal["refused", "approved"] = "refused" if reason else "approved"
        await self._host.emit(ToolApproval(call, approval.tool, outcome, reason))
        return reason

    async def objection(self, call: str, name: str, args: Mapping[str, Any]) -> str | None:
        """Returns why the policy or a person refuses this call, or None if the call may run."""
        if name not in self._config.tools:
            return NOT_AMONG_TOOLS
        if not self.needs_approval(name):
            return None
        return await self.ask_person(call, Approval(self._config.name, name, args))

    async def decided(self, call: str, name: str, objection: str | None) -> None:
        if objection is None:
            self._running[call] = name, time.monotonic()
            await self._host.emit(ToolDecision(call, name, "allowed"))
        else:
            self._denials += 1
            await self._host.emit(ToolDecision(call, name, "refused", objection))

    def is_running(self, call: str | None) -> bool:
        return call in self._running

    async def ended(
        self,
        call: str,
        outcome: Literal["ok", "failed", "unknown", "cancelled"],
        exit_code: int | None = None,
        output: str | None = None,
    ) -> None:
        """Emit a call's result, unless the call was refused or has already ended."""
        if call in self._running:
            name, began = self._running.pop(call)
            result = ToolResult(call, name, outcome, None, _ms_since(began), exit_code, output)
            await self._host.emit(result)

    def store(self, entry: object) -> None:
        """Add a redacted entry to the transcript. A full disk is no reason to stop the agent."""
        line = json.dumps(self._config.log.redactor.redact_texts(entry))
        with contextlib.suppress(OSError), self._transcript.open("a") as file:
            print(line, file=file)

    async def close(self, reason: str) -> None:
        """Emit the metrics, with the `reason` why the agent ended."""
        for call in list(self._running):
            await self.ended(call, "cancelled")
        usage = self._host.usage
        await self._host.emit(
            Metrics(
                session_id=self.session_id,
                total_tokens=usage.tokens,
                input_tokens=usage.input_tokens,
                output_tokens=usage.output_tokens,
                cost_usd=usage.cost,
                duration_ms=_ms_since(self._began),
                tool_calls=self._calls,
                permission_denials=self._denials,
                terminal_reason=reason,
            )
        )


class CodingRunner(ConversationRunner):
    """Runs a coding agent. However the agent ends, its last activity is its metrics."""

    def __init__(self, config: RunnerConfig, host: Host, transcript_name: str) -> None:
        super().__init__(config, host)
        self.transcript = config.folder / transcript_name
        self.title = RUNNER_RULES[str(config.spec.runner)].title
        self.recorder = Recorder(self, self.transcript)
        self.terminal_reason = "error"

    @abstractmethod
    async def work(self, sandbox: Sandbox, env: Mapping[str, str]) -> str:
        """Run the agent to its end and return its answer, or raise AgentFailed.

        This sets `terminal_reason` if the agent gives a reason for stopping.
        """

    async def charge_the_rest(self) -> None:
        """Charge what the model's unfinished answers have used so far."""
        await self.host.access.meter.flush()

    async def run(self, sandbox: Sandbox, env: Mapping[str, str]) -> Outcome:
        self.host.budget.check()
        self.config.log.forget_tail()
        try:
            return self.succeeded(await self.work(sandbox, env))
        except AgentFailed as error:
            return self.failed(f"{self.title} {error}")
        except BudgetExhausted:
            self.terminal_reason = "budget" if self.host.budget.why_spent() else "max_turns"
            raise
        except asyncio.CancelledError:
            self.terminal_reason = "cancelled"
            raise
        finally:
            await uninterrupted(self._close())

    async def _close(self) -> None:
        await self.charge_the_rest()
        await self.recorder.close(self.terminal_reason)

    def is_unrestricted(self, tool: str) -> bool:
        return is_unrestricted(tool, self.config.tools, self.config.spec.policy)

    @property
    def trusts_project(self) -> bool:
        """Whether the agent may obey the project's settings, which can run commands."""
        return self.is_unrestricted("Bash")

    def instructions(self, mail_arrives: str) -> str:
        """What the agent is told in addition to its prompt."""
        team = briefing(self.config, self.host, mail_arrives=mail_arrives)
        return "\n\n".join(filter(None, [team, describe_session_skills(self.config.skills)]))

    def first_prompt(self, has_history: bool) -> str:
        if self.config.is_follow_up and not has_history:
            raise AgentFailed("cannot load its earlier session. Start a new Task instead")
        return super().first_prompt(has_history)

    def out_of_steps(self) -> AgentFailed:
        self.terminal_reason, steps = "max_turns", self.config.spec.max_steps
        return AgentFailed(f"had no answer after {steps} steps, which is its max_steps")


async def charge_up_to(host: Host, input_tokens: int, output_tokens: int, cost: float) -> None:
    """Charge the amount by which an agent's own totals exceed what it has been charged."""
    charged = host.usage
    cost -= charged.cost or 0
    rest = Usage(
        max(0, input_tokens - charged.input_tokens),
        max(0, output_tokens - charged.output_tokens),
        cost if cost >= SMALLEST_COST else None,
    )
    if rest != Usage():
        await host.charge(rest)


async def read_lines(stream: asyncio.StreamReader) -> AsyncIterator[bytes]:
    pending = bytearray()
    while data := await stream.read(1 << 16):
        *ends, rest = data.split(b"\n")
        for end in ends:
            yield bytes(pending + end)
            pending.clear()
        pending += rest
        if len(pending) > MAX_LINE:
            raise SupervisorError(f"the agent wrote a line of over {MAX_LINE >> 20} MiB")


def _ms_since(moment: float) -> int:
    return round(1000 * (time.monotonic() - moment))

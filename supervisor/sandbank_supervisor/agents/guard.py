"""Enforces a policy on any pydantic-ai toolset.

A tool describes its calls in its metadata. Each function gets a call's arguments, and may be async:

- `needs` returns the list of `Need` that the policy must grant.
- `needs_approval` is a bool, or a function that returns a bool.
- `diff` returns what the call would change, for the person who approves it.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.messages import ModelResponse
from pydantic_ai.toolsets import ToolsetTool, WrapperToolset
from pydantic_core import to_jsonable_python

from ..policy.person import Approval, Person
from ..policy.rules import Need, Policy
from ..waiting import settled
from .runner import refusal
from .tools.tool import ToolError

logger = logging.getLogger("sandbank.supervisor")

NOT_ALLOWED = "it is not in allowed_tools"


@dataclass
class PolicyToolset(WrapperToolset[Any]):
    """Checks each call before it runs. A refusal reaches the model as `{"error": ...}`."""

    policy: Policy
    _: KW_ONLY
    working_directory: str
    """Where the policy's relative paths start, as the sandbox sees it."""
    person: Person | None = None
    audit: Callable[[dict[str, Any]], object] | None = None
    agent: str = "agent"
    audits_output: bool = False
    """Whether the record of a command that failed also has its `output`, secrets included."""
    _reported: set[str] = field(default_factory=set, repr=False)

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = await self.wrapped.get_tools(ctx)
        offered = {name: tool for name, tool in tools.items() if self.policy.allows_tool(name)}
        # pydantic-ai refuses a call to a tool that is not offered, so only the history shows it.
        last = next((m for m in reversed(ctx.messages) if isinstance(m, ModelResponse)), None)
        for part in last.tool_calls if last and last.run_id == ctx.run_id else ():
            withheld = part.tool_name in tools and part.tool_name not in offered
            if withheld and part.tool_call_id not in self._reported:
                self._reported.add(part.tool_call_id)
                trail = self._trail(ctx, part.tool_name, part.tool_call_id)
                await trail.note("decision", "refused", reason=NOT_ALLOWED)
        return offered

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        trail = self._trail(ctx, name, ctx.tool_call_id)
        try:
            reason = await self._objection(name, tool_args, tool.tool_def.metadata or {}, trail)
        except ToolError as error:  # The model can correct its call if it sees this error.
            await trail.note("decision", "refused", reason="the call is malformed")
            return {"error": str(error)}
        except Exception as error:
            logger.exception("The policy check of %s failed", name)
            reason = f"its check raised {type(error).__name__}"
        if reason is not None:
            await trail.note("decision", "refused", reason=reason)
            return {"error": refusal(name, reason)}
        if not await trail.note("decision", "allowed"):
            return {"error": refusal(name, "it could not be logged")}

        started = time.monotonic()
        outcome, why, details = "ok", None, dict[str, object]()
        try:
            result = await self.wrapped.call_tool(name, tool_args, ctx, tool)
            if isinstance(result, Mapping) and result.get("error"):
                outcome, why = "failed", "the tool returned an error"
            elif isinstance(result, Mapping) and _is_failed_command(result):
                outcome, why = "failed", f"the command exited with {result['exit_code']}"
                details["exit_code"] = result["exit_code"]
                if self.audits_output:
                    streams = (
                        str(result.get(name) or "").rstrip() for name in ("stdout", "stderr")
                    )
                    details["output"] = "\n".join(filter(None, streams))
            return result
        except BaseException as error:
            outcome = "cancelled" if isinstance(error, asyncio.CancelledError) else "failed"
            why = type(error).__name__  # Its message may quote a file or a variable.
            raise
        finally:
            elapsed = round((time.monotonic() - started) * 1000)
            await trail.note("call", outcome, reason=why, duration_ms=elapsed, **details)

    async def _objection(
        self, name: str, args: dict[str, Any], metadata: Mapping[str, Any], trail: "_Trail"
    ) -> str | None:
        if not self.policy.allows_tool(name):
            return NOT_ALLOWED
        needs = await self._needs(metadata, args)
        if reason := self._ungranted(needs):
            return reason
        wish = metadata.get("needs_approval")
        if not (
            self.policy.asks(name, needs) or (await settled(wish(args)) if callable(wish) else wish)
        ):
            return None
        diff = await self._diff(metadata, args)
        approval = Approval(self.agent, name, to_jsonable_python(args, fallback=repr), needs, diff)
        reason = await (self.person or Person()).objection(approval)
        await trail.note("approval", "refused" if reason else "approved", reason=reason)
        # While the person was deciding, the file or the target of a link may have changed.
        if reason is None and (
            await self._needs(metadata, args) != needs or await self._diff(metadata, args) != diff
        ):
            return "what it would touch changed while it waited for approval"
        return reason

    @staticmethod
    async def _needs(metadata: Mapping[str, Any], args: dict[str, Any]) -> list[Need]:
        declared: Any = await settled(metadata["needs"](args)) if "needs" in metadata else ()
        return [Need.model_validate(need) for need in declared]

    @staticmethod
    async def _diff(metadata: Mapping[str, Any], args: dict[str, Any]) -> str | None:
        return await settled(metadata["diff"](args)) if "diff" in metadata else None

    def _ungranted(self, needs: list[Need]) -> str | None:
        reasons = (self.policy.objection(need, self.working_directory) for need in needs)
        return next(filter(None, reasons), None)

    def _trail(self, ctx: RunContext[Any], tool: str, call_id: str | None) -> "_Trail":
        about = {"agent": self.agent, "run": ctx.run_id, "model": ctx.model.model_name}
        return _Trail(self.audit, {**about, "tool": tool, "call": call_id})


def _is_failed_command(result: Mapping[str, Any]) -> bool:
    return isinstance(result.get("exit_code"), int) and result["exit_code"] != 0


@dataclass(frozen=True)
class _Trail:
    """The audit records of one call."""

    audit: Callable[[dict[str, Any]], object] | None
    about: dict[str, Any]

    async def note(self, event: str, outcome: str, **details: object) -> bool:
        """Pass a record to the audit callback. Returns False if the callback raised."""
        known = {key: value for key, value in details.items() if value is not None}
        try:
            if self.audit:
                await settled(
                    self.audit({"event": event, **self.about, "outcome": outcome, **known})
                )
        except Exception:
            logger.exception("The audit callback failed")
            return False
        return True

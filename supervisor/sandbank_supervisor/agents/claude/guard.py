"""The supervisor's say in a run: before each tool call, and before each further request."""

from typing import Any

from claude_agent_sdk import (
    HookMatcher,
    PermissionResultAllow,
    PermissionResultDeny,
    ToolPermissionContext,
)

from ...errors import BudgetExhausted
from ...lifecycle.assignment import Assignment
from ...policy import Approval, Policy
from ...specs.claude_code import CLI_NAMES, our_name
from ..reporter import Reporter
from .observer import Observer

PATIENCE = 7 * 24 * 3600
"""Seconds that Claude Code waits for a person or a Task. The agent's `timeout` is the limit."""


class Guard:
    def __init__(self, assignment: Assignment, reporter: Reporter, observer: Observer) -> None:
        self._assignment, self._reporter, self._observer = assignment, reporter, observer
        self.exhausted: BudgetExhausted | None = None

    def hooks(self) -> dict[Any, list[HookMatcher]]:
        return {
            "PreToolUse": [HookMatcher(None, [self._before_call], PATIENCE, on_failure="block")],
            "PostToolBatch": [HookMatcher(None, [self._before_request])],
        }

    async def confirm(
        self, name: str, args: dict[str, Any], context: ToolPermissionContext
    ) -> PermissionResultAllow | PermissionResultDeny:
        """Claude Code asks once more for some calls, such as a write to its own settings."""
        if self._observer.is_running(context.tool_use_id):
            return PermissionResultAllow()
        return PermissionResultDeny(message="The supervisor has not allowed this call.")

    async def _before_call(self, event: Any, *_: object) -> Any:
        call, name, args = event["tool_use_id"], our_name(event["tool_name"]), event["tool_input"]
        objection = await self._objection(call, event["tool_name"], args)
        await self._observer.decided(call, name, objection)
        decision = {"hookEventName": "PreToolUse", "permissionDecision": "allow"}
        if objection:
            reason = f"The policy refused this call of {name}: {objection}."
            decision |= {"permissionDecision": "deny", "permissionDecisionReason": reason}
        elif name == "TodoWrite":
            await self._reporter.emit("todos", todos=args.get("todos"))
        return {"hookSpecificOutput": decision}

    async def _objection(self, call: str, cli_name: str, args: dict[str, Any]) -> str | None:
        assignment, name = self._assignment, our_name(cli_name)
        if name not in assignment.tools or CLI_NAMES[name] != cli_name:
            return "it is not among its tools"
        if not (assignment.spec.policy or Policy()).asks(name, ()):
            return None
        reason = await assignment.person.objection(Approval(assignment.agent.name, name, args))
        outcome = {"outcome": "refused", "reason": reason} if reason else {"outcome": "approved"}
        await self._reporter.emit("tool-approval", call=call, name=name, **outcome)
        return reason

    async def _before_request(self, *_: object) -> Any:
        try:
            self._assignment.budget.check()
        except BudgetExhausted as error:
            self.exhausted = error
            return {"continue_": False, "stopReason": str(error)}
        return {}

"""Claude Code's tools: their names, the supervisor's decision on each call, and Task."""

import json
from typing import Any

from claude_agent_sdk import (
    HookMatcher,
    McpSdkServerConfig,
    PermissionResultAllow,
    PermissionResultDeny,
    ToolAnnotations,
    ToolPermissionContext,
    create_sdk_mcp_server,
    tool,
)

from sandbank_agent.tools import ToolError, task_definition

from ...errors import BudgetExhausted, TaskRefused
from ...events import Todos
from ...specs.coding_agents import OWN_TOOLS
from ...specs.task import TaskRequest
from ...specs.tools import RELAY_TOOLS
from ..coding import NOT_AMONG_TOOLS, Recorder
from ..runner import Host, RunnerConfig, refusal

PATIENCE = 7 * 24 * 3600
"""Seconds that Claude Code waits for a person or a Task. The agent's `timeout` limits that."""
IN_PARALLEL = ToolAnnotations.model_validate({"readOnlyHint": True})
"""Claude Code runs calls in parallel only with this hint. Each sub-agent writes to its own copy."""

RELAY_SERVER, TASK_SERVER = "sandbank", "supervisor"
CLI_NAMES = {
    **{name: name for name in OWN_TOOLS},
    **{name: f"mcp__{RELAY_SERVER}__{name}" for name in RELAY_TOOLS},
    "Task": f"mcp__{TASK_SERVER}__Task",
}
_OUR_NAMES = {theirs: ours for ours, theirs in CLI_NAMES.items()}


def our_name(cli_name: str) -> str:
    return _OUR_NAMES.get(cli_name, cli_name)


def task_server(config: RunnerConfig, host: Host) -> McpSdkServerConfig:
    """An MCP server in the supervisor, whose Task replaces Claude Code's own sub-agents."""
    definition = task_definition(config.subagent_types)

    @tool(definition.name, definition.description, definition.schema(), annotations=IN_PARALLEL)
    async def task(args: dict[str, Any]) -> dict[str, Any]:
        try:
            request = TaskRequest(**definition.parse(args))
            async with host.waits.waiting():
                result = (await host.task(request)).as_dict()
        except (TaskRefused, ToolError) as error:
            result = {"error": str(error)}
        text = json.dumps(result, ensure_ascii=False)
        return {"content": [{"type": "text", "text": text}], "is_error": "error" in result}

    return create_sdk_mcp_server(TASK_SERVER, tools=[task])


class Guard:
    """The hooks with which the supervisor can refuse a tool call, or a request to the model."""

    def __init__(self, host: Host, recorder: Recorder) -> None:
        self._host, self._recorder = host, recorder
        self.exhausted: BudgetExhausted | None = None
        """Set once a step has been refused, because the budget or `max_steps` is used up."""

    def may_take_step(self) -> bool:
        try:
            self._host.begin_step()
        except BudgetExhausted as error:
            self.exhausted = error
        return not self.exhausted

    def hooks(self) -> dict[Any, list[HookMatcher]]:
        return {
            "PreToolUse": [HookMatcher(None, [self._before_call], PATIENCE, on_failure="block")],
            "PostToolBatch": [HookMatcher(None, [self._before_request])],
        }

    async def confirm(
        self, name: str, args: dict[str, Any], context: ToolPermissionContext
    ) -> PermissionResultAllow | PermissionResultDeny:
        """Claude Code asks once more for some calls, such as a write to its own settings."""
        if self._recorder.is_running(context.tool_use_id):
            return PermissionResultAllow()
        return PermissionResultDeny(message="The supervisor has not allowed this call.")

    async def _before_call(self, event: Any, *_: object) -> Any:
        call, name, args = event["tool_use_id"], our_name(event["tool_name"]), event["tool_input"]
        is_ours = CLI_NAMES.get(name) == event["tool_name"]
        objection = await self._recorder.objection(call, name, args) if is_ours else NOT_AMONG_TOOLS
        await self._recorder.decided(call, name, objection)
        decision = {"hookEventName": "PreToolUse", "permissionDecision": "allow"}
        if objection:
            reason = refusal(name, objection)
            decision |= {"permissionDecision": "deny", "permissionDecisionReason": reason}
        elif name == "TodoWrite":
            await self._host.emit(Todos(args.get("todos")))
        return {"hookSpecificOutput": decision}

    async def _before_request(self, *_: object) -> Any:
        if self.may_take_step():
            return {}
        return {"continue_": False, "stopReason": str(self.exhausted)}

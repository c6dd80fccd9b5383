"""Task for Claude Code: our sub-agents, each in its own sandbox, in place of its own."""

import json
from typing import Any

from claude_agent_sdk import McpSdkServerConfig, ToolAnnotations, create_sdk_mcp_server, tool

from sandbank_agent.tools import ToolError, task_definition

from ...errors import TaskRefused
from ...lifecycle.assignment import Assignment
from ...specs.claude_code import TASK_SERVER
from ...specs.task import TaskRequest

AT_ONCE = ToolAnnotations.model_validate({"readOnlyHint": True})
"""Claude Code runs calls side by side only with this hint. Each child writes to its own copy."""


def task_server(assignment: Assignment) -> McpSdkServerConfig:
    """It runs in the supervisor, and is reached over Claude Code's standard streams."""
    definition = task_definition(assignment.types)

    @tool(definition.name, definition.description, definition.schema(), annotations=AT_ONCE)
    async def task(args: dict[str, Any]) -> dict[str, Any]:
        try:
            request = TaskRequest(**definition.parse(args))
            async with assignment.place.waiting():
                result = (await assignment.task(request)).as_dict()
        except (TaskRefused, ToolError) as error:
            result = {"error": str(error)}
        text = json.dumps(result, ensure_ascii=False)
        return {"content": [{"type": "text", "text": text}], "is_error": "error" in result}

    return create_sdk_mcp_server(TASK_SERVER, tools=[task])

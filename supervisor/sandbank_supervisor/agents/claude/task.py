"""Task for Claude Code: our sub-agents, each in its own sandbox, in place of its own."""

import json
from typing import Any

from claude_agent_sdk import McpSdkServerConfig, ToolAnnotations, create_sdk_mcp_server, tool

from ...errors import TaskRefused
from ...lifecycle.assignment import Assignment
from ...specs.claude_code import TASK_SERVER
from ...specs.task import TaskRequest

DESCRIPTION = """\
Hand a piece of work to a sub-agent, and wait for its result. It gets a copy of your files and \
your prompt, and nothing else of this conversation. Its changes are merged into your files. \
Without a subagent_type it is like you. Several calls in one turn run at the same time."""
SCHEMA = {
    "type": "object",
    "properties": {
        "description": {"type": "string", "description": "The work, in a few words."},
        "prompt": {"type": "string", "description": "All that it must know, and what to report."},
        "subagent_type": {"type": "string"},
    },
    "required": ["prompt"],
    "additionalProperties": False,
}
AT_ONCE = ToolAnnotations.model_validate({"readOnlyHint": True})
"""Claude Code runs calls side by side only with this hint. Each child writes to its own copy."""


def task_server(assignment: Assignment) -> McpSdkServerConfig:
    """It runs in the supervisor, and is reached over Claude Code's standard streams."""
    types = [f"- {name}: {kind.description}" for name, kind in assignment.types.items()]

    description = "\n".join([DESCRIPTION, *(["Types:", *types] if types else [])])

    @tool("Task", description, SCHEMA, annotations=AT_ONCE)
    async def task(args: dict[str, Any]) -> dict[str, Any]:
        try:
            async with assignment.place.waiting():
                result = (await assignment.task(TaskRequest(**args))).as_dict()
        except TaskRefused as error:
            result = {"error": str(error)}
        text = json.dumps(result, ensure_ascii=False)
        return {"content": [{"type": "text", "text": text}], "is_error": "error" in result}

    return create_sdk_mcp_server(TASK_SERVER, tools=[task])

"""Code mode: the model writes Python that calls its tools, and Monty runs that in isolation."""

from dataclasses import dataclass, replace
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import ToolCallPart, ToolReturn
from pydantic_ai.tools import ToolDefinition
from pydantic_ai_harness import CodeMode
from pydantic_core import to_json

from sandbank_agent.quoting import cut

SECONDS = 15
MAX_RESULT = 30_000
RUN_CODE = "run_code"
FOR_THE_MODEL = ("AskUser", "EnterPlanMode", "ExitPlanMode", "Wait", "Skill")
"""Code cannot call these tools, because the model itself must read what they bring."""


def code_mode(retries: int) -> list[AbstractCapability[Any]]:
    """Code mode wraps the agent's toolset, so each call from code passes the policy."""
    mode: CodeMode[Any] = CodeMode(
        tools=lambda _, tool: tool.name not in FOR_THE_MODEL,
        max_retries=retries,
        resource_limits={"max_duration_seconds": SECONDS},
        dynamic_catalog=False,
    )
    return [mode, _Bounded()]


@dataclass
class _Bounded(AbstractCapability[Any]):
    """Cuts a long result of `run_code`."""

    async def after_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: Any,
        result: Any,
    ) -> Any:
        if call.tool_name != RUN_CODE or not isinstance(result, ToolReturn):
            return result
        text = to_json(result.return_value, bytes_mode="base64", fallback=repr).decode()
        value = result.return_value if len(text) <= MAX_RESULT else cut(text, MAX_RESULT)
        # The metadata has every inner call and result, which the transcript does not need.
        return replace(result, return_value=value, metadata=None)

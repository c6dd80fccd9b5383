"""The names of a model agent's tools, and the settings of one tool."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Annotated, Any

from pydantic import BaseModel, Field

from sandbank_agent import tools

from .base import Seconds, Spec, expect

CORE_TOOLS = ("Bash", "Read", "Write", "Edit", "Glob", "Grep")
PLAN_SWITCHES = ("EnterPlanMode", "ExitPlanMode")
WEB_TOOLS = ("WebSearch", "WebFetch")
WEB_KEY = "PARALLEL_API_KEY"
"""The environment variable that the web tools need."""
SANDBOX_TOOLS = (*CORE_TOOLS, "TodoWrite", "AskUser", *PLAN_SWITCHES, *WEB_TOOLS)
RELAY_TOOLS = tuple(name for name, tool in tools.RELAY_TOOLS.items() if tool.permission)
DEFAULT_TOOLS = (*CORE_TOOLS, *RELAY_TOOLS, "Task", "Skill")
ALL_TOOLS = (*SANDBOX_TOOLS, *RELAY_TOOLS, "Task", "Skill", "Remember")


_NeedsApproval = bool | Callable[[dict[str, Any]], bool | Awaitable[bool]]


class ToolOptions(BaseModel):
    """The settings of one tool."""

    model_config = Spec.model_config

    timeout: Seconds | None = None
    """Seconds that one call may take. A model cannot ask Bash for more."""
    max_file_size: int | None = Field(default=None, ge=0)
    """The most bytes that Write or Edit may leave in a file."""
    max_output_length: int | None = Field(default=None, ge=1)
    """The most characters of each text in a result. The start and the end are kept."""
    allowed_paths: Sequence[str] | None = None
    """The folders or globs that a file tool may use. For an agent, use `policy` instead."""
    blocked_commands: Sequence[str] = ()
    """Bash refuses a command that contains one of these. This is no security boundary."""
    needs_approval: Annotated[_NeedsApproval, expect("true, false or a function")] = False
    """Whether a call waits for approval. For an agent, use `policy` instead."""
    strict: bool | None = None
    """Asks the model's provider to hold calls to the tool's schema."""
    provider_options: Mapping[str, Any] = {}
    """Further fields of pydantic-ai's `ToolDefinition`, such as `defer_loading`."""

"""What a Task is asked, and what it answers."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, replace
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from sandbank_agent.tools import TASK_PERMISSION

from ..errors import TaskRefused
from ..policy import Need
from ..workspace import Conflict
from .budget import Usage
from .own_tools import PythonTool, is_pydantic_ai, is_toolset, python_tool

MAX_DESCRIPTION = 200
PREVIEW = 8000
"""Characters of a result, or of an error, that go to a parent."""
RESULT_MESSAGE = "task.result"


def need_of_task(subagent_type: str | None) -> Need:
    """What a policy is asked, whether a model or code delegates."""
    return Need(kind=TASK_PERMISSION.kind, action=TASK_PERMISSION.action, id=subagent_type)


def _is_tool(value: object) -> bool:
    is_object = is_toolset(value) or is_pydantic_ai(value, "tools", "Tool")
    return isinstance(value, str | PythonTool) or callable(value) or is_object


@dataclass(frozen=True)
class TaskRequest:
    """The values may come from a model or a sandbox. An invalid value raises TaskRefused."""

    prompt: str
    subagent_type: str | None = None
    _: KW_ONLY
    description: str = ""
    system_prompt: str | None = None
    tools: Sequence[Any] | None = None
    """Names. The orchestrator, which is Python code, may also give functions and toolsets."""
    key: str | None = None
    """A later request with the same key, from the same caller, gets the same Task."""
    resume: str | None = None
    """The name of a finished sub-agent, which continues its conversation with this prompt."""

    def __post_init__(self) -> None:
        if not isinstance(self.prompt, str) or not self.prompt.strip():
            raise TaskRefused("`prompt` must be a string that says what to do")
        for name in ("subagent_type", "description", "system_prompt", "key", "resume"):
            if not isinstance(getattr(self, name), str | None):
                raise TaskRefused(f"`{name}` must be a string")
        tools = () if self.tools is None else self.tools
        if not (isinstance(tools, list | tuple) and all(map(_is_tool, tools))):
            raise TaskRefused('`tools` must be a list of names, such as ["Read"]')
        if tools:
            entries = [each if isinstance(each, str) else python_tool(each) for each in tools]
            object.__setattr__(self, "tools", entries)
        description = self.description or ""
        if len(description) > MAX_DESCRIPTION:
            description = f"{description[: MAX_DESCRIPTION - 1]}…"
        object.__setattr__(self, "description", description)


@dataclass(frozen=True, kw_only=True)
class TaskResult:
    """How a Task ended. docs/reference/task.md describes each field."""

    subagent: str
    description: str
    result: Any
    """A text, unless the sub-agent has succeeded with a `result_schema` or an `output_type`."""
    error: str | None
    usage: Usage
    duration_ms: int
    result_file: str | None = None
    changes: str = ""
    conflicts: tuple[Conflict, ...] = ()

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "TaskResult":
        return TypeAdapter(cls).validate_python({"error": None, **data})

    def as_dict(self) -> dict[str, Any]:
        """The result as JSON for the parent, without the optional fields that are empty."""
        always = ("subagent", "description", "result", "duration_ms")
        fields = asdict(replace(self, result=None)) | {"result": to_jsonable_python(self.result)}
        found = {key: value for key, value in fields.items() if value or key in always}
        if self.conflicts:
            found["conflicts"] = list(found["conflicts"])
        return found

"""The kinds of work that an agent does: a command, a model with tools, or a coding agent.

Names load on first use, since a run of plain commands has no need of the extra `agents`.
"""

from typing import TYPE_CHECKING

from ..lazy import lazy_names

if TYPE_CHECKING:
    from ..policy import Person, Policy
    from ..specs.agent import ContextOptions
    from ..specs.tools import ToolOptions
    from .guard import PolicyToolset
    from .model.task_tool import tools_with_task
    from .tools import Tools

__all__ = [
    "ContextOptions",
    "Person",
    "Policy",
    "PolicyToolset",
    "ToolOptions",
    "Tools",
    "tools_with_task",
]

__getattr__ = lazy_names(
    __name__,
    {
        "ContextOptions": "..specs.agent",
        "Person": "..policy",
        "Policy": "..policy",
        "PolicyToolset": ".guard",
        "ToolOptions": "..specs.tools",
        "Tools": ".tools",
        "tools_with_task": ".model.task_tool",
    },
    extra="agents",
)

"""Agents that are a model with tools. These need the extra `agents`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .context import ContextOptions
    from .model.task_tool import tools_with_task
    from .policy import Person, Policy
    from .policy.guard import PolicyToolset
    from .tool_options import ToolOptions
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

_MODULES = {
    "ContextOptions": ".context",
    "Person": ".policy",
    "Policy": ".policy",
    "PolicyToolset": ".policy.guard",
    "ToolOptions": ".tool_options",
    "Tools": ".tools",
    "tools_with_task": ".model.task_tool",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, since a run of plain commands loads this package without the extra."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)

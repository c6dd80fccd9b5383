"""A model's tools for one sandbox, as a pydantic-ai toolset."""

from ...specs.tool_names import CORE_TOOLS
from ...specs.tool_options import ToolOptions
from .cache import ResultCache
from .output import OutputPolicy
from .tool import Parameters, Tool, ToolError
from .toolset import Tools
from .web import Web

__all__ = [
    "CORE_TOOLS",
    "OutputPolicy",
    "Parameters",
    "ResultCache",
    "Tool",
    "ToolError",
    "ToolOptions",
    "Tools",
    "Web",
]

"""A model's tools for one sandbox, as a pydantic-ai toolset."""

from ...specs.tools import CORE_TOOLS, ToolOptions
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

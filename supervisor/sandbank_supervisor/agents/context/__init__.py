"""What a model is told, and how its conversation stays within the window."""

from ...specs.context_options import ContextOptions
from .prompt import Context, gather
from .window import CompactionError, context_capabilities

__all__ = ["CompactionError", "Context", "ContextOptions", "context_capabilities", "gather"]

"""What a model is told, and how its conversation stays within the window."""

from ...specs.agent import ContextOptions
from .prompt import Instructions, gather
from .window import CompactionError, context_capabilities

__all__ = ["CompactionError", "ContextOptions", "Instructions", "context_capabilities", "gather"]

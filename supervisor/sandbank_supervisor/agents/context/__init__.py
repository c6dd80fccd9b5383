"""What a model is told, and how its conversation stays within the window."""

from importlib import import_module
from typing import TYPE_CHECKING

from .options import ContextOptions

if TYPE_CHECKING:
    from .prompt import Context, gather
    from .window import CompactionError, context_capabilities

__all__ = ["CompactionError", "Context", "ContextOptions", "context_capabilities", "gather"]


def __getattr__(name: str) -> object:
    """Import what needs the extra on first use, so that a team file loads without it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = ".prompt" if name in ("Context", "gather") else ".window"
    return getattr(import_module(module, __name__), name)

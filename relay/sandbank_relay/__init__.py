"""Sandbank's relay: inboxes and shared context for agents, over JSON-RPC 2.0."""

from .errors import StartupError
from .server import EmbeddedRelay
from .settings import Settings

__all__ = ["EmbeddedRelay", "Settings", "StartupError"]

"""Sandbank's relay: inboxes and shared context for agents, over JSON-RPC 2.0."""

from .server import EmbeddedRelay
from .settings import Settings, StartupError

__all__ = ["EmbeddedRelay", "Settings", "StartupError"]

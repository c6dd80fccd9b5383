"""Sandboxes that share no files with this machine. Each provider is a module here.

A provider brings the lifecycle (`RemoteProvider`) and a `Channel` into each sandbox.
Commands of any length, files of any size and the renewal of a lifetime are built on those.
"""

from .base import Record, RemoteProvider
from .channel import Channel

__all__ = ["Channel", "Record", "RemoteProvider"]

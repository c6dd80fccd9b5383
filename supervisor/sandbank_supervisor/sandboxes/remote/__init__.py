"""Sandboxes that share no files with this machine. Each provider is a module here.

A provider brings the lifecycle (`RemoteProvider`) and a `Channel` into each sandbox.
Commands of any length, files of any size and the renewal of a lifetime are built on those.
"""

from .base import RemoteProvider
from .channel import Channel
from .ownership import Record

__all__ = ["Channel", "Record", "RemoteProvider"]

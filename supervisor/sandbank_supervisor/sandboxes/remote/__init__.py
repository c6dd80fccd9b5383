"""Sandboxes that share no files with this machine. Each provider is a module here.

A provider subclasses `RemoteProvider` to create and remove sandboxes, and opens a `Channel` into
each one. Long commands, large files and the renewal of lifetimes are built on those two classes.
"""

from .base import RemoteProvider
from .channel import Channel
from .ownership import Record

__all__ = ["Channel", "Record", "RemoteProvider"]

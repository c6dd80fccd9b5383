"""The default store: one file, used by one process."""

from .store import SqliteStore

__all__ = ["SqliteStore"]

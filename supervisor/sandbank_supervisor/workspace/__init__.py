"""Files that travel between agents: snapshots in a private store, and their three-way merge.

A `Place` is a tree of files somewhere, and `Folder` is one on this host. `fork` copies one place
to another and merges it back. Git never sees a place: it is handed only our own copies of texts.
"""

from .errors import WorkspaceError
from .folder import Folder
from .forks import Fork, Merged, fork
from .merge import Conflict, OnConflict
from .place import LeftOut, Place
from .store import Store

__all__ = [
    "Conflict",
    "Folder",
    "Fork",
    "LeftOut",
    "Merged",
    "OnConflict",
    "Place",
    "Store",
    "WorkspaceError",
    "fork",
]

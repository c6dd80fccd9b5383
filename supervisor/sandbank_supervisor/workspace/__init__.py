"""Files that travel between agents: snapshots in a private store, and their three-way merge.

A `Place` is a tree of files somewhere, and `Folder` is one on this host. `fork` copies one place
to another and merges it back. Git never sees a place: it is handed only our own copies of texts.
A `Workspace` keeps such files durably, with their history.
"""

from .changes import Diff, FileEvent
from .checkout import Checkout, Consistency
from .errors import (
    AlreadyExists,
    InvalidPath,
    Locked,
    NotFound,
    Unsupported,
    WorkspaceError,
    WriteConflict,
)
from .folder import Folder
from .forks import Merged
from .history import Revision
from .merge import Conflict, OnConflict
from .opening import open_workspace, prune_workspace
from .place import LeftOut
from .pruning import Pruned
from .state import Stat
from .transaction import Transaction
from .workspace import Workspace

__all__ = [
    "AlreadyExists",
    "Checkout",
    "Conflict",
    "Consistency",
    "Diff",
    "FileEvent",
    "Folder",
    "InvalidPath",
    "LeftOut",
    "Locked",
    "Merged",
    "NotFound",
    "OnConflict",
    "Pruned",
    "Revision",
    "Stat",
    "Transaction",
    "Unsupported",
    "Workspace",
    "WorkspaceError",
    "WriteConflict",
    "open_workspace",
    "prune_workspace",
]

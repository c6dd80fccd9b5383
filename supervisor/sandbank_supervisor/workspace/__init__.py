"""The files that agents work on: copying them, merging their edits, and keeping their history.

`store/` holds snapshots of folders by their hash. `sync/` copies a snapshot into a sandbox, reads
the sandbox's files back and merges them. The modules at this level build the durable `Workspace`
on those two, and `backends/` keeps it on this machine or in PostgreSQL.
"""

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
from .history import Revision
from .operations import Transaction
from .pruning import Pruned
from .state import Stat
from .sync.folder import Folder
from .sync.forks import Merged
from .sync.merge import Conflict, OnConflict
from .sync.snapshot import LeftOut
from .workspace import Diff, FileEvent, Workspace, open_workspace, prune_workspace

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

"""The files that agents work on: copying them, merging their edits, and keeping their history.

`store/` holds snapshots of folders by their hash. `sync/` copies a snapshot into a sandbox, reads
the sandbox's files back and merges them. The modules at this level build the durable `Workspace`
on those two, and `backends/` keeps it on this machine or in PostgreSQL. `team/` holds the merged
work of one run, and turns it into a patch or a branch.
"""

from .checkout import Checkout
from .errors import (
    AlreadyExists,
    InvalidPath,
    Locked,
    NotFound,
    Unsupported,
    WorkspaceError,
    WriteConflict,
)
from .state import Stat
from .sync.folder import Folder
from .sync.forks import Merged
from .sync.merge import Conflict
from .workspace import Diff, Workspace, open_workspace, prune_workspace

__all__ = [
    "AlreadyExists",
    "Checkout",
    "Conflict",
    "Diff",
    "Folder",
    "InvalidPath",
    "Locked",
    "Merged",
    "NotFound",
    "Stat",
    "Unsupported",
    "Workspace",
    "WorkspaceError",
    "WriteConflict",
    "open_workspace",
    "prune_workspace",
]

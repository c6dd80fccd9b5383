"""Which workspace a session works in, and on what terms."""

import os
from dataclasses import KW_ONLY, dataclass

from ..workspace import Consistency, OnConflict, WorkspaceError
from ..workspace.checkout import CheckoutOptions
from ..workspace.sync.merge import CONFLICT_ROOT
from ..workspace.workspace import check_workspace_name
from .agent import is_count, is_duration

MAX_RECALLED = 50


@dataclass(frozen=True)
class WorkspaceSpec:
    """docs/workspace.md describes each field. A value that cannot work raises ValueError here."""

    name: str
    _: KW_ONLY
    files: str | os.PathLike[str] | None = None
    consistency: Consistency = "branch-merge"
    on_conflict: OnConflict = "keep-both"
    conflict_root: str = CONFLICT_ROOT
    lock_ttl: float = 60
    memories: int = 5

    def __post_init__(self) -> None:
        try:
            check_workspace_name(self.name)
            CheckoutOptions(
                "any", "files", self.consistency, self.on_conflict, self.conflict_root, 1
            )
        except WorkspaceError as error:
            raise ValueError(str(error)) from None
        if self.files is not None and not os.path.isdir(self.files):
            raise ValueError(f"`files` must be a folder, and {os.path.abspath(self.files)} is none")
        if not is_duration(self.lock_ttl):
            raise ValueError(
                f"`lock_ttl` must be a number of seconds above 0, not {self.lock_ttl!r}"
            )
        if not is_count(self.memories, least=0) or self.memories > MAX_RECALLED:
            raise ValueError(
                f"`memories` must be a whole number from 0 to {MAX_RECALLED}, not {self.memories!r}"
            )

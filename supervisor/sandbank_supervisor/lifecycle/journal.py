"""What a later supervisor must know of an agent, beyond what the relay knows."""

import json
import threading
from dataclasses import asdict, dataclass, field
from pathlib import Path

from pydantic import TypeAdapter

from ..disk import write_durably
from ..errors import SupervisorError
from ..runs import agent_folder
from ..specs.budget import Usage
from ..workspace import Merged

_FILE = "state.json"


@dataclass
class Journal:
    """Saved before the agent is registered. Its format is that of the run."""

    name: str
    parent: str | None = None
    depth: int = 0
    attempt: int = 1
    steps: int = 0
    usage: Usage = field(default_factory=Usage)
    has_files: bool = False
    """Until then, its folder holds half a copy at most."""
    is_set_up: bool = False
    checkout: str | None = None
    """The workspace's id for its files."""
    is_synced: bool = False
    """Whether it has ended, and the workspace has seen its files as it left them."""
    changes: Merged | None = None
    fork: tuple[str, str] | None = None
    """The folder that its files came from and the tree that they were, until they are merged."""
    merge_error: str | None = None
    """Why the edits of a Task are only in its own folder."""
    owed: str | None = None
    """The description of a Task in the background, until its parent has the result."""
    sandbox: tuple[str, str] | None = None
    """The provider and id of a remote sandbox, which does not end with the supervisor."""
    is_mirrored: bool = False
    """Whether that sandbox has all of its files, and may have newer ones than its folder."""

    def __post_init__(self) -> None:
        self._saving = threading.Lock()

    @property
    def awaits_sync(self) -> bool:
        return bool(self.checkout) and not self.is_synced

    @property
    def has_unmerged_edits(self) -> bool:
        """Whether its folder may be the only place of work that was bound for another."""
        is_refused = self.changes and self.changes.is_refused
        return bool(self.awaits_sync or self.fork or self.merge_error or is_refused)

    def save(self, run_folder: Path) -> None:
        folder = agent_folder(run_folder, self.name)
        folder.mkdir(parents=True, exist_ok=True)
        with self._saving:
            write_durably(folder / _FILE, json.dumps(asdict(self)))


def journals(run_folder: Path) -> dict[str, Journal]:
    found, adapter = {}, TypeAdapter(Journal)
    for path in sorted(run_folder.glob(f"agents/*/{_FILE}")):
        try:
            journal = adapter.validate_python(json.loads(path.read_bytes()))
        except ValueError as error:
            raise SupervisorError(
                f"{path} is damaged, so the run cannot go on. The agent's files are beside it"
            ) from error
        found[journal.name] = journal
    return found

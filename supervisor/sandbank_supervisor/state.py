"""What a later supervisor must know about an agent, beyond what the relay knows."""

import asyncio
import functools
import json
import logging
import threading
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter

from sandbank_agent.wire import dumps

from .disk import write_durably
from .errors import SupervisorError
from .specs.budget import Usage
from .waiting import uninterrupted
from .workspace import Merged

STATE = "state.json"

logger = logging.getLogger("sandbank.supervisor")


@dataclass(frozen=True)
class FolderState:
    """Where an agent's files came from, and whether its edits have gone back there."""

    has_files: bool = False
    """Until this is set, the working folder may be incomplete."""
    origin: tuple[str, str] | None = None
    """The number of the team's work that the files came from, and the tree that the agent got."""
    checkout: str | None = None
    """The workspace's id for the working folder."""
    is_synced: bool = False
    """Whether the agent has ended, and the workspace has seen its files as it left them."""
    changes: Merged | None = None
    """What the agent has brought to the workspace, or to the team's work."""
    fork: tuple[str, str] | None = None
    """The folder that a Task's files were copied from, and the copied tree. None once merged."""
    closed_fork: tuple[str, str] | None = None
    """As `fork`, after the Task's end and with the last merged tree, so that it can continue."""
    merge_error: str | None = None
    """Why the agent's latest edits are only in its working folder."""
    is_held_back: bool = False
    """Whether the edits of a Task were left unmerged because it did not pass its check."""
    diff: tuple[str, str] | None = None
    """Once the agent has ended, the trees of its changed files before and after, redacted."""

    @property
    def awaits_sync(self) -> bool:
        return bool(self.checkout) and not self.is_synced

    @property
    def has_unmerged_edits(self) -> bool:
        """Whether the working folder may hold the only copy of edits that were to be merged."""
        is_refused = self.changes and self.changes.is_refused
        return bool(
            self.awaits_sync or self.fork or self.merge_error or self.is_held_back or is_refused
        )


@dataclass(frozen=True)
class TaskState:
    """What a sub-agent was asked, and whether its caller has received the result."""

    description: str
    prompt: str | None = None
    """None if a resumed run will not continue the Task by itself."""
    subagent_type: str | None = None
    system_prompt: str | None = None
    tools: Sequence[str] | None = None
    key: str | None = None
    options: Mapping[str, str] = field(default_factory=dict)
    """The orchestrator's `model`, and its `files` or the folder to `merge_into`."""
    is_background: bool = False
    is_follow_up: bool = False
    """Whether the model has yet to see the prompt, in a conversation that had ended."""
    is_delivered: bool = False
    result: Mapping[str, Any] | None = None
    """The result, from the sub-agent's end until it is delivered."""


@dataclass(frozen=True)
class AgentState:
    name: str
    parent: str | None = None
    depth: int = 0
    attempt: int = 1
    first_attempt: int = 1
    """The attempt from which `restarts` are counted. Retrying a failed agent moves it forward."""
    steps: int = 0
    usage: Usage = field(default_factory=Usage)
    is_set_up: bool = False
    prepared: str | None = None
    """The key of the cached dependencies that its working folder has."""
    has_check: bool = False
    is_final_check: bool = False
    """Whether this agent only runs a check on the team's merged work."""
    is_daemon: bool = False
    started: float = 0
    """When it was last started, in seconds since 1970."""
    task: TaskState | None = None
    sandbox: tuple[str, str] | None = None
    """The provider and id of the agent's sandbox, for as long as that may exist."""
    sandbox_variables: dict[str, str] = field(default_factory=dict)
    """What the supervisor adds to that sandbox's variables. No token or real key is among them."""
    is_mirrored: bool = False
    """Whether that sandbox has all the files, and so may have newer ones than the folder here."""
    lost_edits: str | None = None
    """Why the latest edits or the artifacts did not come back from the agent's sandbox."""
    durability: Literal["pending", "flushed", "in_doubt"] = "pending"
    """`flushed` once the agent has ended and its work is on the disk. `in_doubt` if the machine
    went down before that: a success on the relay may then stand for work that is gone."""
    folder: FolderState = field(default_factory=FolderState)


class StateFile:
    """Owns the state of one agent. Every change goes through it, and no flush blocks the loop."""

    def __init__(self, directory: Path, state: AgentState) -> None:
        self.directory = directory
        """The agent's directory in the run's folder."""
        self._state = state
        self._writing = threading.Lock()

    @property
    def state(self) -> AgentState:
        return self._state

    def change(self, **changes: Any) -> None:
        """Change fields in memory. They reach the disk with the next save."""
        self._state = replace(self._state, **changes)

    async def save(self, **changes: Any) -> None:
        """Change fields, and return once they would survive a power cut. Raises OSError."""
        self.change(**changes)
        await uninterrupted(asyncio.to_thread(self._write))

    async def save_progress(self, **changes: Any) -> None:
        """Like `save`, but only logs a failure, so that a full disk does not stop the agent."""
        try:
            await self.save(**changes)
        except OSError as error:
            logger.warning("The progress of agent %r was not saved: %s", self._state.name, error)

    def _write(self) -> None:
        with self._writing:
            stored = asdict(self._state)
            stored |= stored.pop("folder")
            self.directory.mkdir(parents=True, exist_ok=True)
            write_durably(self.directory / STATE, dumps(stored).decode())


async def note_delivered(file: StateFile) -> None:
    """The caller of the Task has its result, so a resumed run neither continues nor repeats it."""
    if (task := file.state.task) and not task.is_delivered:
        await file.save_progress(task=replace(task, prompt=None, result=None, is_delivered=True))


def state_files(run_folder: Path, kind: str = "agents") -> dict[str, StateFile]:
    """The state of each agent of a run, or of each of its `services`, by name."""
    found = (state_file(path.parent) for path in sorted(run_folder.glob(f"{kind}/*/{STATE}")))
    return {file.state.name: file for file in found if file}


def state_file(directory: Path) -> StateFile | None:
    """On disk, the fields of `FolderState` stand beside the others."""
    try:
        stored = dict(json.loads((directory / STATE).read_bytes()))
        if stored.get("owed") is not None:  # Format 1 knew only a background Task's description.
            stored["task"] = {"description": stored["owed"], "is_background": True}
        return StateFile(directory, _adapter().validate_python({**stored, "folder": stored}))
    except FileNotFoundError:
        return None
    except (ValueError, TypeError) as error:
        raise SupervisorError(
            f"{directory / STATE} is damaged, so the run cannot be resumed. "
            f"The agent's files are still in {directory}"
        ) from error


@functools.cache
def _adapter() -> TypeAdapter[AgentState]:
    return TypeAdapter(AgentState)

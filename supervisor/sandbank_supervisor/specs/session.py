"""The options of a session, and of the workspace in which it works."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    InstanceOf,
    ValidationInfo,
    field_validator,
    model_validator,
)

from sandbank_relay.home import default_home

from ..escaping import escaped
from ..policy import Person
from ..workspace import WorkspaceError
from ..workspace.checkout import Consistency
from ..workspace.sync.ignore import withheld
from ..workspace.sync.merge import CONFLICT_ROOT, OnConflict, check_policy
from ..workspace.workspace import check_workspace_name
from .agent_files import load_agent_files
from .base import AnyPath, Folder, HostPath, Providers, Seconds, Spec, team_folder
from .budget import Limits
from .prepare import PrepareSpec
from .services import ServiceName, ServiceSpec
from .subagents import SubagentType, TypeName, load_profiles

GITHUB = "github:"

logger = logging.getLogger("sandbank.supervisor")


def _workspace_name(name: str) -> str:
    try:
        check_workspace_name(name)
    except WorkspaceError as error:
        raise ValueError(str(error)) from None
    return name


def _conflict_root(path: str) -> str:
    try:
        check_policy("keep-both", path)
    except WorkspaceError as error:
        raise ValueError(str(error)) from None
    return path


def _inner_path(path: str) -> str:
    names = [name for name in path.split("/") if name not in ("", ".")]
    if not names or path.startswith(("/", "~")) or ".." in names or "\0" in path:
        raise ValueError(f"expected a path inside the folder, such as .npmrc, found {path!r}")
    if any(map(withheld, names)):
        raise ValueError(
            f"{path} is never given to agents: pass an agent the variables that it needs instead"
        )
    return "/".join(names)


def _skill_source(source: str | os.PathLike[str], info: ValidationInfo) -> str:
    if isinstance(source, str) and source.startswith(GITHUB):
        return source
    folder = os.path.abspath(os.path.join(team_folder(info) or "", os.path.expanduser(source)))
    if not os.path.isdir(folder):
        raise ValueError(
            f'there is no folder at {folder}. For a skill on GitHub, write "github:OWNER/REPO/NAME"'
        )
    return folder


_WorkspaceName = Annotated[str, AfterValidator(_workspace_name)]


class WorkspaceOptions(Spec):
    """A workspace that outlasts the run, and into which the agents' edits are merged."""

    name: _WorkspaceName | None = None
    """Runs with the same name build on each other. The default comes from the folder's path."""
    consistency: Consistency = "branch-merge"
    """How agents share the files. Under "exclusive-lock" they run one at a time."""
    on_conflict: OnConflict = "keep-both"
    """What happens when two agents have changed the same lines."""
    conflict_root: Annotated[str, AfterValidator(_conflict_root)] = CONFLICT_ROOT
    """The folder in which the other version of a conflicting file is kept."""
    lock_ttl: Seconds = 60
    """Seconds for which an exclusive lock outlasts a supervisor that died."""
    memories: int = Field(default=5, ge=0, le=50)
    """How many memories enter a model's prompt. With 0, models have no memory."""


class WorkspaceSpec(WorkspaceOptions):
    """The workspace of a session. The constructor raises ValueError for an invalid option."""

    name: _WorkspaceName
    """Sessions that use the same name build on each other."""
    files: Folder | None = None
    """A folder whose files the workspace imports when the session opens."""

    def __init__(self, name: str, **options: Any) -> None:
        Spec.__init__(self, "workspace", name=name, **options)


class SharedOptions(Spec):
    """The options that are both keywords of `Session` and keys at the top of a team file."""

    providers: Providers = ("bubblewrap",)
    """The sandbox providers to try. Each agent gets the first that has what it needs."""
    on_deadlock: Literal["warn", "fail"] = "warn"
    """What happens when agents can only wait for each other: a warning, or the end of the run."""
    prepare: PrepareSpec | None = None
    """A command that installs dependencies once, for every agent and sub-agent."""
    approvals: Literal["refuse", "wait"] = "refuse"
    """What happens to an approval or a question if nobody is at the terminal to answer it."""
    approval_timeout: Seconds = 24 * 3600
    """Seconds for which an approval or a question waits, under `approvals = "wait"`."""
    subagents: Mapping[TypeName, SubagentType] | None = None
    """The types of sub-agent that Task can start, by name."""
    keep_task_folders: bool = True
    """If false, a sub-agent's working folder is deleted once its edits are merged."""
    profiles: HostPath | None = None
    """More types of sub-agent: a JSON file, or a folder such as ".claude/agents"."""
    skills: Sequence[Annotated[AnyPath, AfterValidator(_skill_source)]] = ()
    """Skills to install for every agent: folders, or "github:OWNER/REPO/NAME"."""
    services: Mapping[ServiceName, ServiceSpec] = {}
    """Servers, such as a database, that each run in a sandbox for the agents that list them."""
    history: bool | None = None
    """Whether agents get your git history. By default they do, unless it contains a key file."""
    include: Sequence[Annotated[str, AfterValidator(_inner_path)]] = ()
    """Files and folders that agents get even though git ignores them or they may hold a key."""

    @field_validator("profiles")
    @classmethod
    def _check_profiles(cls, path: str | None) -> str | None:
        if path is not None and not os.path.isdir(path):
            load_profiles(Path(path))
        return path

    def subagent_types(self) -> dict[str, SubagentType]:
        """The types from `profiles` and `subagents`. If both have a name, `subagents` wins."""
        shared: dict[str, SubagentType] = {}
        if self.profiles is not None and os.path.isdir(self.profiles):
            shared, warnings = load_agent_files(Path(self.profiles))
            for warning in warnings:
                logger.warning("warning: %s", escaped(warning))
        elif self.profiles is not None:
            shared = load_profiles(Path(self.profiles))
        return {**shared, **(self.subagents or {})}


class SessionOptions(SharedOptions, Limits):
    """The arguments of `Session`."""

    relay: str | None = None
    """The URL of a remote relay. By default, the session starts its own relay."""
    admin_token: str | None = Field(default=None, repr=False)
    """The remote relay's admin token. By default, SANDBANK_ADMIN_TOKEN."""
    workspace: WorkspaceSpec | None = None
    """The workspace that agents start from and merge into."""
    resume: str | None = None
    """The id of a run to continue."""
    retry_failed: bool = False
    """With `resume`, whether to continue the agents that had failed too."""
    person: InstanceOf[Person] | None = None
    """Who gets approvals and questions. Without a person, `approvals` decides."""
    home: AnyPath = Field(default=None, validate_default=True)
    """Where runs are kept, as an absolute `Path`. By default, SANDBANK_HOME."""

    @field_validator("home", mode="wrap")
    @classmethod
    def _absolute_home(cls, home: object, check: Any) -> Path:
        return default_home() if home is None else Path(check(home)).expanduser().absolute()

    @model_validator(mode="after")
    def _check_token_has_a_relay(self) -> Self:
        if self.admin_token is not None and self.relay is None:
            raise ValueError("`admin_token` is for a remote relay: give its URL as `relay`")
        if self.retry_failed and self.resume is None:
            raise ValueError("`retry_failed` is for a resumed run: give its id as `resume`")
        return self

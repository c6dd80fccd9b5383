"""The tables and keys of a team file. docs/team-file.md describes them for users.

Validation needs the file's folder as its context. The rules on an agent's values are those of
`AgentSpec`, and on a job's those of `JobSpec`: they are asked key by key, so that a refusal has a
place in the file.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from datetime import date, time
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from sandbank_relay.limits import AGENTS as MAX_AGENTS

from ..policy import Policy
from ..sandboxes.registry import check_provider_name
from ..specs import budget
from ..specs.agent import AgentSpec, members
from ..specs.context_options import ContextOptions
from ..specs.jobs import JobSpec, faults
from ..specs.profiles import load_profiles
from ..specs.subagents import TYPE_RULE, SubagentType, is_type_name
from ..specs.tool_options import ToolOptions
from ..specs.workspace import WorkspaceSpec
from ..workspace import Consistency, OnConflict
from .locate import KeyPath

_VARIABLE = re.compile(r"\$\{(?P<name>\w+)(?::-(?P<default>[^}]*))?\}")


def _provider(name: str) -> str:
    check_provider_name(name.lower())
    return name.lower()


def _check_agent(**fields: Any) -> None:
    is_model = "command" not in fields and fields.keys() & {"runner", "model", "system_prompt"}
    work = {"model": "any", "prompt": "any"} if is_model else {"command": "true"}
    fields = {"name": "agent", **work, **fields}
    try:
        AgentSpec(**fields)
    except ValueError as error:
        raise ValueError(str(error).removeprefix(f"agent {fields['name']!r}: ")) from None


def _agent_name(name: str) -> str:
    _check_agent(name=name)
    return name


def _type_name(name: str) -> str:
    if not is_type_name(name):
        raise ValueError(TYPE_RULE)
    return name


def _profiles(entry: str, info: ValidationInfo) -> str:
    path = Path(str(info.context), os.path.expanduser(entry))
    load_profiles(path)
    return str(path)


def _beside_the_file(options: ContextOptions, info: ValidationInfo) -> ContextOptions:
    if not options.global_path:
        return options
    path = Path(str(info.context), os.path.expanduser(options.global_path))
    return options.model_copy(update={"global_path": str(path)})


def _context_key(key: str) -> str:
    if not re.fullmatch(r"[^\x00-\x1f\x7f-\x9f]{1,512}", key):
        raise ValueError("a key has 1 to 512 characters, and no control characters")
    return key


def _as_json(value: object) -> Any:
    """JSON has no dates, so they become ISO 8601 text."""

    def iso(moment: date | time) -> str:
        return moment.isoformat()

    try:
        return json.loads(json.dumps(value, default=iso, allow_nan=False))
    except ValueError:
        raise ValueError("this is sent as JSON, which has no nan or inf") from None


def _substitute(variable: re.Match[str]) -> str:
    value: str | None = os.environ.get(variable["name"]) or variable["default"]
    if value is None:
        raise ValueError(f"the environment variable {variable['name']} is not set")
    return value


def _mount(entry: str, info: ValidationInfo) -> str:
    """The absolute path, or "" for an entry that comes out empty."""
    if not (expanded := os.path.expanduser(_VARIABLE.sub(_substitute, entry))):
        return ""
    path = os.path.abspath(Path(str(info.context), expanded))
    if not os.path.exists(path):
        raise ValueError(f"there is nothing at {path}")
    return path


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


class Worker(Table):
    """The keys that an agent and a type of sub-agent share."""

    command: str | None = None
    model: str | None = None
    runner: str | None = None
    system_prompt: str | None = None
    tools: list[str] | None = None
    max_steps: int = AgentSpec.max_steps
    policy: Policy | None = None
    context_options: Annotated[ContextOptions, AfterValidator(_beside_the_file)] | None = None
    tool_options: dict[str, ToolOptions] | None = None
    result_cache: bool = False
    code_mode: bool = False
    timeout: float | None = None
    max_messages: int | None = None
    env: dict[str, str] = {}
    pass_env: list[str] = []
    mounts: list[Annotated[str, AfterValidator(_mount)]] = []
    setup: str | None = None
    network: bool | None = None
    providers: list[Annotated[str, AfterValidator(_provider)]] | None = None
    capabilities: list[str] = []
    programs: list[str] = []
    image: Any = None
    resources: dict[str, float] | None = None

    @field_validator("mounts")
    @classmethod
    def _drop_empty(cls, mounts: list[str]) -> list[str]:
        return [path for path in mounts if path]

    @field_validator("*")
    @classmethod
    def _ask_agent_spec(cls, value: Any, info: ValidationInfo) -> Any:
        if info.field_name != "description":
            key = "tools" if info.field_name == "additional_tools" else str(info.field_name)
            _check_agent(**{key: value})
        return value

    def given(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in self.model_fields_set}


class Agent(Worker):
    prompt: str | None = None
    replicas: int | None = None
    restarts: int = 0
    daemon: bool = False
    region: str | None = None
    volumes: dict[str, str] | None = None
    user: str | None = None
    auto_destroy_minutes: float | None = Field(default=None, gt=0)

    @model_validator(mode="after")
    def _keys_agree(self) -> "Agent":
        _check_agent(**{"command": None, **self.given()})
        return self


class Subagent(Worker):
    description: str = ""
    additional_tools: list[str] = []

    @model_validator(mode="after")
    def _keys_agree(self) -> "Subagent":
        SubagentType(**self.given())
        return self


class Job(Table):
    title: str
    payload: Annotated[Any, AfterValidator(_as_json)] = None
    after: list[str] = []
    max_attempts: int = JobSpec.max_attempts

    @field_validator("*")
    @classmethod
    def _ask_job_spec(cls, value: Any, info: ValidationInfo) -> Any:
        fields: dict[str, Any] = {"title": "job", str(info.field_name): value}
        try:
            JobSpec(**fields)
        except ValueError as error:
            raise ValueError(str(error).removeprefix(f"job {fields['title']!r}: ")) from None
        return value


class Limits(Table):
    max_agents: int | None = Field(default=None, ge=1, le=MAX_AGENTS)
    max_depth: int = budget.Limits.max_depth
    max_concurrent: int = budget.Limits.max_concurrent
    max_tokens: int = budget.Limits.max_tokens
    max_cost: float = budget.Limits.max_cost
    max_messages: int = budget.Limits.max_messages
    timeout: float | None = None

    @field_validator("*")
    @classmethod
    def _ask_budget(cls, value: Any, info: ValidationInfo) -> Any:
        budget.Limits(**{str(info.field_name): value})
        return value


class Workspace(Table):
    name: str | None = None
    consistency: Consistency = WorkspaceSpec.consistency
    on_conflict: OnConflict = WorkspaceSpec.on_conflict
    conflict_root: str = WorkspaceSpec.conflict_root
    lock_ttl: float = WorkspaceSpec.lock_ttl
    memories: int = WorkspaceSpec.memories

    @field_validator("*")
    @classmethod
    def _ask_workspace_spec(cls, value: Any, info: ValidationInfo) -> Any:
        fields: dict[str, Any] = {"name": "any", str(info.field_name): value}
        WorkspaceSpec(**fields)
        return value

    def spec(self, folder: Path) -> WorkspaceSpec:
        """Without a name it is the folder's own, which no other folder of that name shares."""
        folder = folder.resolve()
        words = "-".join(re.findall(r"[a-z0-9]+", folder.name.lower()))[:50] or "team"
        name = self.name or f"{words}-{hashlib.sha256(os.fsencode(folder)).hexdigest()[:6]}"
        return WorkspaceSpec(name, files=folder, **self.model_dump(exclude={"name"}))


class Team(Table):
    providers: list[Annotated[str, AfterValidator(_provider)]] = Field(["bubblewrap"], min_length=1)
    context: dict[
        Annotated[str, AfterValidator(_context_key)], Annotated[Any, AfterValidator(_as_json)]
    ] = {}
    agents: dict[Annotated[str, AfterValidator(_agent_name)], Agent] = Field(min_length=1)
    subagents: dict[Annotated[str, AfterValidator(_type_name)], Subagent] = {}
    profiles: Annotated[str, AfterValidator(_profiles)] | None = None
    jobs: list[Job] = []
    on_deadlock: Literal["warn", "fail"] = "warn"
    limits: Limits = Limits()
    workspace: Workspace | None = None

    def specs(self, folder: Path | None = None) -> list[AgentSpec]:
        """The agents, each to start in a private copy of `folder`, or else from the workspace."""
        folder = None if self.workspace else folder
        return [
            AgentSpec(name, files=folder, **agent.given()) for name, agent in self.agents.items()
        ]

    def subagent_types(self) -> dict[str, SubagentType]:
        return {name: SubagentType(**kind.given()) for name, kind in self.subagents.items()}

    def job_specs(self) -> list[JobSpec]:
        return [JobSpec(**dict(job)) for job in self.jobs]

    def contradictions(self) -> Iterator[tuple[KeyPath, str]]:
        """What is wrong with the team as a whole, though each of its values is valid."""
        for fault in faults(self.job_specs()):
            yield ("jobs", *fault.place), fault.why
        if all(agent.daemon for agent in self.agents.values()):
            yield ("agents",), "every agent is a daemon, so the run would end at once"
        if self.workspace and self.workspace.consistency == "exclusive-lock":
            for name in (name for name, agent in self.agents.items() if agent.daemon):
                yield (
                    ("agents", name, "daemon"),
                    "under exclusive-lock it would keep all others out",
                )
        size = sum(agent.replicas or 1 for agent in self.agents.values())
        if size > (most := self.limits.max_agents or MAX_AGENTS):
            place = ("limits", "max_agents") if self.limits.max_agents else ("agents",)
            yield place, f"the team has {size} agents, and the limit is {most}"
            return
        taken: set[str] = set()
        for spec in self.specs():
            if twice := taken.intersection(members(spec)):
                yield ("agents", spec.name), f"two agents would be named {min(twice)!r}"
            taken.update(members(spec))

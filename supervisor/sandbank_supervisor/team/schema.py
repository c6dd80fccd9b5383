"""The tables and keys of a team file. docs/team-file.md describes them for users.

Validation needs the file's folder as its context. The rules on an agent's values are those of
`AgentSpec`, and on a job's those of `JobSpec`: they are asked key by key, so that a refusal has a
place in the file.
"""

import json
import os
import re
from collections.abc import Iterator
from datetime import date, time
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from sandbank_relay.limits import AGENTS as MAX_AGENTS

from ..sandboxes import check_provider_name
from ..session.plan import JobSpec, faults
from ..session.spec import AgentSpec, members
from .locate import KeyPath

_VARIABLE = re.compile(r"\$\{(?P<name>\w+)(?::-(?P<default>[^}]*))?\}")


def _provider(name: str) -> str:
    check_provider_name(name.lower())
    return name.lower()


def _check_agent(**fields: Any) -> None:
    fields = {"name": "agent", "command": "true", **fields}
    try:
        AgentSpec(**fields)
    except ValueError as error:
        raise ValueError(str(error).removeprefix(f"agent {fields['name']!r}: ")) from None


def _agent_name(name: str) -> str:
    _check_agent(name=name)
    return name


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


class CommandAgent(Table):
    command: str
    replicas: int | None = None
    restarts: int = 0
    timeout: float | None = None
    daemon: bool = False
    max_messages: int | None = None
    env: dict[str, str] = {}
    pass_env: list[str] = []
    mounts: list[Annotated[str, AfterValidator(_mount)]] = []
    setup: str | None = None
    network: bool | None = None

    @field_validator("mounts")
    @classmethod
    def _drop_empty(cls, mounts: list[str]) -> list[str]:
        return [path for path in mounts if path]

    @field_validator("*")
    @classmethod
    def _ask_agent_spec(cls, value: Any, info: ValidationInfo) -> Any:
        _check_agent(**{str(info.field_name): value})
        return value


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
    max_agents: int = Field(default=MAX_AGENTS, ge=1, le=MAX_AGENTS)


class Team(Table):
    providers: list[Annotated[str, AfterValidator(_provider)]] = Field(["bubblewrap"], min_length=1)
    context: dict[
        Annotated[str, AfterValidator(_context_key)], Annotated[Any, AfterValidator(_as_json)]
    ] = {}
    agents: dict[Annotated[str, AfterValidator(_agent_name)], CommandAgent] = Field(min_length=1)
    jobs: list[Job] = []
    on_deadlock: Literal["warn", "fail"] = "warn"
    limits: Limits = Limits()

    def specs(self, folder: Path | None = None) -> list[AgentSpec]:
        """The agents, each to start in a private copy of `folder`."""
        return [
            AgentSpec(name, files=folder, **agent.model_dump())
            for name, agent in self.agents.items()
        ]

    def job_specs(self) -> list[JobSpec]:
        return [JobSpec(**dict(job)) for job in self.jobs]

    def contradictions(self) -> Iterator[tuple[KeyPath, str]]:
        """What is wrong with the team as a whole, though each of its values is valid."""
        for fault in faults(self.job_specs()):
            yield ("jobs", *fault.place), fault.why
        if all(agent.daemon for agent in self.agents.values()):
            yield ("agents",), "every agent is a daemon, so the run would end at once"
        size = sum(agent.replicas or 1 for agent in self.agents.values())
        if size > self.limits.max_agents:
            place = ("limits", "max_agents") if self.limits.model_fields_set else ("agents",)
            yield place, f"the team has {size} agents, and the limit is {self.limits.max_agents}"
            return
        taken: set[str] = set()
        for spec in self.specs():
            if twice := taken.intersection(members(spec)):
                yield ("agents", spec.name), f"two agents would be named {min(twice)!r}"
            taken.update(members(spec))

"""The records that calls return. Import this module late, as `dataclasses` is slow to load."""

from __future__ import annotations

import re
from dataclasses import dataclass, fields
from typing import Any, TypeVar


@dataclass(frozen=True)
class Completion:
    """How an agent ended. `reason` is None if the agent gave itself this result."""

    name: str
    status: str
    summary: str
    result: Any
    timestamp: str
    reason: str | None = None


@dataclass(frozen=True)
class AgentInfo:
    """A registered agent. `state` is running or completed; `pending` counts its inbox."""

    name: str
    sandbox_id: str
    parent: str | None
    state: str
    status: str | None
    summary: str | None
    online: bool
    last_seen: str | None
    pending: int


@dataclass(frozen=True)
class Change:
    """The latest state of a context key."""

    key: str
    value: Any
    version: int
    changed_by: str | None
    deleted: bool


@dataclass(frozen=True)
class JobInfo:
    """A job on the board. `state` is blocked, ready, claimed, success, failure or cancelled."""

    id: str
    title: str
    payload: Any
    after: list[str]
    state: str
    attempt: int
    max_attempts: int
    holder: str | None
    result: Any


Record = TypeVar("Record", Completion, AgentInfo, Change, JobInfo)


def from_wire(kind: type[Record], wire: dict[str, Any]) -> Record:
    """Reads `lastSeen` into `last_seen`, and ignores fields that a newer relay has added."""
    values: dict[str, Any] = {re.sub("(?=[A-Z])", "_", key).lower(): wire[key] for key in wire}
    arguments: list[Any] = [values.get(field.name) for field in fields(kind)]
    return kind(*arguments)

"""Starts agents in sandboxes, and sees each of them to exactly one result.

Names load on first use, so that the command line does not pay for a relay it may not start.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .agents.claude.run import RunResult, run_agent
    from .errors import SessionEnded, SupervisorError, TaskRefused
    from .session.activity import Activity
    from .session.agent import Agent
    from .session.budget import Usage
    from .session.delegation import TaskResult
    from .session.link import DeadLetter
    from .session.plan import JobSpec
    from .session.session import Session
    from .session.spec import AgentSpec
    from .session.subagents import SubagentType
    from .session.workspace_spec import WorkspaceSpec

__all__ = [
    "Activity",
    "Agent",
    "AgentSpec",
    "DeadLetter",
    "JobSpec",
    "RunResult",
    "Session",
    "SessionEnded",
    "SubagentType",
    "SupervisorError",
    "TaskRefused",
    "TaskResult",
    "Usage",
    "WorkspaceSpec",
    "run_agent",
]

_MODULES = {
    "Activity": ".session.activity",
    "Agent": ".session.agent",
    "AgentSpec": ".session.spec",
    "DeadLetter": ".session.link",
    "JobSpec": ".session.plan",
    "RunResult": ".agents.claude.run",
    "Session": ".session.session",
    "SessionEnded": ".errors",
    "SubagentType": ".session.subagents",
    "SupervisorError": ".errors",
    "TaskRefused": ".errors",
    "TaskResult": ".session.delegation",
    "Usage": ".session.budget",
    "WorkspaceSpec": ".session.workspace_spec",
    "run_agent": ".agents.claude.run",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__

"""Starts agents in sandboxes, and makes sure that each agent ends with exactly one result.

Names load on first use, so that the command line does not pay for a relay it may not start.
"""

from typing import TYPE_CHECKING

from .lazy import lazy_names

if TYPE_CHECKING:
    from .errors import PrepareFailed, SessionEnded, SupervisorError, TaskRefused
    from .events import Activity
    from .session.agent import Agent
    from .session.link import UnreadMessage
    from .session.run_agent import RunResult, run_agent
    from .session.session import Session
    from .specs.agent import AgentSpec
    from .specs.budget import Usage
    from .specs.jobs import JobSpec
    from .specs.prepare import PrepareSpec
    from .specs.services import ServiceSpec
    from .specs.session import WorkspaceSpec
    from .specs.subagents import SubagentType
    from .specs.task import TaskResult

__all__ = [
    "Activity",
    "Agent",
    "AgentSpec",
    "JobSpec",
    "PrepareFailed",
    "PrepareSpec",
    "RunResult",
    "ServiceSpec",
    "Session",
    "SessionEnded",
    "SubagentType",
    "SupervisorError",
    "TaskRefused",
    "TaskResult",
    "UnreadMessage",
    "Usage",
    "WorkspaceSpec",
    "run_agent",
]

__getattr__ = lazy_names(
    __name__,
    {
        "Activity": ".events",
        "Agent": ".session.agent",
        "AgentSpec": ".specs.agent",
        "JobSpec": ".specs.jobs",
        "PrepareFailed": ".errors",
        "PrepareSpec": ".specs.prepare",
        "RunResult": ".session.run_agent",
        "ServiceSpec": ".specs.services",
        "Session": ".session.session",
        "SessionEnded": ".errors",
        "SubagentType": ".specs.subagents",
        "SupervisorError": ".errors",
        "TaskRefused": ".errors",
        "TaskResult": ".specs.task",
        "UnreadMessage": ".session.link",
        "Usage": ".specs.budget",
        "WorkspaceSpec": ".specs.session",
        "run_agent": ".session.run_agent",
    },
)


def __dir__() -> list[str]:
    return __all__

"""The rules of the protocol, each written once for every store and transport."""

from . import (
    agents,
    completions,
    context,
    deadlocks,
    discovery,
    events,
    job_attempts,
    jobs,
    kept,
    letters,
    locks,
    messages,
    overview,
    questions,
    sessions,
)
from .table import METHODS

__all__ = [
    "METHODS",
    "agents",
    "completions",
    "context",
    "deadlocks",
    "discovery",
    "events",
    "job_attempts",
    "jobs",
    "kept",
    "letters",
    "locks",
    "messages",
    "overview",
    "questions",
    "sessions",
]

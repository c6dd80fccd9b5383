"""The supervisor's exceptions. Sandboxes and the client have their own base classes."""

from collections.abc import Sequence


def listed(names: Sequence[str], limit: int = 10) -> str:
    """The first `limit` names for a message, followed by the number of the others."""
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


class SupervisorError(Exception):
    """A request that the supervisor refuses, such as a name in use or one agent too many."""


class SessionEnded(SupervisorError):
    """The session closed, before the call or while it waited."""


class BudgetExhausted(SupervisorError):
    """The session's agents have used up its tokens or its money."""


class TaskRefused(SupervisorError):
    """A Task did not start, because a limit was reached or the request is not allowed."""


class PrepareFailed(SupervisorError):
    """The command of `prepare` did not succeed, so the agents that need it were not started."""

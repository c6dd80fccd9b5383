"""A session's events as types: what the relay records, and what the supervisor adds to them."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, ClassVar, Literal

from msgspec import Struct, structs


class Event(Struct, frozen=True):
    """One entry of the relay's event log. A subclass names the fields of its `data` that we use."""

    raw: dict[str, Any]
    """The event as docs/reference/protocol.md describes it."""

    @property
    def agent(self) -> str:
        return str(self.raw["agent"])


class Gap(Event, frozen=True):
    """Stands for events that the relay had trimmed before they were read."""


class AgentRegistered(Event, frozen=True):
    parent: str | None


class AgentCompleted(Event, frozen=True):
    status: str
    summary: str


class AgentProposed(Event, frozen=True):
    pass


class AgentUnregistered(Event, frozen=True):
    pass


class MessageSent(Event, frozen=True):
    id: str
    to: str | None
    type: str
    payload: Any
    priority: str
    ask: bool | None


class MessageReplied(Event, frozen=True):
    id: str


class MessagesDelivered(Event, frozen=True):
    ids: list[str]


class MessagesAcknowledged(Event, frozen=True):
    ids: list[str]


class ContextChanged(Event, frozen=True):
    key: str
    value: Any
    deleted: bool


class JobClaimed(Event, frozen=True):
    id: str


class ActivityEmitted(Event, frozen=True):
    type: str
    data: Any


class SessionReopened(Event, frozen=True):
    pass


class SessionClosed(Event, frozen=True):
    pass


_KINDS: dict[str, type[Event]] = {
    "agent.registered": AgentRegistered,
    "agent.completed": AgentCompleted,
    "agent.proposed": AgentProposed,
    "agent.unregistered": AgentUnregistered,
    "message.sent": MessageSent,
    "message.replied": MessageReplied,
    "message.delivered": MessagesDelivered,
    "message.acked": MessagesAcknowledged,
    "context.changed": ContextChanged,
    "job.claimed": JobClaimed,
    "activity": ActivityEmitted,
    "session.reopened": SessionReopened,
    "session.closed": SessionClosed,
}


def events_of(page: dict[str, Any], after: int) -> list[Event]:
    """The events that follow the cursor `after` in a result of `events.read`."""
    events: list[Event] = []
    if page.get("gap"):
        nothing = dict.fromkeys(("seq", "timestamp", "agent"))
        events.append(Gap({**nothing, "kind": "gap", "data": {"after": after}}))
    for raw in page["events"]:
        if raw["seq"] > after:
            kind = _KINDS.get(raw["kind"], Event)
            events.append(kind(raw, *map(raw["data"].get, kind.__struct_fields__[1:])))
    return events


def timestamp(moment: datetime) -> str:
    """A moment in the form that the relay uses."""
    return moment.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


@dataclass(frozen=True)
class Activity:
    """An `activity` event: a tool call, a decision, usage, or whatever an agent emits itself."""

    agent: str
    type: str
    data: Any
    timestamp: str


class Report(Struct, frozen=True):
    """The data of an activity that the supervisor emits. See docs/reference/agents.md."""

    type: ClassVar[str]

    def as_data(self) -> dict[str, Any]:
        """The fields by name. An optional field is left out while it is None."""
        return {
            field.name: value
            for field in structs.fields(self)
            if (value := getattr(self, field.name)) is not None or field.required
        }


class Prompt(Report, frozen=True):
    type = "prompt"
    text: str


class Text(Report, frozen=True):
    type = "text"
    text: str


class UsageCharged(Report, frozen=True):
    type = "usage"
    input_tokens: int
    output_tokens: int
    cost: float | None
    cached_tokens: int = 0


class EarlierUsage(UsageCharged, frozen=True):
    """What an agent had used before it was registered again. It has been charged already."""

    type = "earlier-usage"


class NetworkRefusal(Report, frozen=True):
    """The gateway has refused a request from the agent's sandbox."""

    type = "network-refusal"
    host: str
    port: int
    reason: str


class Retry(Report, frozen=True):
    type = "retry"
    attempt: int
    reason: str | None = None


class Todos(Report, frozen=True):
    type = "todos"
    todos: Any


class ToolCall(Report, frozen=True):
    type = "tool-call"
    call: str
    name: str
    args: Any


class ToolOutcome(Report, frozen=True):
    """What became of a `ToolCall` at one of its three stages."""

    call: str
    name: str
    outcome: Literal["approved", "allowed", "refused", "ok", "failed", "unknown", "cancelled"]
    reason: str | None = None
    duration_ms: int | None = None


class ToolApproval(ToolOutcome, frozen=True):
    type = "tool-approval"


class ToolDecision(ToolOutcome, frozen=True):
    type = "tool-decision"


class ToolResult(ToolOutcome, frozen=True):
    """For a command that failed, it also has the exit status and the end of the output."""

    type = "tool-result"
    exit_code: int | None = None
    output: str | None = None


class CheckRan(Report, frozen=True):
    type = "check"
    command: str
    passed: bool
    output: str | None = None


class Metrics(Report, frozen=True):
    """The totals of one run of a coding agent."""

    type = "metrics"
    session_id: str | None
    total_tokens: int
    input_tokens: int
    output_tokens: int
    cost_usd: float | None
    duration_ms: int
    tool_calls: int
    permission_denials: int
    terminal_reason: str


class PrepareStarted(Report, frozen=True):
    type = "prepare-start"
    provider: str
    log: str


class PrepareEnded(Report, frozen=True):
    """The dependencies are ready. `paths` has the first of what the command made."""

    type = "prepare-done"
    provider: str
    paths: list[str]
    cached: bool


class TaskStarted(Report, frozen=True):
    type = "start"
    parent: str | None


class TaskDone(Report, frozen=True):
    type = "done"
    status: str
    error: str | None


class TaskComplete(TaskDone, frozen=True):
    type = "complete"
    messages: str | None
    """The path of the sub-agent's conversation."""


CANCEL_SESSION = "session.cancel"
"""The type of the activity by which an operator tells the supervisor to end the run."""
CANCELLED_BY_OPERATOR = "cancelled by an operator"

"""`sandbank agents`."""

from typing import TYPE_CHECKING

from ...events import ActivityEmitted, ContextChanged, JobClaimed, MessageSent, ToolCall
from ..terminal import complain
from .common import AsJson, OptionalSession, Relay, found
from .output import brief, json_text, print_json, print_table

if TYPE_CHECKING:
    from .team import Member

_WANTED = {"mail": "mail", "job": "a job"}


def agents(session: OptionalSession = None, as_json: AsJson = False, relay: Relay = None) -> None:
    """List a session's agents.

    Each has its state, inbox and cost, and what it did last, waits for or ended with.
    """
    from .team import Team

    with found(session, relay) as place, place.opened() as opened:
        team = Team(opened)
        if as_json:
            for _, member in team.as_tree():
                print_json(_as_object(member))
        else:
            titles = ("AGENT", "STATE", "INBOX", "TOKENS", "COST", "DETAIL")
            print_table(titles, (_as_row(*each) for each in team.as_tree()), "No agents.")
        if team.partial:
            complain("The relay has trimmed older events, so usage and results may be missing.")


def _as_object(member: "Member") -> dict[str, object]:
    return {
        "name": member.name,
        "parent": member.parent,
        "state": member.state,
        "status": member.status,
        "summary": member.summary,
        "pending": member.pending,
        "waitingFor": member.waiting_for,
        "deadlocked": member.condition in ("deadlocked", "stalled"),
        "condition": member.condition,
        "latest": member.latest and member.latest.raw,
        "tokens": member.usage.tokens,
        "cost": member.usage.cost,
    }


def _as_row(depth: int, member: "Member") -> tuple[object, ...]:
    from ..progress import cost_of

    return (
        "  " * depth + member.name,
        brief(member.status or member.condition or member.state),
        member.pending,
        f"{member.usage.tokens:,}" if member.usage.tokens else "",
        cost_of(member.usage),
        brief(_detail(member).partition("\n")[0]),
    )


def _detail(member: "Member") -> str:
    if member.state == "completed":
        return member.summary or ""
    if member.waiting_for and member.condition != "running":
        waits = (
            f"{wait['agent']} ({wait['kind']})" if wait["agent"] else _WANTED[wait["kind"]]
            for wait in member.waiting_for
        )
        return f"waits for {', '.join(waits)}"
    match event := member.latest:
        case MessageSent():
            return f"sent {event.type} to {event.to or 'everyone'}"
        case ContextChanged():
            return f"changed {event.key}"
        case JobClaimed():
            return f"claimed job {event.id}"
        case ActivityEmitted(type=ToolCall.type, data={"name": tool, "args": args}):
            return f"{tool} {json_text(args)}"
        case ActivityEmitted():
            return f"{event.type} {json_text(event.data)}"
    return ""

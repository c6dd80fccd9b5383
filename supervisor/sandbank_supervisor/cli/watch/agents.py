"""`sandbank agents`."""

from typing import TYPE_CHECKING

from ..terminal import complain
from .common import AsJson, OptionalSession, Relay, found
from .output import brief, print_json, print_table

if TYPE_CHECKING:
    from .team import Member


def agents(session: OptionalSession = None, as_json: AsJson = False, relay: Relay = None) -> None:
    """List a session's agents.

    Each has its state, inbox and cost, and what it waits for or how it ended.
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
        "tokens": member.usage.tokens,
        "cost": member.usage.cost,
    }


def _as_row(depth: int, member: "Member") -> tuple[object, ...]:
    from ..progress import cost_of

    waits = ", ".join(f"{wait['agent']} ({wait['kind']})" for wait in member.waiting_for)
    return (
        "  " * depth + member.name,
        brief(member.status or member.state),
        member.pending,
        f"{member.usage.tokens:,}",
        cost_of(member.usage),
        brief(f"waits for {waits}" if waits else (member.summary or "").partition("\n")[0]),
    )

"""`sandbank agents`."""

from typing import TYPE_CHECKING

from ..terminal import complain
from .common import AsJson, OptionalSession, Relay, found
from .output import brief, print_json, print_table

if TYPE_CHECKING:
    from .team import Member


def agents(session: OptionalSession = None, as_json: AsJson = False, relay: Relay = None) -> None:
    """List a session's agents.

    Shows each agent's state, unread messages and cost, and its latest activity or result.
    """
    from .team import Team, as_tree

    with found(session, relay) as place, place.opened() as opened:
        team = Team(opened.client)
        if opened.access.is_copy or not place.live:
            team.mark_interrupted()
        tree = as_tree(team.members.values())
        if as_json:
            for _, member in tree:
                print_json(_as_object(member))
        else:
            titles = ("AGENT", "STATE", "INBOX", "TOKENS", "COST", "DETAIL")
            print_table(titles, (_as_row(*each) for each in tree), "No agents.")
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
    from ..display import cost_of

    return (
        "  " * depth + member.name,
        brief(member.status or member.condition or member.state),
        member.pending,
        f"{member.usage.tokens:,}" if member.usage.tokens else "",
        cost_of(member.usage),
        member.detail,
    )

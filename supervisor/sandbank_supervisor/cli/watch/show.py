"""`sandbank sessions`, `agents`, `context` and `console`, which show how sessions stand."""

import sys
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ...errors import SupervisorError
from ..terminal import (
    brief,
    complain,
    json_text,
    local_time,
    print_json_lines,
    print_outcome,
    print_table,
)
from .common import AsJson, OptionalSession, Relay, found, plain_endings

if TYPE_CHECKING:
    from sandbank_agent import Client

    from .places import Place
    from .roster import Member

_CONTEXT_FIELDS = ("key", "version", "changedBy", "value")


def sessions(as_json: AsJson = False, relay: Relay = None) -> None:
    """List the runs and the sessions of local relays, oldest first.

    A run is live, resumable, failed, finished or unstarted. With --json, that word is in
    `runState`. A session on a relay is live, ended, or interrupted if its supervisor has died.
    """
    from .places import all_places

    with plain_endings():
        places = all_places(relay)
        if as_json:
            print_json_lines(map(_session_object, places))
        else:
            titles = ("SESSION", "STATE", "STARTED", "AGENTS", "WHERE")
            rows = ((p.id, p.state, local_time(p.started), p.agents, p.where) for p in places)
            print_table(titles, rows, "No sessions. `sandbank run` starts one.")


def _session_object(place: "Place") -> dict[str, object]:
    return {
        "sessionId": place.id,
        "state": "live" if place.live else "ended",
        "runState": place.state if place.run else None,
        "started": place.started.isoformat(),
        "agents": place.agents,
        "where": place.where,
    }


def agents(session: OptionalSession = None, as_json: AsJson = False, relay: Relay = None) -> None:
    """List a session's agents, with sub-agents below their parent.

    Shows each agent's state, unread messages, own tokens and cost, and its latest activity, wait
    or result. Agents that wait for each other are shown as deadlocked. If every agent waits and
    nothing is on its way, they are all shown as stalled.
    """
    from ..display import as_tree
    from .roster import Roster

    with found(session, relay) as place, place.opened() as (client, access):
        roster = Roster(client)
        if access.is_copy or not place.live:
            roster.mark_interrupted()
        tree = as_tree(roster.members.values())
        if as_json:
            print_json_lines(_agent_object(member) for _, member in tree)
        else:
            titles = ("AGENT", "STATE", "INBOX", "TOKENS", "COST", "DETAIL")
            print_table(titles, (_agent_row(*each) for each in tree), "No agents.")
        if roster.has_gap:
            complain("The relay has removed older events, so usage and results may be missing.")


def _agent_object(member: "Member") -> dict[str, object]:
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


def _agent_row(depth: int, member: "Member") -> tuple[object, ...]:
    from ..display import cost_of

    return (
        "  " * depth + member.name,
        brief(member.shown_state),
        member.pending,
        f"{member.usage.tokens:,}" if member.usage.tokens else "",
        cost_of(member.usage),
        member.detail,
    )


def context(
    session: OptionalSession = None,
    key: Annotated[
        str | None, typer.Argument(metavar="KEY", help="Print this key's whole value.")
    ] = None,
    as_json: AsJson = False,
    relay: Relay = None,
) -> None:
    """List a session's shared context, and who last changed each key."""
    with found(session, relay) as place, place.opened() as (client, _):
        entries = _entries(client, key)
        if key is not None:
            if key not in entries:
                raise SupervisorError(f"There is no key {key!r}. Leave out KEY to list all keys.")
            print_outcome(as_json, entries[key], json_text(entries[key]["value"]))
        elif as_json:
            print_json_lines(entries.values())
        else:
            rows = (
                (e["key"], e["version"], e["changedBy"], brief(json_text(e["value"])))
                for e in entries.values()
            )
            print_table(("KEY", "VERSION", "BY", "VALUE"), rows, "The context is empty.")


def _entries(client: "Client", prefix: str | None) -> dict[str, dict[str, Any]]:
    """Returns the entries by key. Stops once it has every key, because changes may never end."""
    entries: dict[str, dict[str, Any]] = {}
    after, keys = 0, set(client.call("context.keys", prefix=prefix)["keys"])
    while not keys <= entries.keys():
        page = client.call("context.changes", after=after, prefix=prefix)
        if page.get("reset"):
            entries.clear()
        if not page["changes"]:
            break
        for change in page["changes"]:
            entries[change["key"]] = change
        after = page["cursor"]
    return {
        key: {field: change[field] for field in _CONTEXT_FIELDS}
        for key, change in sorted(entries.items())
        if not change["deleted"]
    }


def console(session: OptionalSession = None, as_json: AsJson = False, relay: Relay = None) -> None:
    """Print the URL of a session's web console.

    If the run has ended, this command serves the console until you press Ctrl-C.
    """
    with found(session, relay) as place, place.opened() as (_, access):
        # Any other token opens every session of a relay, and is never printed.
        is_run_token = access.is_copy or access.ends_with_run
        url = access.console_url(place.id, with_token=is_run_token)
        print_outcome(as_json, {"sessionId": place.id, "url": url}, url)
        sys.stdout.flush()
        if not is_run_token:
            complain("Sign in with the relay's admin or viewer token.")
        if access.is_copy:
            complain("This run has ended, and can only be read. Press Ctrl-C to stop serving it.")
            while True:  # `signal.pause()` would miss a signal that arrives just before it waits.
                time.sleep(0.1)

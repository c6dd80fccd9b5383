"""A session's agents. The relay gives their states, and events add what each did and cost."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from sandbank_agent import Client, SandbankError
from sandbank_relay.limits import AGENTS

from ... import events
from ...events import Event
from ...specs.budget import Usage
from ...waiting import uninterrupted
from ..terminal import brief, json_text
from .access import Access
from .reading import History, read_all

_WANTED = {"mail": "mail", "job": "a job"}
_PAGES_AT_ONCE = 3
_REFRESH_SECONDS = 0.5
_LARGEST_AMOUNT = 1e15
_ACTIONS = (events.ActivityEmitted, events.MessageSent, events.ContextChanged, events.JobClaimed)
_USAGE = (events.UsageCharged.type, events.EarlierUsage.type)
_AFTER_A_CALL = (events.ToolApproval.type, events.ToolDecision.type, events.ToolResult.type)


@dataclass
class Member:
    name: str
    parent: str | None = None
    state: str = "running"
    status: str | None = None
    summary: str | None = None
    pending: int = 0
    waiting_for: list[dict[str, Any]] = field(default_factory=list)
    condition: str | None = None
    """What the relay says of a running agent: running, waiting, deadlocked or stalled."""
    latest: Event | None = None
    """The last thing that the agent did."""
    usage: Usage = field(default_factory=Usage)

    @property
    def shown_state(self) -> str:
        return self.status or self.condition or self.state

    @property
    def detail(self) -> str:
        """One line on what the agent waits for, did last or ended with."""
        return brief(self._whole_detail().partition("\n")[0])

    def _whole_detail(self) -> str:
        if self.state == "completed":
            return self.summary or ""
        if self.waiting_for and self.condition != "running":
            waits = (
                f"{wait['agent']} ({wait['kind']})" if wait["agent"] else _WANTED[wait["kind"]]
                for wait in self.waiting_for
            )
            return f"waits for {', '.join(waits)}"
        match event := self.latest:
            case events.MessageSent():
                return f"sent {event.type} to {event.to or 'everyone'}"
            case events.ContextChanged():
                return f"changed {event.key}"
            case events.JobClaimed():
                return f"claimed job {event.id}"
            case events.ActivityEmitted(
                type=events.ToolCall.type, data={"name": tool, "args": args}
            ):
                return f"{tool} {json_text(args)}"
            case events.ActivityEmitted():
                return f"{event.type} {json_text(event.data)}"
        return ""


class Roster:
    def __init__(self, client: Client) -> None:
        self.members: dict[str, Member] = {}
        self.has_gap = False
        """Whether the relay has removed some events, which the sums therefore lack."""
        self._client, self._history = client, History()
        for event in self._history.so_far(client):
            self._take_in(event)
        self._add_departed(client)
        self._add_registered(client)

    def mark_interrupted(self) -> None:
        """Call this if the session's supervisor has ended, because then no agent is running."""
        for member in self.members.values():
            if member.state == "running":
                member.state, member.waiting_for, member.condition = "interrupted", [], None

    def refresh(self) -> None:
        """Reads what has happened since the last call, up to `_PAGES_AT_ONCE` pages of events.

        If the session has had very many agents, the oldest that have ended are forgotten.
        """
        for _ in range(_PAGES_AT_ONCE):
            for event in (page := self._history.page(self._client)):
                self._take_in(event)
            if not page:
                break
        self._add_registered(self._client)
        surplus = len(self.members) - AGENTS
        ended = (name for name, each in self.members.items() if each.state == "completed")
        for name in list(islice(ended, max(0, surplus))):
            del self.members[name]

    def _member(self, name: str) -> Member:
        return self.members.setdefault(name, Member(name))

    def _take_in(self, event: Event) -> None:
        name = event.agent
        match event:
            case events.Gap():
                self.has_gap = True
            case events.AgentRegistered():
                self.members[name] = Member(name, event.parent)
            case events.AgentCompleted():
                member = self._member(name)
                member.state, member.status = "completed", event.status
                member.summary = event.summary
            case events.AgentUnregistered():
                self._member(name).state = "completed"
            case events.ActivityEmitted() if event.type in _USAGE and name != "orchestrator":
                self._member(name).usage += _usage(event.data)
            case events.ActivityEmitted() if event.type in _AFTER_A_CALL:
                pass
            case _ if isinstance(event, _ACTIONS) and name in self.members:
                self.members[name].latest = event

    def _add_departed(self, client: Client) -> None:
        """Adds the agents that were unregistered, whose events the relay may have removed."""
        rows = read_all(client, "session.departed", "agents", key="name")
        for row in sorted(rows, key=lambda row: row["registered"]):
            member = self._member(row["name"])
            member.parent, member.state = row["parent"] or member.parent, "completed"
            member.status, member.summary = row["status"], row["summary"]

    def _add_registered(self, client: Client) -> None:
        listing = client.call("session.agents")
        stuck = defaultdict[str, list[dict[str, Any]]](list)
        for deadlock in listing["deadlocks"]:
            for wait in deadlock["waits"]:
                stuck[wait.pop("waiter")].append(wait)
        for row in listing["agents"]:
            member = self._member(row["name"])
            member.parent, member.state = row["parent"], row["state"]
            member.status, member.summary = row["status"], row["summary"]
            member.pending, member.condition = row["pending"], row["condition"]
            is_stalled = member.condition == "stalled"
            member.waiting_for = stuck[member.name] if is_stalled else row["waitingFor"]


async def follow(access: Access, session_id: str, members: dict[str, Member]) -> None:
    """Keeps `members` up to date until it is cancelled, and outlasts outages of the relay."""
    with access.client(session_id, retry_for=0) as client:
        roster = None
        while True:
            with suppress(SandbankError):
                if roster is None:
                    roster = await uninterrupted(asyncio.to_thread(Roster, client))
                else:
                    await uninterrupted(asyncio.to_thread(roster.refresh))
                members.clear()
                members.update((name, replace(each)) for name, each in roster.members.items())
            await asyncio.sleep(_REFRESH_SECONDS)


def _usage(data: object) -> Usage:
    """Reads the data of a `usage` activity. Any agent can emit one, so nothing in it is trusted."""
    amounts = {
        key: value
        for key, value in (data.items() if isinstance(data, dict) else ())
        if type(value) in (int, float) and 0 <= value < _LARGEST_AMOUNT
    }
    read, written = (int(amounts.get(key, 0)) for key in ("input_tokens", "output_tokens"))
    return Usage(read, written, amounts.get("cost"))

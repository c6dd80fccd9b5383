"""`sandbank tail`."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Annotated

import typer

from sandbank_agent import Unauthorized, Unavailable

from ...events import (
    ActivityEmitted,
    ContextChanged,
    Event,
    Gap,
    MessageSent,
    SessionClosed,
    SessionReopened,
    ToolResult,
)
from ..terminal import ascii_json, brief, complain, escaped, json_text
from .common import AsJson, Follow, OptionalSession, Relay, found, rest
from .reading import History, clock

if TYPE_CHECKING:
    from sandbank_agent import Client

    from .places import Place

_REST = 0.25
"""Seconds between two pages while following. This limits the load on the relay."""
_WAIT = 2.0
_OUTPUT = 400
"""Characters from the end of a failed command's output. `--json` has more."""


def tail(
    session: OptionalSession = None,
    follow: Follow = False,
    agent: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Show only what this agent did or was sent."),
    ] = None,
    kind: Annotated[
        list[str] | None,
        typer.Option(
            "--kind",
            metavar="KIND",
            help="Show only events of this kind (message.sent) or group (message).",
        ),
    ] = None,
    type: Annotated[
        list[str] | None,
        typer.Option(
            "--type", metavar="TYPE", help="Show only messages and activities of this type."
        ),
    ] = None,
    new: Annotated[
        bool, typer.Option("--new", help="Skip past events, and follow new ones.")
    ] = False,
    as_json: AsJson = False,
    relay: Relay = None,
) -> None:
    """Print a session's events, one per line.

    Repeat a filter to allow several values, and use * as a wildcard. If you use different
    filters, an event must match all of them.
    """
    wanted = _Filter(agent or [], kind or [], type or [])
    with found(session, relay) as place:
        event = None
        for event in filter(wanted.admits, _events(place, follow or new, new)):
            if as_json:
                print(ascii_json(event.raw))
            else:
                print(escaped(_line(event)))
        if event is None and (agent or kind or type):
            complain("No event matches these filters.")


def _events(place: "Place", follow: bool, new: bool) -> Iterator[Event]:
    """Yields the events, and opens the session again if the connection is lost.

    When a run ends, its token and its relay end too. The last events then come from its store.
    """
    history, has_read, is_lost = History(), False, False
    while True:
        access = None
        try:
            with place.opened() as (client, access):
                if new and not has_read:
                    history.cursor = clock(client)
                is_closed = not place.live
                for event in history.so_far(client):
                    has_read = True
                    if isinstance(event, SessionClosed | SessionReopened) and place.live:
                        is_closed = isinstance(event, SessionClosed)
                    yield event
                if is_lost:
                    complain("The relay is back.")
                has_read, is_lost = True, False
                if follow and not (is_closed or access.is_copy):
                    yield from _until_closed(history, client)
                return
        except Unauthorized:
            if not (access and access.ends_with_run):
                raise
        except Unavailable as error:
            if not ((follow and has_read) or (access and access.ends_with_run)):
                raise
            if not is_lost and not (place.run and not place.run.live):
                complain(f"Waiting for the relay: {error}")
                is_lost = True
            rest(_REST)


def _until_closed(history: History, client: "Client") -> Iterator[Event]:
    while True:
        rest(_REST)
        for event in (page := history.page(client, _WAIT)):
            yield event
            if isinstance(event, SessionClosed):
                return
        if not page and client.call("session.overview")["state"] == "interrupted":
            complain("The session's supervisor has died, so there is nothing more to follow.")
            return


@dataclass(frozen=True)
class _Filter:
    agents: list[str]
    kinds: list[str]
    types: list[str]

    def admits(self, event: Event) -> bool:
        """A gap always passes, because the missing events may have matched."""
        kind, data = event.raw["kind"], event.raw["data"]
        is_broadcast = isinstance(event, MessageSent) and event.to is None
        return isinstance(event, Gap) or (
            (is_broadcast or _matches(self.agents, event.agent, data.get("to")))
            and _matches(self.kinds, kind, kind.partition(".")[0])
            and _matches(self.types, data.get("type"))
        )


def _matches(patterns: list[str], *texts: str | None) -> bool:
    return not patterns or any(
        text == pattern or fnmatchcase(text, pattern)
        for text in filter(None, texts)
        for pattern in patterns
    )


def _line(event: Event) -> str:
    if isinstance(event, Gap):
        return "--- gap: the relay has removed events here ---"
    time = f"{datetime.fromisoformat(event.raw['timestamp']).astimezone():%H:%M:%S.%f}"[:-3]
    return f"{time}  {event.raw['kind']:<18}  {event.agent}  {_details(event)}".rstrip()


def _details(event: Event) -> str:
    match event:
        case MessageSent():
            head = f"-> {event.to or 'everyone'}  #{event.id} {event.type}"
            return f"{head} {brief(json_text(event.payload))}"
        case ContextChanged():
            value = "deleted" if event.deleted else f"= {brief(json_text(event.value))}"
            return f"{event.key} {value}"
        case ActivityEmitted(
            type=ToolResult.type, data={"exit_code": code, "name": name, "output": str(output)}
        ):
            end = output if len(output) <= _OUTPUT else f"…{output[-_OUTPUT:]}"
            return (
                f"{event.type} {brief(str(name))} failed, exit {brief(str(code))}: {json_text(end)}"
            )
        case ActivityEmitted():
            return f"{event.type} {brief(json_text(event.data))}"
    shown = {key: value for key, value in event.raw["data"].items() if value is not None}
    return " ".join(f"{key}={brief(json_text(value))}" for key, value in shown.items())

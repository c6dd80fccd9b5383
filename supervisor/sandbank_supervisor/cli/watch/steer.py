"""`sandbank send` and `sandbank cancel`."""

import time
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from sandbank_agent import SessionClosed, Unauthorized, Unavailable

from ...errors import SupervisorError
from ...events import CANCEL_SESSION, CANCELLED_BY_OPERATOR
from ..terminal import print_outcome
from .common import AsJson, Relay, SessionId, changing, found

if TYPE_CHECKING:
    from sandbank_agent import Client

    from ...runs import Run
    from .places import Place

_SECONDS_TO_END = 60


def send(
    session: SessionId,
    to: Annotated[str, typer.Argument(metavar="TO", help="The agent that gets the message.")],
    type: Annotated[
        str, typer.Argument(metavar="TYPE", help="A label for the kind of message, such as hint.")
    ],
    payload: Annotated[
        str | None,
        typer.Argument(
            metavar="PAYLOAD",
            help="Sent as JSON if it is valid JSON, and as text otherwise. "
            "Use - to read standard input.",
        ),
    ] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Send PAYLOAD as text, even if it is valid JSON.")
    ] = False,
    steer: Annotated[
        bool, typer.Option("--steer", help="Deliver the message ahead of normal messages.")
    ] = False,
    as_json: AsJson = False,
    relay: Relay = None,
) -> None:
    """Send an agent a message, as the orchestrator."""
    from sandbank_agent.cli import read_value

    with found(session, relay) as place, changing(place) as client:
        value = read_value(payload, raw)
        id = client.send(to, type, value, priority="steer" if steer else "normal")
        print_outcome(as_json, {"id": id}, f"Sent message {id} to {to}.")


def cancel(
    session: SessionId,
    agent: Annotated[
        str | None,
        typer.Argument(metavar="AGENT", help="The agent to cancel.", show_default="the whole run"),
    ] = None,
    as_json: AsJson = False,
    relay: Relay = None,
) -> None:
    """Cancel one agent, or the whole run.

    Cancelling an agent immediately ends its sandbox and its sub-agents too.
    """
    with found(session, relay) as place, changing(place) as client:
        if agent is not None:
            status = _cancel_agent(place, client, agent)
            said = "is cancelled" if status == "cancelled" else f"had already ended: {status}"
            print_outcome(as_json, {"agent": agent, "status": status}, f"Agent {agent} {said}.")
            return
        if place.run:
            _cancel_run(client, place.run)
        else:
            _cancel_session(client)
        outcome = {"sessionId": place.id, "status": "cancelled"}
        print_outcome(as_json, outcome, f"Session {place.id} is cancelled.")


def _cancel_agent(place: "Place", client: "Client", name: str) -> str:
    """Returns the agent's final status. The relay keeps the first result that it is given."""
    agents = {agent.name: agent for agent in client.agents()}
    if name not in agents:
        known = ", ".join(agents) or "none"
        raise SupervisorError(f"There is no agent {name!r}. The session's agents are: {known}")
    if status := agents[name].status:
        return status
    try:
        _mark_cancelled(client, name)
        completion = client.call("sandbox.result", name=name)["completion"]
    except (SessionClosed, Unauthorized, Unavailable):  # The run may have ended with this agent.
        with place.opened() as (reader, _):
            if not (completion := reader.call("sandbox.result", name=name)["completion"]):
                raise
    return str(completion["status"])


def _mark_cancelled(client: "Client", name: str) -> None:
    result = {"status": "cancelled", "summary": CANCELLED_BY_OPERATOR, "reason": "cancelled"}
    client.call("sandbox.complete", name=name, **result)


def _cancel_run(client: "Client", run: "Run") -> None:
    """Repeats the request until the run ends, because a busy supervisor can miss an event."""
    deadline, is_open = time.monotonic() + _SECONDS_TO_END, True
    while run.live:
        if time.monotonic() > deadline:
            raise SupervisorError(
                f"Run {run.id} has not ended after {_SECONDS_TO_END} s. Kill the process whose "
                f"id is in {run.folder / 'run.json'}. The run's sandboxes end with that process."
            )
        try:
            if is_open:
                client.call("events.emit", type=CANCEL_SESSION)
        except (SessionClosed, Unauthorized, Unavailable):
            is_open = False
        time.sleep(0.5)


def _cancel_session(client: "Client") -> None:
    """Cancels a session whose supervisor is on another machine, or that has no supervisor."""
    client.call("events.emit", type=CANCEL_SESSION)
    with suppress(SessionClosed, Unauthorized):  # The supervisor has closed the session.
        for agent in client.agents():
            if agent.state == "running":
                _mark_cancelled(client, agent.name)

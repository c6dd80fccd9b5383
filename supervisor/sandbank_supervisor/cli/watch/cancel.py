"""`sandbank cancel`."""

import time
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from ...errors import SupervisorError
from ...events import CANCEL_SESSION, CANCELLED_BY_OPERATOR
from .common import AsJson, Relay, SessionId, changing, found
from .output import report

if TYPE_CHECKING:
    from sandbank_agent import Client

    from ...runs import Run

_SECONDS_TO_END = 60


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
            status = _cancel_agent(client, agent)
            said = "is cancelled" if status == "cancelled" else f"had already ended: {status}"
            report(as_json, {"agent": agent, "status": status}, f"Agent {agent} {said}.")
            return
        if place.run:
            _cancel_run(client, place.run)
        else:
            _cancel_session(client)
        outcome = {"sessionId": place.id, "status": "cancelled"}
        report(as_json, outcome, f"Session {place.id} is cancelled.")


def _cancel_agent(client: "Client", name: str) -> str:
    """The status that stands."""
    states = {agent.name: agent.state for agent in client.agents()}
    if name not in states:
        known = ", ".join(states) or "none"
        raise SupervisorError(f"there is no agent {name!r}; the session has: {known}")
    if states[name] == "completed":
        return client.wait_for(name).status
    client.call(
        "sandbox.complete",
        name=name,
        status="cancelled",
        summary=CANCELLED_BY_OPERATOR,
        reason="cancelled",
    )
    return "cancelled"


def _cancel_run(client: "Client", run: "Run") -> None:
    """Asks again and again, since a supervisor that has fallen behind may miss an event."""
    deadline = time.monotonic() + _SECONDS_TO_END
    is_heard = _ask_supervisor(client)
    while run.live:
        if time.monotonic() > deadline:
            raise SupervisorError(
                f"run {run.id} has not ended after {_SECONDS_TO_END} s. "
                f"Kill the process that {run.folder / 'run.json'} names: its sandboxes end with it"
            )
        time.sleep(0.5)
        is_heard = is_heard and run.live and _ask_supervisor(client)


def _ask_supervisor(client: "Client") -> bool:
    """False once the session is gone."""
    from sandbank_agent import SessionClosed, Unauthorized, Unavailable

    with suppress(SessionClosed, Unauthorized, Unavailable):
        client.call("events.emit", type=CANCEL_SESSION)
        return True
    return False


def _cancel_session(client: "Client") -> None:
    """It may have a supervisor on another machine, which then closes it, or none."""
    from sandbank_agent import SessionClosed, Unauthorized

    client.call("events.emit", type=CANCEL_SESSION)
    with suppress(SessionClosed, Unauthorized):
        for agent in client.agents():
            if agent.state == "running":
                client.call(
                    "sandbox.complete",
                    name=agent.name,
                    status="cancelled",
                    summary=CANCELLED_BY_OPERATOR,
                    reason="cancelled",
                )

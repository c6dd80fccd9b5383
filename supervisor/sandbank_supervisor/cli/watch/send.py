"""`sandbank send`."""

from typing import Annotated

import typer

from .common import AsJson, Relay, SessionId, changing, found
from .output import report


def send(
    session: SessionId,
    to: Annotated[str, typer.Argument(metavar="TO", help="The recipient.")],
    type: Annotated[str, typer.Argument(metavar="TYPE", help="The message's type.")],
    payload: Annotated[
        str | None,
        typer.Argument(
            metavar="PAYLOAD", help="The payload, as JSON or text. Use - to read standard input."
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
        id = client.send(
            to, type, read_value(payload, raw), priority="steer" if steer else "normal"
        )
        report(as_json, {"id": id}, f"Sent message {id} to {to}.")

"""`sandbank dead`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ...errors import SupervisorError
from ..terminal import (
    brief,
    complain,
    counted,
    fail,
    json_text,
    print_json_lines,
    print_outcome,
    print_table,
)
from .common import AsJson, OptionalSession, Relay, SessionId, changing, found
from .reading import PAGE, read_all

if TYPE_CHECKING:
    from sandbank_agent import Client

dead = typer.Typer(
    name="dead",
    help="List or resend dead letters: messages that no agent handled.",
    no_args_is_help=True,
)


@dead.command("list")
def list_letters(
    session: OptionalSession = None, as_json: AsJson = False, relay: Relay = None
) -> None:
    """List a session's dead letters, oldest first.

    A message becomes a dead letter if it expires, fails too often or loses its recipient.
    """
    with found(session, relay) as place, place.opened() as (client, _):
        if as_json:
            print_json_lines(_letters(client))
        else:
            titles = ("ID", "INBOX", "REASON", "FROM", "TYPE", "PAYLOAD")
            print_table(titles, map(_as_row, _letters(client)), "No dead letters.")


@dead.command()
def requeue(
    session: SessionId,
    ids: Annotated[
        list[str] | None, typer.Argument(metavar="ID", help="Ids from `sandbank dead list`.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Requeue every dead letter.")] = False,
    to: Annotated[
        str | None,
        typer.Option(
            metavar="AGENT",
            help="Send the messages to this agent.",
            show_default="the original recipient",
        ),
    ] = None,
    as_json: AsJson = False,
    relay: Relay = None,
) -> None:
    """Send dead letters again.

    If some letters cannot be sent, this sends the rest, names the failures, and exits with 1.
    """
    if everything == bool(ids):
        fail("Give either the letters' ids or --all.", status=2)
    with found(session, relay) as place, changing(place) as client:
        known = dict.fromkeys(letter["id"] for letter in _letters(client))
        chosen = list(dict.fromkeys(ids) if ids else known)
        if unknown := [id for id in chosen if id not in known]:
            raise SupervisorError(
                f"There is no dead letter {unknown[0]!r}, so nothing was requeued. "
                "`sandbank dead list` shows the letters' ids."
            )
        is_complete = True
        for first in range(0, len(chosen), PAGE):
            batch = chosen[first : first + PAGE]
            outcome = client.call("message.requeue", ids=batch, to=to, each=True)
            for id in outcome["requeued"]:
                print_outcome(as_json, {"requeued": id}, f"Requeued letter {id}.")
            for refused in outcome["refused"]:
                complain(f"Letter {refused['id']} was not requeued. {refused['message']}")
                is_complete = False
        if not is_complete:
            raise typer.Exit(1)


@dead.command()
def move(
    session: SessionId,
    agent: Annotated[str, typer.Argument(metavar="AGENT", help="An agent that has ended.")],
    to: Annotated[str, typer.Option(metavar="AGENT", help="The agent that gets the messages.")],
    as_json: AsJson = False,
    relay: Relay = None,
) -> None:
    """Move an ended agent's unread messages to another agent."""
    with found(session, relay) as place, changing(place) as client:
        moved = client.call("message.move", name=agent, to=to)["moved"]
        sentence = f"Moved {counted(moved, 'message')} from {agent} to {to}."
        print_outcome(as_json, {"moved": moved}, sentence)


def _letters(client: "Client") -> Iterator[dict[str, Any]]:
    return read_all(client, "message.dead", "letters", limit=PAGE)


def _as_row(letter: dict[str, Any]) -> tuple[str, ...]:
    message = letter["message"]
    about = (message["from"], message["type"], brief(json_text(message["payload"])))
    return (letter["id"], letter["inbox"], letter["reason"], *about)

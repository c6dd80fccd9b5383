"""What the commands share: common arguments, opening a session, and handling errors."""

import select
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from sandbank_agent import Forbidden, SandbankError

from ...errors import SupervisorError
from ..streams import discard_output
from ..terminal import fail, how_to_resume

if TYPE_CHECKING:
    from sandbank_agent import Client

    from .places import Place

READER_HAS_GONE = 128 + signal.SIGPIPE
"""The exit status of `attach` and `shell` if their output is closed before they have finished."""

_SESSION = "A session's id, or a unique prefix of the id."
SessionId = Annotated[str, typer.Argument(metavar="SESSION", help=_SESSION)]
OptionalSession = Annotated[
    str | None, typer.Argument(metavar="SESSION", help=_SESSION, show_default="the newest")
]
Relay = Annotated[
    str | None,
    typer.Option(
        metavar="URL",
        help="Use the relay at this URL. Needs SANDBANK_ADMIN_TOKEN, "
        "or SANDBANK_VIEWER_TOKEN for commands that only read.",
        show_default="local runs and relays",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, one object per line.")]
Follow = Annotated[
    bool, typer.Option("--follow", "-f", help="Keep printing until the session ends.")
]


@contextmanager
def plain_endings() -> Iterator[None]:
    """Ends the command without a traceback on an expected error, a closed pipe or a signal.

    A signal raises SystemExit, so that the temporary copy of a finished run is still removed.
    """
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda caught, _: sys.exit(128 + caught))
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        discard_output()
    except KeyboardInterrupt:
        raise typer.Exit(128 + signal.SIGINT) from None
    except (SandbankError, SupervisorError, OSError) as error:
        fail(error)


@contextmanager
def found(session: str | None, relay: str | None) -> Iterator["Place"]:
    """Finds the session that the user named, and handles errors as `plain_endings` does."""
    with plain_endings():
        from .places import find

        yield find(session, relay)


@contextmanager
def changing(place: "Place") -> Iterator["Client"]:
    """Opens a session for a command that changes it, which only a live session allows."""
    if not place.live:
        way_out = how_to_resume(place.id, place.state) or "Start a new run with `sandbank run`."
        raise SupervisorError(f"Session {place.id} has ended, so it can only be read.\n{way_out}")
    with place.opened() as (client, _):
        try:
            yield client
        except Forbidden as error:
            raise SupervisorError(
                f"{error}. To change a session, set SANDBANK_ADMIN_TOKEN."
            ) from None


def rest(seconds: float) -> None:
    """Sleeps, but raises BrokenPipeError as soon as the reader of the output has gone."""
    sys.stdout.flush()
    poller = select.poll()
    poller.register(sys.stdout, 0)
    if any(state & (select.POLLERR | select.POLLHUP) for _, state in poller.poll(seconds * 1000)):
        raise BrokenPipeError

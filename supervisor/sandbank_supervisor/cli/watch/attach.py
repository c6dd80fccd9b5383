"""`sandbank attach`."""

from typing import Annotated

import typer

from ...errors import SupervisorError
from .common import READER_HAS_GONE, OptionalSession, found


def attach(
    session: OptionalSession = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="At the end, print the results as one JSON object.")
    ] = False,
) -> None:
    """Follow a run, answer its approvals, and print its summary when it ends.

    Ctrl-C detaches without stopping the run. When the run ends, exits with the run's status.
    """
    from .attachment import follow_to_the_end

    status = READER_HAS_GONE
    with found(session, None) as place:
        if place.run is None:
            raise SupervisorError(
                f"Session {place.id} is not a run on this machine. "
                "To follow its events, use `sandbank tail --follow`."
            )
        status = follow_to_the_end(place.run, as_json)
    raise typer.Exit(status)

"""`sandbank console`."""

import signal
import sys
from urllib.parse import quote

from ..terminal import complain
from .common import AsJson, OptionalSession, Relay, found
from .output import report


def console(session: OptionalSession = None, as_json: AsJson = False, relay: Relay = None) -> None:
    """Print the URL of a session's web console.

    If the run has finished, this command serves the console until you press Ctrl-C.
    """
    with found(session, relay) as place, place.opened() as (_, access):
        opens_only_this = access.is_copy or access.ends_with_run
        address = console_address(access.url, place.id, access.token if opens_only_this else None)
        report(as_json, {"sessionId": place.id, "url": address}, address)
        sys.stdout.flush()
        if not opens_only_this:
            complain("Sign in with the relay's admin or viewer token.")
        if access.is_copy:
            complain("This run has ended, and can only be read. Press Ctrl-C to stop serving it.")
            signal.pause()


def console_address(url: str, session_id: str, token: str | None) -> str:
    login = f"token={quote(token, safe='')}&" if token else ""
    return f"{url}/console#{login}session={quote(session_id, safe='')}"

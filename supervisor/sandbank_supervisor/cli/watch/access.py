"""Finds the address and the token with which a command can open a relay or a run."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from pydantic import SecretStr

from sandbank_agent import Client
from sandbank_relay import EmbeddedRelay, Settings, StartupError
from sandbank_relay.home import default_home, local_admin_token
from sandbank_relay.settings import CENTURY_SECONDS

from ...errors import SupervisorError
from ...redaction import Redactor
from ...runs import STORE, Run, known_record, live_token
from ...session.link import new_token, remote_address
from ...session.run_view import RunView
from .relays import LocalRelay

PATIENCE = 3.0
"""Seconds for which a call is retried."""


@dataclass(frozen=True)
class Access:
    url: str
    token: str = field(repr=False)
    is_copy: bool = False
    """Whether this command serves a read-only copy of a run that has ended."""
    ends_with_run: bool = False
    """Whether the token is a live run's own, which stops working when the run ends."""

    def console_url(self, session_id: str, *, with_token: bool) -> str:
        login = f"token={quote(self.token, safe='')}&" if with_token else ""
        return f"{self.url}/console#{login}session={quote(session_id, safe='')}"

    def client(self, session_id: str, retry_for: float = PATIENCE) -> Client:
        return Client(
            self.url,
            session_id=session_id,
            name="orchestrator",
            token=self.token,
            transport="http",
            retry_for=retry_for,
        )


def relay_access(url: str) -> Access:
    given = os.environ.get("SANDBANK_ADMIN_TOKEN") or os.environ.get("SANDBANK_VIEWER_TOKEN")
    try:
        address = remote_address(url, given, default_home())
    except ValueError as error:
        raise SupervisorError(str(error)) from None
    return Access(address.url, address.admin_token)


def local_access(relay: LocalRelay) -> Access:
    if relay.has_local_token:
        return Access(relay.url, local_admin_token(default_home()))
    return relay_access(relay.url)


def live_access(run: Run) -> Access | None:
    token = live_token(run)
    return Access(str(known_record(run)["relayUrl"]), token, ends_with_run=True) if token else None


@contextmanager
def ended_access(run: Run) -> Iterator[Access]:
    """Serves the run's own store. If the run has none, opens the remote relay that it used."""
    url = known_record(run).get("relayUrl")
    if (run.folder / STORE).exists():
        with _copy_served(run) as access:
            yield access
    elif url:
        yield relay_access(str(url))
    else:
        raise SupervisorError(
            f"Run {run.id} ended before it had a session, so it has nothing to show."
        )


@contextmanager
def _copy_served(run: Run) -> Iterator[Access]:
    """Serves a copy of the run's store, because a relay locks its store and writes to it.

    The files are copied without SQLite, which would create side files even if it only read them.
    """
    token, redactor = new_token(), Redactor.of_this_process()
    with tempfile.TemporaryDirectory(prefix="sandbank-reading-") as scratch:
        for name in (STORE, f"{STORE}-wal"):
            if (run.folder / name).exists():
                shutil.copyfile(run.folder / name, Path(scratch, name))
        # `model_construct` ignores the SANDBANK_* variables, which are meant for another relay.
        settings = Settings.model_construct(
            port=0,
            home=Path(scratch),
            admin_token=SecretStr(new_token()),
            viewer_token=SecretStr(token),
            session_ttl=CENTURY_SECONDS,
            max_history_events=sys.maxsize,
            max_history_bytes=sys.maxsize,
        )
        try:
            with EmbeddedRelay(settings, RunView(run.folder, redactor, is_over=True)) as relay:
                yield Access(relay.url, token, is_copy=True)
        except StartupError as error:
            raise SupervisorError(f"Cannot read {run.folder / STORE}: {error}") from None

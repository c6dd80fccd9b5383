"""Finds sessions, in the folders of runs and on relays."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from sandbank_agent import Client, SandbankError, Unauthorized, Unavailable
from sandbank_relay.home import default_home

from ...errors import SupervisorError
from ...runs import Run, known_record, list_runs
from ..terminal import complain, escaped
from .access import Access, ended_access, live_access, local_access, relay_access
from .reading import read_all
from .relays import local_relays

_SECONDS_TO_START_OR_END = 10
_MOST_NAMED = 10
_RELAY_STATES = {"open": "live", "interrupted": "interrupted", "closed": "ended"}


@dataclass(frozen=True)
class Place:
    """A session, and where it is: in a run's folder, or on a relay."""

    id: str
    started: datetime
    state: str
    """A run's `Run.state`. On a relay it is `live`, `interrupted` or `ended`."""
    agents: int
    source: Run | Access

    @property
    def live(self) -> bool:
        return self.state == "live"

    @property
    def run(self) -> Run | None:
        return self.source if isinstance(self.source, Run) else None

    @property
    def where(self) -> str:
        """The run's folder, or the relay's URL."""
        return str(self.source.folder) if isinstance(self.source, Run) else self.source.url

    @contextmanager
    def opened(self) -> Iterator[tuple[Client, Access]]:
        """Connects to the session as its orchestrator."""
        with ExitStack() as stack:
            access = self.source
            if isinstance(access, Run):
                access = while_live(access) or stack.enter_context(ended_access(access))
            yield stack.enter_context(access.client(self.id)), access


def while_live(run: Run) -> Access | None:
    """Returns the way into a live run, or None if the run has ended.

    A run is live slightly before its session opens and after it closes, so this waits in between.
    """
    deadline = time.monotonic() + _SECONDS_TO_START_OR_END
    while run.live:
        if access := live_access(run):
            with suppress(Unauthorized, Unavailable), access.client(run.id) as client:
                client.call("session.ping")
                return access
        if time.monotonic() > deadline:
            raise Unavailable(f"Run {run.id} is live, but its relay does not answer.")
        time.sleep(0.05)
    return None


def all_places(relay: str | None) -> list[Place]:
    """Lists the sessions, oldest first. Skips a local relay that cannot be read, with a warning."""
    if relay is not None:
        found = list(_on_relay(relay_access(relay)))
    else:
        by_id = {run.id: _of_run(run) for run in list_runs()}
        found = list(by_id.values())
        for local in local_relays(default_home()):
            try:
                found += [p for p in _on_relay(local_access(local)) if p.id not in by_id]
            except (SandbankError, SupervisorError) as error:
                complain(f"Skipping the relay at {local.url}: {error}")
    return sorted(found, key=lambda place: place.started)


def find(wanted: str | None, relay: str | None) -> Place:
    """Finds the session with this id or prefix, or by default the newest, preferring live ones."""
    if wanted == "":
        raise SupervisorError("The session's id is empty. `sandbank sessions` lists the sessions.")
    for run in list_runs() if relay is None else ():
        if run.id == wanted:
            return _of_run(run)
    places = [place for place in all_places(relay) if place.id.startswith(wanted or "")]
    places = [place for place in places if place.id == wanted] or places
    if not places:
        which = f"No session begins with {wanted!r}" if wanted else "There is no session"
        where = f"at {relay}" if relay else f"in {default_home()} or on a local relay"
        hint = "`sandbank sessions` lists the ids" if wanted else "`sandbank run` starts one"
        raise SupervisorError(f"{which} {where}. {hint}.")
    if wanted is None:
        newest = max(places, key=lambda place: (place.live, place.started))
        if len(places) > 1:
            announce_choice(newest.id, team_folder(newest.run) if newest.run else None)
        return newest
    if len(places) > 1:
        listed = "".join(f"\n  {p.id}  {p.where}" for p in places[-_MOST_NAMED:])
        problem = f"{len(places)} sessions begin with {wanted!r}. Give more of the id, or --relay:"
        raise SupervisorError(problem + listed)
    return places[0]


def team_folder(run: Run) -> str | None:
    """The folder of the run's team file. A run that was started from Python has no team file."""
    file = known_record(run).get("teamFile")
    return str(Path(str(file)).parent.resolve()) if file else None


def announce_choice(session_id: str, folder: str | None) -> None:
    """Tells a user who named no session which session the command has chosen."""
    complain(escaped(f"Session {session_id} in {folder}" if folder else f"Session {session_id}"))


def _of_run(run: Run) -> Place:
    return Place(run.id, run.started, run.state, len(list(run.folder.glob("agents/*"))), run)


def _on_relay(access: Access) -> Iterator[Place]:
    with access.client("any") as client:
        try:
            for row in read_all(client, "ops.sessions", "sessions", key="sessionId"):
                if "state" not in row:
                    raise SupervisorError(
                        f"The relay at {access.url} is older than this command. Upgrade the relay."
                    )
                started = datetime.fromisoformat(row["createdAt"])
                state, agents = _RELAY_STATES[row["state"]], row["agents"] + row["departed"]
                yield Place(row["sessionId"], started, state, agents, access)
        except Unauthorized:
            raise SupervisorError(
                f"The relay at {access.url} refused the token. Set SANDBANK_ADMIN_TOKEN or "
                "SANDBANK_VIEWER_TOKEN to the token that the relay was started with."
            ) from None

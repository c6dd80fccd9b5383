"""Finding sessions: in the folders of runs, and on relays."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from sandbank_agent import Client, SandbankError, Unauthorized, Unavailable
from sandbank_relay.home import default_home

from ...errors import SupervisorError
from ...runs import Run, list_runs
from ..terminal import complain
from .access import Access, ended_access, live_access, local_access, relay_access
from .relays import local_relays

_SECONDS_TO_START_OR_END = 10
_MOST_NAMED = 10
_RELAY_STATES = {"open": "live", "interrupted": "interrupted", "closed": "ended"}


class Opened(NamedTuple):
    client: Client
    access: Access


@dataclass(frozen=True)
class Place:
    """A session, and the run or the relay that has it."""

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

    @contextmanager
    def opened(self) -> Iterator[Opened]:
        with ExitStack() as stack:
            access = self.source
            if isinstance(access, Run):
                access = while_live(access) or stack.enter_context(ended_access(access))
            yield Opened(stack.enter_context(access.client(self.id)), access)


def while_live(run: Run) -> Access | None:
    """None once it has ended. Its folder is locked a little longer than its session is open."""
    deadline = time.monotonic() + _SECONDS_TO_START_OR_END
    while run.live:
        if access := live_access(run):
            with suppress(Unauthorized, Unavailable), access.client(run.id) as client:
                client.call("session.ping")
                return access
        if time.monotonic() > deadline:
            raise Unavailable(f"run {run.id} is live, but its relay does not answer")
        time.sleep(0.05)
    return None


def all_places(relay: str | None) -> list[Place]:
    """Oldest first. A local relay that cannot be read costs a warning, and hides no others."""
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
    """The session with that id or prefix. Without one the newest, a live one before any other."""
    if wanted == "":
        raise SupervisorError("the session's id is empty. `sandbank sessions` lists them")
    for run in list_runs() if relay is None else ():
        if run.id == wanted:
            return _of_run(run)
    places = [place for place in all_places(relay) if place.id.startswith(wanted or "")]
    places = [place for place in places if place.id == wanted] or places
    if not places:
        which = f"no session begins with {wanted!r}" if wanted else "there is no session"
        where = f"at {relay}" if relay else f"in {default_home()} or on a local relay"
        hint = "`sandbank sessions` lists what there is" if wanted else "`sandbank run` starts one"
        raise SupervisorError(f"{which} {where}. {hint}")
    if wanted is None:
        newest = max(places, key=lambda place: (place.live, place.started))
        if len(places) > 1:
            complain(f"Session {newest.id}")
        return newest
    if len(places) > 1:
        listed = "".join(f"\n  {p.id}  {where_of(p)}" for p in places[-_MOST_NAMED:])
        problem = f"{len(places)} sessions begin with {wanted!r}. Give more of the id, or --relay:"
        raise SupervisorError(problem + listed)
    return places[0]


def where_of(place: Place) -> str:
    return str(place.source.folder) if isinstance(place.source, Run) else place.source.url


def _of_run(run: Run) -> Place:
    return Place(run.id, run.started, run.state, len(list(run.folder.glob("agents/*"))), run)


def _on_relay(access: Access) -> Iterator[Place]:
    after = ""
    with access.client("any") as client:
        try:
            while rows := client.call("ops.sessions", after=after)["sessions"]:
                for row in rows:
                    after, started = row["sessionId"], datetime.fromisoformat(row["createdAt"])
                    state, agents = _RELAY_STATES[row["state"]], row["agents"] + row["departed"]
                    yield Place(after, started, state, agents, access)
        except Unauthorized:
            raise SupervisorError(
                f"the relay at {access.url} refused the token: set SANDBANK_ADMIN_TOKEN or "
                "SANDBANK_VIEWER_TOKEN to the one that it was started with"
            ) from None

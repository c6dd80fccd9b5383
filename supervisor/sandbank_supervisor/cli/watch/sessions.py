"""`sandbank sessions`."""

from .common import AsJson, Relay, plain_endings
from .output import local_time, print_json, print_table


def sessions(as_json: AsJson = False, relay: Relay = None) -> None:
    """List the runs and the sessions of local relays, oldest first.

    A run is live, resumable, failed, finished or unstarted. A session on a relay is live, ended,
    or interrupted if its supervisor has died.
    """
    from .places import all_places, where_of

    with plain_endings():
        places = all_places(relay)
        if as_json:
            for place in places:
                print_json(
                    {
                        "sessionId": place.id,
                        "state": "live" if place.live else "ended",
                        "runState": place.state if place.run else None,
                        "started": place.started.isoformat(),
                        "agents": place.agents,
                        "where": where_of(place),
                    }
                )
        else:
            titles = ("SESSION", "STATE", "STARTED", "AGENTS", "WHERE")
            rows = ((p.id, p.state, local_time(p.started), p.agents, where_of(p)) for p in places)
            print_table(titles, rows, "No sessions. `sandbank run` starts one.")

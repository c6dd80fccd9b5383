"""`sandbank sessions`."""

from .common import AsJson, Relay, plain_endings
from .output import local_time, print_json, print_table


def sessions(as_json: AsJson = False, relay: Relay = None) -> None:
    """List the runs and the sessions of local relays, oldest first.

    A run is live, resumable, failed or finished. To continue a failed run, use
    `sandbank run --resume SESSION --retry-failed`.
    """
    from .places import all_places, where_of

    with plain_endings():
        places = all_places(relay)
        rows = [
            {
                "sessionId": place.id,
                "state": "live" if place.live else "ended",
                "runState": place.run.state if place.run else None,
                "started": place.started.isoformat() if as_json else local_time(place.started),
                "agents": place.agents,
                "where": where_of(place),
            }
            for place in places
        ]
        if as_json:
            for row in rows:
                print_json(row)
        else:
            titles = ("SESSION", "STATE", "STARTED", "AGENTS", "WHERE")
            none = "No sessions. `sandbank run` starts one."
            shown = ("sessionId", "state", "started", "agents", "where")
            rows = [row | {"state": row["runState"] or row["state"]} for row in rows]
            print_table(titles, ([row[key] for key in shown] for row in rows), none)

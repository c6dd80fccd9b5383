"""`sandbank context`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from ...errors import SupervisorError
from .common import AsJson, OptionalSession, Relay, found
from .output import brief, json_text, print_json, print_table, report

if TYPE_CHECKING:
    from sandbank_agent import Client

_FIELDS = ("key", "version", "changedBy", "value")


def context(
    session: OptionalSession = None,
    key: Annotated[
        str | None, typer.Argument(metavar="KEY", help="Print this key's whole value.")
    ] = None,
    as_json: AsJson = False,
    relay: Relay = None,
) -> None:
    """List a session's shared context, and who last changed each key."""
    with found(session, relay) as place, place.opened() as (client, _):
        entries = _entries(client, key)
        if key is not None:
            if key not in entries:
                raise SupervisorError(f"there is no key {key!r}. Leave it out to list them all")
            report(as_json, entries[key], json_text(entries[key]["value"]))
        elif as_json:
            for entry in entries.values():
                print_json(entry)
        else:
            rows = (
                (e["key"], e["version"], e["changedBy"], brief(json_text(e["value"])))
                for e in entries.values()
            )
            print_table(("KEY", "VERSION", "BY", "VALUE"), rows, "The context is empty.")


def _entries(client: "Client", prefix: str | None) -> dict[str, dict[str, Any]]:
    """By key. It stops once it has them all, since changes may never end."""
    entries: dict[str, dict[str, Any]] = {}
    after, keys = 0, set(client.call("context.keys", prefix=prefix)["keys"])
    while not keys <= entries.keys():
        page = client.call("context.changes", after=after, prefix=prefix)
        if page.get("reset"):
            entries.clear()
        if not page["changes"]:
            break
        for change in page["changes"]:
            entries[change["key"]] = change
        after = page["cursor"]
    return {
        key: {field: change[field] for field in _FIELDS}
        for key, change in sorted(entries.items())
        if not change["deleted"]
    }

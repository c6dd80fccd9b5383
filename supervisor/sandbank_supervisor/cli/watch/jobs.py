"""`sandbank jobs`."""

import secrets
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperGroup

from .common import AsJson, OptionalSession, Relay, SessionId, changing, found
from .output import brief, json_text, print_json, print_table, report

if TYPE_CHECKING:
    from sandbank_agent import Client

_REASONS = {
    "failed": "failed it",
    "released": "gave it up",
    "expired": "let its claim run out",
    "holder_gone": "ended or restarted while holding it",
}


class _ListsByDefault(TyperGroup):
    """Makes `sandbank jobs SESSION` mean `sandbank jobs list SESSION`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not args or args[0] not in (*self.commands, "--help"):
            args = ["list", *args]
        return super().parse_args(ctx, args)


jobs = typer.Typer(
    name="jobs",
    cls=_ListsByDefault,
    help="List a session's jobs, or retry a failed job. Without a command, lists the jobs.",
)


@jobs.command("list")
def list_jobs(
    session: OptionalSession = None, as_json: AsJson = False, relay: Relay = None
) -> None:
    """List a session's jobs in the order added, with the error of each failed attempt."""
    with found(session, relay) as place, place.opened() as (client, _):
        if as_json:
            for job in _board(client):
                print_json(job)
        else:
            titles = ("ID", "TITLE", "STATE", "ATTEMPT", "HOLDER", "DETAIL")
            print_table(titles, (row for job in _board(client) for row in _rows(job)), "No jobs.")


@jobs.command()
def retry(
    session: SessionId,
    id: Annotated[str, typer.Argument(metavar="ID", help="The job's id, from `sandbank jobs`.")],
    as_json: AsJson = False,
    relay: Relay = None,
) -> None:
    """Retry a failed job, and reopen the jobs that were cancelled because it failed.

    The session must be live, and must still have an agent that claims jobs. For a run that has
    ended, this command tells you whether and how you can resume the run.
    """
    with found(session, relay) as place, changing(place) as client:
        reopened = client.call("job.retry", id=id, idempotencyKey=secrets.token_hex())["reopened"]
        others = f", and the jobs that it had cancelled: {', '.join(reopened[1:])}"
        sentence = f"Reopened job {id}{others if reopened[1:] else ''}."
        report(as_json, {"reopened": reopened or [id]}, sentence)


def _board(client: "Client") -> Iterator[dict[str, Any]]:
    after = None
    while page := client.call("job.list", after=after)["jobs"]:
        for job in page:
            has_good_attempt = job["state"] in ("claimed", "success")
            if job["attempt"] > has_good_attempt:
                yield client.call("job.get", id=job["id"])["job"]
            else:
                yield job | {"failedAttempts": []}
        after = page[-1]["id"]


def _rows(job: dict[str, Any]) -> Iterator[tuple[object, ...]]:
    """A row for the job, and one below it for each failed attempt."""
    failures = job["failedAttempts"]
    detail = "" if failures and job["state"] == "failure" else _last_line(job["result"])
    if job["state"] in ("blocked", "cancelled"):
        detail = brief(f"after {', '.join(job['after'])}")
    attempts = f"{job['attempt']} of {job['maxAttempts']}"
    yield job["id"], brief(job["title"]), job["state"], attempts, job["holder"], detail
    for failure in failures:
        error = _last_line(failure["result"]) or _REASONS.get(failure["reason"], failure["reason"])
        yield "", "", "  failed", failure["attempt"], failure["holder"], error


def _last_line(result: Any) -> str:
    """The end of a traceback or of a command's output is what names the error."""
    match result:
        case None:
            return ""
        case {"error": str(text)} | str(text):
            return brief(text.strip().rpartition("\n")[2])
    return brief(json_text(result))

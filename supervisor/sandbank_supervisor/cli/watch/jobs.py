"""`sandbank jobs`."""

import secrets
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperGroup

from ..terminal import brief, json_text, print_json_lines, print_outcome, print_table
from .common import AsJson, OptionalSession, Relay, SessionId, changing, found
from .reading import read_all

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
    """List a session's jobs, oldest first.

    Below each job is the error of each of its failed attempts.
    """
    with found(session, relay) as place, place.opened() as (client, _):
        if as_json:
            print_json_lines(_board(client))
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
    """Retry a failed job.

    This also reopens the jobs that were cancelled because the job failed. The session must be
    live, and must still have an agent that claims jobs. If the run has ended, this command tells
    you whether and how you can resume it.
    """
    with found(session, relay) as place, changing(place) as client:
        reopened = client.call("job.retry", id=id, idempotencyKey=secrets.token_hex())["reopened"]
        others = f", and the jobs that it had cancelled: {', '.join(reopened[1:])}"
        sentence = f"Reopened job {id}{others if reopened[1:] else ''}."
        print_outcome(as_json, {"reopened": reopened or [id]}, sentence)


def _board(client: "Client") -> Iterator[dict[str, Any]]:
    """Yields each job with its `failedAttempts`, which only `job.get` returns."""
    for job in read_all(client, "job.list", "jobs"):
        good_attempts = 1 if job["state"] in ("claimed", "success") else 0
        if job["attempt"] > good_attempts:
            yield client.call("job.get", id=job["id"])["job"]
        else:
            yield job | {"failedAttempts": []}


def _rows(job: dict[str, Any]) -> Iterator[tuple[object, ...]]:
    """Yields a row for the job, and a row for each of its failed attempts."""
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
    """Returns the last line of a traceback or of a command's output, which names the error."""
    match result:
        case None:
            return ""
        case {"error": str(text)} | str(text):
            return brief(text.strip().rpartition("\n")[2])
    return brief(json_text(result))

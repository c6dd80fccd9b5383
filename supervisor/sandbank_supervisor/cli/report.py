"""What `sandbank run` prints once the session has closed."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from rich.text import Text

from sandbank_agent import Completion, JobInfo

from .. import Agent, Session, UnreadMessage, Usage
from ..disk import write_durably
from ..runs import Run
from . import report_work
from .display import as_tree, cost_of
from .progress import state_of
from .terminal import (
    ascii_json,
    complain,
    counted,
    escaped,
    escaped_lines,
    how_to_resume,
    json_text,
)

_FILE = "report.json"
_RESULT_CHARACTERS = 200
_SUBAGENT_CHARACTERS = 500
_KINDS_OF_MAIL = 20
_JOBS_SHOWN = 20
_JOB_STATES = {
    "success": "succeeded",
    "failure": "failed",
    "claimed": "left open",
    "ready": "left open",
    "blocked": "left open",
    "cancelled": "cancelled",
}
_FATES = {"attempts": "given up after too many deliveries", "expired": "expired"}


@dataclass(frozen=True)
class StoredReport:
    """What `sandbank run` printed at its end, kept in the run's folder for `sandbank attach`."""

    status: int
    summary: list[str]
    results: str
    """The output of `--json`."""
    pid: int = field(default_factory=os.getpid)
    """The process that wrote the report. A resumed run has had several supervisors."""

    def save(self, run_folder: Path) -> None:
        try:
            write_durably(run_folder / _FILE, json.dumps(asdict(self)))
        except OSError as error:
            complain(f"The summary was not stored in the run's folder: {error}")

    @classmethod
    def load(cls, run_folder: Path, pid: object) -> "StoredReport | None":
        """Returns the report that the supervisor with this process id wrote, if it wrote one."""
        try:
            report = cls(**json.loads((run_folder / _FILE).read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return None
        return report if report.pid == pid else None


@dataclass(frozen=True)
class Check:
    """The team file's own `check`. It has no `agent` if it was skipped, or stopped midway."""

    command: str
    agent: Agent | None

    @property
    def completion(self) -> Completion | None:
        return self.agent.completion if self.agent else None

    @property
    def has_passed(self) -> bool:
        return bool(self.completion and self.completion.status == "success")

    def as_data(self) -> dict[str, object]:
        return {
            "command": self.command,
            "passed": self.has_passed,
            "summary": self.completion.summary if self.completion else None,
            "log": str(self.agent.log) if self.agent else None,
        }

    def lines(self) -> Iterator[Text]:
        word = "passed" if self.has_passed else "failed" if self.agent else "did not run"
        headline = escaped(f"The check of the merged work {word}: {self.command}")
        yield Text(f"\n{headline}", "green" if self.has_passed else "red")
        if self.agent and self.completion and not self.has_passed:
            details = f"{self.completion.summary}\nLog: {self.agent.log}"
            yield from (Text(f"    {line}") for line in escaped_lines(details))


def as_json(session: Session, jobs: list[JobInfo], folder: Path, check: Check | None) -> str:
    agents = [
        {
            "name": agent.name,
            "status": completion.status,
            "summary": completion.summary,
            "result": completion.result,
            "files": str(agent.files),
            "log": str(agent.log),
            "parent": agent.parent,
            "sync_error": agent.sync_error,
            "usage": asdict(agent.usage),
        }
        for agent in session.agents
        if (completion := agent.completion)
    ]
    board = [
        {key: getattr(job, key) for key in ("id", "title", "state", "attempt", "holder", "result")}
        for job in jobs
    ]
    whole: dict[str, object] = {"sessionId": session.id, "agents": agents, "jobs": board}
    if check:
        whole["check"] = check.as_data()
    return ascii_json(whole | report_work.as_data(session, folder))


def summary(session: Session, jobs: list[JobInfo], check: Check | None) -> Iterator[Text]:
    for _, agent in as_tree(session.agents):
        indent = "  " * agent.depth
        yield Text(indent) + _headline(agent)
        yield from (Text(f"{indent}    {line}") for line in _details(agent))
    if session.usage.tokens:
        yield Text(f"\nIn all: {spent(session.usage)}")
    if jobs:
        yield from _board(jobs)
    if session.unread:
        yield Text(
            f"\n{counted(len(session.unread), 'message')} that nobody acknowledged:", "yellow"
        )
        yield from (Text(f"    {escaped(line)}") for line in _unread(session.unread))
    if check:
        yield from check.lines()
    yield Text(f"\nThe agents' files and logs stay in {escaped(str(session.folder))}")
    yield from report_work.summary(session)
    if advice := how_to_resume(session.id, Run.at(session.folder).state):
        yield Text(f"\n{advice}", "yellow")


def spent(usage: Usage) -> str:
    cached = f" ({usage.cached_tokens:,} cached)" if usage.cached_tokens else ""
    tokens = f"{usage.input_tokens:,} tokens in{cached}, {usage.output_tokens:,} out"
    return f"{tokens}, {cost}" if (cost := cost_of(usage)) else tokens


def _headline(agent: Agent) -> Text:
    notes = [f"sent {agent.sent:,}", f"received {agent.received:,}"]
    if agent.usage.tokens:
        notes.append(spent(agent.usage))
    if agent.attempt > 1:
        notes.append(counted(agent.attempt - 1, "restart"))
    if agent.sync_error:
        notes.insert(0, "but its edits were not merged")
    if agent.daemon:
        notes.append("daemon")
    name = (escaped(agent.name), "bold")
    return Text.assemble(name, ": ", state_of(agent), (f" ({', '.join(notes)})", "dim"))


def _details(agent: Agent) -> Iterator[str]:
    if not (completion := agent.completion):
        return
    if agent.depth and len(completion.summary) > _SUBAGENT_CHARACTERS:
        yield from escaped_lines(f"{completion.summary[:_SUBAGENT_CHARACTERS]}... (more in --json)")
    elif completion.summary:
        yield from escaped_lines(completion.summary)
    if agent.sync_error:
        yield from escaped_lines(f"Error: {agent.sync_error}")
    if completion.result is not None:
        yield f"Result: {escaped(_brief(completion.result))}"
    if completion.status not in ("success", "failure", "cancelled"):
        yield (
            f"The status '{escaped(completion.status)}' is not 'success', so it counts as a "
            "failure. `complete` takes the status first, and then the summary."
        )
    if completion.status not in ("success", "cancelled"):
        yield f"Log: {escaped(str(agent.log))}"


def _brief(result: object) -> str:
    text = json_text(result)
    if len(text) > _RESULT_CHARACTERS:
        return f"{text[: _RESULT_CHARACTERS // 4]}... (--json prints all of it)"
    return text


def _board(jobs: list[JobInfo]) -> Iterator[Text]:
    """Counts the jobs, and lists those that did not succeed. Failures come before their effects."""
    rank = {state: place for place, state in enumerate(_JOB_STATES)}
    jobs = sorted(jobs, key=lambda job: rank[job.state])
    counts = Counter(_JOB_STATES[job.state] for job in jobs)
    undone = [job for job in jobs if job.state != "success"]
    tally = ", ".join(f"{count:,} {word}" for word, count in counts.items())
    yield Text(f"\n{counted(len(jobs), 'job')}: {tally}", "red" if undone else "green")
    for job in undone[:_JOBS_SHOWN]:
        yield Text(escaped(f"    {job.title}: {_fate_of(job)}"))
    if len(undone) > _JOBS_SHOWN:
        yield Text(f"    and {len(undone) - _JOBS_SHOWN:,} more (--json prints all)")


def _fate_of(job: JobInfo) -> str:
    match job.state:
        case "failure":
            result = "" if job.result is None else f": {_brief(job.result)}"
            return f"failed at attempt {job.attempt}{result}"
        case "cancelled":
            return "cancelled, because a job that it depends on did not succeed"
        case "blocked":
            return "left open, waiting for another job"
    return f"left open after {counted(job.attempt, 'attempt')}"


def _unread(letters: list[UnreadMessage]) -> Iterator[str]:
    kinds = Counter((each.type, each.sender, each.inbox, each.reason) for each in letters)
    for (kind, sender, inbox, reason), count in kinds.most_common(_KINDS_OF_MAIL):
        fate = f" ({_FATES[reason]})" if reason in _FATES else ""
        yield f"{count:,} of type {kind} from {sender} to {inbox}{fate}"
    if len(kinds) > _KINDS_OF_MAIL:
        yield f"and {counted(len(kinds) - _KINDS_OF_MAIL, 'other kind')}"

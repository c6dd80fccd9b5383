"""The folders that runs leave under `SANDBANK_HOME`.

    runs/ID/run.json                  format version, start, process id and the relay's address
    runs/ID/lock                      held while the run is live
    runs/ID/token                     the session's token, until the session is closed
    runs/ID/report.json               the summary and exit status of `sandbank run`
    runs/ID/supervisor.log            what a detached `sandbank run` prints
    runs/ID/keys/                     which sub-agent has the Task with each key, and its result
    runs/ID/relay.db                  the embedded relay's store
    runs/ID/agents/NAME/files/        the agent's working folder
    runs/ID/agents/NAME/output.log
    runs/ID/agents/NAME/state.json    what is needed to resume the agent

The lock tells whether a run is live, because the kernel releases it however its holder dies.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import secrets
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from sandbank_relay.home import default_home

from .disk import (
    boot_id,
    flush_file_system,
    is_locked,
    remove_tree,
    too_new,
    try_lock,
    write_durably,
)
from .errors import SupervisorError, listed

__all__ = ["Run", "list_runs", "remove_dead_sandboxes"]

FORMAT = 1
STORE, LOG = "relay.db", "output.log"
_RECORD, _LOCK, _TOKEN = "run.json", "lock", "token"
_STILL_LIVE = "run {0} is still live, so it cannot be resumed. To follow it: sandbank tail {0}"


@dataclass(frozen=True)
class Run:
    """A live or ended run. Its `id` is the id of its session."""

    id: str
    folder: Path
    started: datetime

    @classmethod
    def at(cls, folder: Path) -> "Run":
        return cls(folder.name, folder, _started(folder))

    @property
    def live(self) -> bool:
        return is_locked(self.folder / _LOCK)

    @property
    def last_active(self) -> datetime:
        """When the run last wrote to its folder, which may be weeks after it began."""
        seconds = [self.started.timestamp()]
        for path in self.folder.glob("*"):
            with contextlib.suppress(FileNotFoundError):
                seconds.append(path.lstat().st_mtime)
        return datetime.fromtimestamp(max(seconds), UTC)

    @property
    def closed(self) -> bool:
        """Whether the run is over for good. If not, it is live or can be resumed."""
        return self.was_closed and not _read_record(self.folder).get("unfinished")

    @property
    def was_closed(self) -> bool:
        """Whether the run's latest supervisor closed the session, instead of being killed."""
        return not (self.folder / _TOKEN).exists()

    @property
    def state(self) -> Literal["live", "resumable", "failed", "finished", "unstarted"]:
        """A `failed` run has nothing unfinished, but its failed agents can be retried.

        An `unstarted` run has ended without ever starting an agent.
        """
        if self.live:
            return "live"
        if not self.closed:
            return "resumable"
        if _read_record(self.folder).get("failed"):
            return "failed"
        return "finished" if (self.folder / "agents").exists() else "unstarted"

    def why_kept(self) -> str | None:
        """Why the run's folder may hold the only copy of some work, or None if it does not."""
        from .workspace.team.results import Result
        from .workspace.team.work import TeamWork

        try:
            if names := unmerged_agents(self):
                return f"the edits of {listed(names)} were never merged"
            works = TeamWork.of_run(self.folder)
            if any(Result(work, is_final=self.closed).is_only_here() for work in works):
                return (
                    "its work was never applied, and no branch has all of it "
                    f"(see `sandbank diff {self.id}`)"
                )
        except (SupervisorError, OSError) as error:
            return f"its work could not be read ({error})"
        return None

    def remove(self, *, force: bool = False) -> None:
        """Delete the run's folder.

        Raises SupervisorError if the run is live or a newer Sandbank wrote it. Unless `force` is
        set, it also raises if `why_kept` gives a reason.
        """
        if self.live:
            raise SupervisorError(
                f"run {self.id} is still live. End it first with `sandbank cancel {self.id}`"
            )
        known_record(self)
        if not force and (why := self.why_kept()):
            raise SupervisorError(
                f"run {self.id} was not removed, because {why}. Pass `force=True` to remove it"
            )
        # The record goes last, so that a removal which stops halfway can be repeated.
        remove_tree(self.folder / "agents")
        remove_tree(self.folder)


def list_runs(home: Path | None = None) -> list[Run]:
    """Every run that has a folder, oldest first."""
    records = ((home or default_home()) / "runs").glob(f"[!.]*/{_RECORD}")
    runs = [Run.at(path.parent) for path in records]
    return sorted(runs, key=lambda run: run.started)


def known_record(run: Run) -> dict[str, object]:
    """The run's `run.json`. Raises SupervisorError if a newer Sandbank wrote it."""
    record = _read_record(run.folder)
    version = record.get("format")
    if isinstance(version, int) and (why := too_new(f"run {run.id}", version, FORMAT)):
        raise SupervisorError(f"{why}, or delete {run.folder} yourself")
    return record


def unmerged_agents(run: Run) -> list[str]:
    """The agents whose latest edits were to be merged, but are only in their working folders."""
    from .state import state_files

    files = state_files(run.folder)
    return [name for name, file in files.items() if file.state.folder.has_unmerged_edits]


def live_token(run: Run) -> str | None:
    """The token of the run's session, or None unless the run is live."""
    try:
        return (run.folder / _TOKEN).read_text() or None if run.live else None
    except FileNotFoundError:
        return None


def agent_folder(run_folder: Path, name: str) -> Path:
    """The agent's folder. No two names share a folder, even if the file system ignores case."""
    if not re.fullmatch(r"[a-z0-9][a-z0-9_.-]{0,63}", name):
        readable = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64]
        name = f"{readable}+{hashlib.sha256(os.fsencode(name)).hexdigest()[:12]}"
    return run_folder / "agents" / name


async def remove_dead_sandboxes(home: Path | None = None) -> None:
    """Remove the sandboxes of killed supervisors. Tries all, and then raises the first failure."""
    from .sandboxes.survey import sweep

    _, errors = await sweep(home)
    if errors:
        raise errors[0]


def resumable(home: Path, id: str, *, retry_failed: bool = False) -> Run:
    """The run with that id. Raises SupervisorError unless the run can be resumed."""
    runs = list_runs(home)
    if not (run := next((run for run in runs if run.id == id), None)):
        died = [run.id for run in runs if not (run.closed or run.live)]
        raise SupervisorError(
            f"there is no run {id[:100]!r} in {home}. "
            f"These runs can be resumed: {', '.join(died[-10:]) or 'none'}"
        )
    known_record(run)
    if run.live:
        raise SupervisorError(_STILL_LIVE.format(id))
    if run.state == "unstarted":
        raise SupervisorError(
            f"No agent started in run {id}, so there is nothing to resume. Start a new run"
        )
    if run.state == "finished":
        raise SupervisorError(
            f"run {id} has finished, so there is nothing to resume. Start a new run"
        )
    if run.state == "failed" and not retry_failed:
        raise SupervisorError(
            f"run {id} has ended, and only its failed agents can be continued. "
            "Add --retry-failed, or in Python pass `retry_failed=True`"
        )
    return run


def add_to_record(run_folder: Path, **details: object) -> None:
    _write_record(run_folder, _read_record(run_folder) | details)


class LiveRun:
    """The folder of a new run, or of the one to `resume`, locked until `release`."""

    def __init__(self, home: Path, resume: str | None = None, retry_failed: bool = False) -> None:
        self.is_resumed = resume is not None
        self.token = secrets.token_urlsafe(32)
        """The token of the run's session. While its file exists, the run counts as resumable."""
        self.details: dict[str, object] = {}
        """The fields of `run.json`."""
        self.may_have_lost_power = False
        """Whether the machine has restarted since a supervisor that never closed the run."""
        if resume is not None:
            self._take_over(resumable(home, resume, retry_failed=retry_failed))
            return
        started = datetime.now(UTC)
        self.id = f"{started:%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"
        self.folder = home / "runs" / self.id
        self.details = {"format": FORMAT, "sessionId": self.id, "started": started.isoformat()}
        try:
            home.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.folder.mkdir(mode=0o700, parents=True)
            # The lock comes before the record, so that the run is never listed as ended.
            self._lock = os.open(self.folder / _LOCK, os.O_CREAT | os.O_RDWR, 0o600)
            fcntl.flock(self._lock, fcntl.LOCK_EX)
            self.record(relay_url=None)
        except OSError as error:
            raise SupervisorError(
                f"cannot make the run's folder: {error}. Set SANDBANK_HOME to a writable folder"
            ) from error

    def _take_over(self, run: Run) -> None:
        self.id, self.folder, self.details = run.id, run.folder, known_record(run)
        with contextlib.suppress(FileNotFoundError):
            self.token = (self.folder / _TOKEN).read_text()
            self.may_have_lost_power = self.details.get("boot") not in (None, boot_id())
        self._lock = os.open(self.folder / _LOCK, os.O_CREAT | os.O_RDWR, 0o600)
        for _ in range(10):  # `Run.live` in another process holds the lock for a moment.
            if try_lock(self._lock, fcntl.LOCK_EX):
                return
            time.sleep(0.01)
        os.close(self._lock)
        raise SupervisorError(_STILL_LIVE.format(run.id))

    def require_same(self, *, remote: str | None, workspace: str | None) -> None:
        """Note the run's remote relay and workspace. A resumed run must have the ones it had."""
        given = {"remote": remote, "workspace": workspace}
        for key, what in (("remote", "relay"), ("workspace", "workspace")):
            if self.is_resumed and (before := self.details.get(key)) != given[key]:
                had = f"the {what} {before}" if before else f"no {what} setting"
                raise SupervisorError(
                    f"run {self.id} began with {had}, and must be resumed in the same way"
                )
        self.details |= given

    def record(self, relay_url: str | None) -> None:
        supervisor = {"pid": os.getpid(), "boot": boot_id(), "relayUrl": relay_url}
        _write_record(self.folder, self.details | supervisor)

    def keep_token(self) -> None:
        write_durably(self.folder / _TOKEN, self.token)

    def note_closed(self, *, unfinished: bool, failed: bool) -> None:
        """Record how the run ended, and delete the token, which no longer opens the session."""
        with contextlib.suppress(OSError):  # With the token, the run stays resumable.
            if unfinished or failed:  # A resumed run trusts all the files of a run that closed.
                flush_file_system(self.folder)
            if unfinished or failed or self.is_resumed:
                add_to_record(self.folder, unfinished=unfinished, failed=failed)
            (self.folder / _TOKEN).unlink()

    def release(self) -> None:
        # Closing alone would leave the lock with any process that the user has forked.
        fcntl.flock(self._lock, fcntl.LOCK_UN)
        os.close(self._lock)


def _write_record(folder: Path, record: dict[str, object]) -> None:
    write_durably(folder / _RECORD, json.dumps(record, indent=2) + "\n")


def _read_record(folder: Path) -> dict[str, object]:
    try:
        record = json.loads((folder / _RECORD).read_bytes())
    except (OSError, ValueError):
        return {}
    return record if isinstance(record, dict) else {}


def _started(folder: Path) -> datetime:
    """A run whose record is damaged counts as the oldest."""
    try:
        return datetime.fromisoformat(str(_read_record(folder).get("started"))).astimezone(UTC)
    except ValueError:
        return datetime.fromtimestamp(0, UTC)

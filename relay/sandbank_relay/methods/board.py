"""How jobs pass from state to state.

Each job has a small record. Separate indexes list the ready jobs, the open jobs and the
dependencies, so the cost of a change does not grow with the number of jobs that have ended.
"""

from msgspec import Raw, Struct
from msgspec.json import decode, encode

from .. import limits
from ..node.node import Node
from ..node.scope import Change, Scope
from ..node.wakeups import one_at_a_time
from ..store.steps import (
    JOB_ATTEMPT,
    ORCHESTRATOR,
    Delete,
    Get,
    Keys,
    Put,
    Record,
    Unchanged,
    Version,
    numbered,
)
from .records import (
    FAILED_JOB,
    JOB,
    JOB_DEPENDENT,
    JOB_OPEN,
    JOB_READY,
    add_holding,
    remove_holding,
)

TOPIC = one_at_a_time("jobs")


class Job(Struct):
    """The state of a job. `unmet` counts its dependencies that have not yet succeeded.

    A retry raises `max_attempts`, and keeps the number that the job was added with in
    `attempts_per_try`.
    """

    state: str
    max_attempts: int
    unmet: int
    attempt: int = 0
    holder: str | None = None
    attempts_per_try: int | None = None

    @classmethod
    def of(cls, stored: Record) -> "Job":
        return decode(stored.value, type=cls)


class FailedAttempt(Struct):
    attempt: int
    holder: str | None
    reason: str
    result: Raw


def job_key(ready_key: str) -> str:
    """The key of the job behind an entry in the queue of ready jobs."""
    return ready_key.rpartition(" ")[2]


def id_of(key: str) -> str:
    return str(int(key))


class Board:
    """Adds state changes of jobs to one `Change`. Each sees the effect of those before it."""

    def __init__(self, scope: Scope, change: Change) -> None:
        self._scope, self._change = scope, change
        self._jobs: dict[str, Job] = {}

    def claim(self, stored: Record, ready_key: str, holder: str, lease: int) -> Job:
        job = self._load(stored)
        job.state, job.holder, job.attempt = "claimed", holder, job.attempt + 1
        self._change.emit("job.claimed", holder, id=id_of(stored.key), attempt=job.attempt)
        self._change.ops += [Delete(JOB_READY, ready_key), add_holding(holder, JOB, stored.key)]
        self.extend(stored, lease)
        return job

    def extend(self, stored: Record, lease: int) -> None:
        self._change.ops.append(Put(JOB, stored.key, encode(self._load(stored)), lease))

    def note_failure(self, stored: Record, reason: str, result: bytes = b"null") -> None:
        """Records why the current attempt failed. Call this before ending the claim."""
        job = self._load(stored)
        if len(result) > limits.ATTEMPT_RESULT_BYTES:
            result = encode("…" + result[-limits.ATTEMPT_RESULT_BYTES :].decode(errors="replace"))
        failed = FailedAttempt(job.attempt, job.holder, reason, Raw(result))
        key = numbered(f"{stored.key} ", job.attempt)
        self._change.ops.append(Put(JOB_ATTEMPT, key, encode(failed)))

    async def finish(self, stored: Record, state: str) -> None:
        self._unclaim(stored)
        await self._end(stored.key, state)

    async def lose_claim(self, stored: Record) -> None:
        job = self._unclaim(stored)
        job.holder = None
        if job.attempt >= job.max_attempts:
            await self._end(stored.key, "failure")
        elif job.attempt:
            # The job may have crashed its holder, so it must not be the next job of every other
            # worker. No job has an id above the clock: this key sorts behind all present jobs.
            self._make_ready(stored.key, numbered("", await self._scope.clock()) + " ")
        else:
            self._make_ready(stored.key)

    async def release(self, stored: Record, *, counts: bool) -> Job:
        """Returns a claimed job to the board. The attempt is used up only if `counts` is set."""
        job = self._load(stored)
        about = {"id": id_of(stored.key), "attempt": job.attempt, "counts": counts}
        self._change.emit("job.released", job.holder or ORCHESTRATOR, **about)
        if not counts:
            job.attempt -= 1
        if job.attempt < job.max_attempts:
            await self.lose_claim(stored)
        else:
            await self.finish(stored, "failure")
        return job

    def _load(self, stored: Record) -> Job:
        if stored.key not in self._jobs:
            self._jobs[stored.key] = Job.of(stored)
            self._change.guards.append(Version(JOB, stored.key, stored.version))
        return self._jobs[stored.key]

    def _unclaim(self, stored: Record) -> Job:
        job = self._load(stored)
        if job.holder:
            self._change.ops.append(remove_holding(job.holder, JOB, stored.key))
        self._change.wakes.append(TOPIC)
        return job

    def _save(self, key: str) -> None:
        self._change.ops.append(Put(JOB, key, encode(self._jobs[key])))

    def _make_ready(self, key: str, position: str = "") -> None:
        self._jobs[key].state = "ready"
        self._save(key)
        self._change.ops.append(Put(JOB_READY, position + key, b""))

    def _close(self, key: str, state: str) -> None:
        job = self._jobs[key]
        job.state = state
        self._save(key)
        self._change.ops.append(Delete(JOB_OPEN, key))
        if state == "failure":
            self._change.ops.append(Put(FAILED_JOB, key, b""))
        self._change.emit(
            "job.ended", job.holder or ORCHESTRATOR, id=id_of(key), state=state, attempt=job.attempt
        )

    async def _end(self, key: str, state: str) -> None:
        self._close(key, state)
        blocked = await self._blocked_by([key])
        if state == "success":
            for dependent in blocked:
                self._jobs[dependent].unmet -= 1
                (self._save if self._jobs[dependent].unmet else self._make_ready)(dependent)
            return
        while blocked:
            for dependent in blocked:
                self._close(dependent, "cancelled")
            blocked = await self._blocked_by(blocked)

    async def _blocked_by(self, ended: list[str]) -> list[str]:
        """Loads the jobs that still wait for these, and takes their edges out of the graph."""
        seen = await self._scope.attempt([Keys(JOB_DEPENDENT, key) for key in ended])
        edges = [edge for edges in seen.results for edge in edges]
        self._change.guards += [Unchanged(JOB_DEPENDENT, key, seen.stamp - 1) for key in ended]
        self._change.ops += [Delete(JOB_DEPENDENT, edge) for edge in edges]
        keys = sorted({edge.partition(" ")[2] for edge in edges})
        found = await self._scope.read_all([Get(JOB, key) for key in keys])
        return [job.key for job in found if job and self._load(job).state == "blocked"]


async def expire_claim(node: Node, scope: Scope, stored: Record) -> None:
    change = Change()
    board = Board(scope, change)
    board.note_failure(stored, "expired")
    await board.lose_claim(stored)
    await change.commit(scope)

"""Why a job's attempts failed, and giving a failed job another try."""

from msgspec import Raw
from msgspec.json import decode, encode

from .. import shapes
from ..node.call import Call
from ..rpc import errors
from ..rpc.params import Name, Params, serial_key
from ..rpc.table import Access
from ..store.steps import (
    JOB_ATTEMPT,
    Delete,
    Exists,
    Get,
    Put,
    Record,
    Scan,
    Unchanged,
    Version,
)
from .board import TOPIC, FailedAttempt, Job, id_of
from .change import Change
from .jobs import OPEN_STATES, Spec, view
from .records import FAILED_JOB, JOB, JOB_DEPENDENT, JOB_OPEN, JOB_READY, JOB_RESULT, JOB_SPEC
from .table import method


class JobId(Params):
    id: str


def _no_such_job(id: str) -> errors.RpcError:
    return errors.refused("not_found", f"No job has the id {id[:40]!r}")


@method("job.get", Access.WATCH)
async def get(call: Call, params: JobId) -> object:
    """Gives one job, with each of its attempts that failed."""
    key = serial_key(params.id)
    reads = (Get(JOB_SPEC, key), Get(JOB, key), Get(JOB_RESULT, key), Scan(JOB_ATTEMPT, f"{key} "))
    spec, job, result, attempts = (await call.attempt(reads)).results
    if job is None:
        raise _no_such_job(params.id)
    found = view(spec, Job.of(job), result.value if result else b"null")
    return {"job": found | {"failedAttempts": [_attempt_view(each) for each in attempts]}}


def _attempt_view(stored: Record) -> dict[str, object]:
    failed = decode(stored.value, type=FailedAttempt)
    return {
        "attempt": failed.attempt,
        "holder": failed.holder,
        "reason": failed.reason,
        "result": Raw(failed.result),
        "timestamp": shapes.timestamp(stored.written),
    }


class Retry(JobId):
    idempotency_key: Name | None = None


@method("job.retry", Access.MANAGE)
async def retry(call: Call, params: Retry) -> object:
    """Reopens a failed job, with the jobs that its failure cancelled."""
    once = params.idempotency_key and f"retry {params.idempotency_key}"
    async with call.connection.node.turn(call.caller.session):
        key, began = serial_key(params.id), await call.clock()
        [stored] = await call.read(Get(JOB, key))
        if stored is None:
            raise _no_such_job(params.id)
        job = Job.of(stored)
        if job.state != "failure":
            if not await call.was_done(once):
                message = f"Job {params.id} is {_describe(job)}: only a failed job can be retried"
                raise errors.refused("conflict", message, state=job.state)
            return {"ok": True, "reopened": []}

        # A job that is added meanwhile would be cancelled on account of this failure.
        change = Change([Unchanged(JOB_SPEC, "", began)], wakes=[TOPIC])
        # Attempts keep their numbers, so that the holder of an old one can never finish a new one.
        job.attempts_per_try = job.attempts_per_try or job.max_attempts
        job.max_attempts, job.holder = job.attempt + job.attempts_per_try, None
        _reopen(call, change, stored, job, waits_for=[])
        change.ops += [Delete(JOB_RESULT, key), Delete(FAILED_JOB, key)]
        reopened = await _reopen_dependents(call, change, key)
        await change.commit(call, once)
    return {"ok": True, "reopened": [id_of(each) for each in reopened]}


def _describe(job: Job) -> str:
    return {
        "success": "done",
        "cancelled": "cancelled, because a job before it failed",
    }.get(job.state, f"open ({job.state})")


def _reopen(call: Call, change: Change, stored: Record, job: Job, waits_for: list[str]) -> None:
    key = stored.key
    job.state, job.unmet = "blocked" if waits_for else "ready", len(waits_for)
    change.guards.append(Version(JOB, key, stored.version))
    change.emit("job.reopened", call.caller.name, id=id_of(key), state=job.state)
    change.ops += [Put(JOB, key, encode(job)), Put(JOB_OPEN, key, b"")]
    change.ops += [Put(JOB_DEPENDENT, f"{other} {key}", b"") for other in waits_for]
    if not waits_for:
        change.ops.append(Put(JOB_READY, key, b""))


async def _reopen_dependents(call: Call, change: Change, failed: str) -> list[str]:
    """Gives the keys of all reopened jobs. One that needs another failed job stays cancelled."""
    records = await call.scan(JOB)
    states = {record.key: Job.of(record).state for record in records}
    reopened = {failed: None}  # an ordered set
    # A job can only come after older jobs, so one pass in order of age finds them all.
    for stored in records:
        if stored.key < failed or states[stored.key] != "cancelled":
            continue
        [spec] = await call.read(Get(JOB_SPEC, stored.key))
        assert spec
        needs = {serial_key(id) for id in decode(spec.value, type=Spec).after}
        others = [key for key in needs - reopened.keys() if states[key] != "success"]
        if needs & reopened.keys() and all(states[key] in OPEN_STATES for key in others):
            change.guards += [Exists(JOB_OPEN, key) for key in others]
            _reopen(call, change, stored, Job.of(stored), [*others, *(needs & reopened.keys())])
            reopened[stored.key] = None
    return list(reopened)

"""The job board's methods: adding, claiming, finishing, listing and retrying jobs."""

from contextlib import nullcontext
from typing import Annotated, Any, Literal

from msgspec import Meta, Raw, Struct
from msgspec.json import decode, encode

from .. import limits, shapes
from ..node.connection import Call
from ..node.scope import Change, Stale, is_full_page
from ..rpc import errors
from ..rpc.frames import NULL, OK
from ..rpc.params import Duration, Idle, Name, Params, Position, Wait, serial_key
from ..rpc.table import Access, method
from ..store.steps import (
    CLAIM_KEY,
    JOB_ATTEMPT,
    Below,
    Count,
    Delete,
    Exists,
    Get,
    Put,
    Record,
    Refusal,
    Room,
    Scan,
    Unchanged,
    Version,
)
from .board import TOPIC, Board, FailedAttempt, Job, id_of, job_key
from .records import (
    FAILED_JOB,
    JOB,
    JOB_DEPENDENT,
    JOB_OPEN,
    JOB_READY,
    JOB_RESULT,
    JOB_SPEC,
    Member,
    completion_topic,
)

OPEN_STATES = ("blocked", "ready", "claimed")
_WITHDRAWN = b"null"  # in place of the claim that was made under a key


class Spec(Struct):
    title: str
    payload: Raw
    after: list[str]


def view(spec: Record, job: Job, result: bytes | Raw = NULL) -> dict[str, object]:
    given = decode(spec.value, type=Spec)
    return {
        "id": id_of(spec.key),
        "title": given.title,
        "payload": given.payload,
        "after": given.after,
        "state": job.state,
        "attempt": job.attempt,
        "maxAttempts": job.max_attempts,
        "holder": job.holder,
        "result": Raw(result),
    }


class Add(Params):
    title: Name
    payload: Raw = NULL
    after: Annotated[list[str], Meta(max_length=limits.JOB_DEPENDENCIES)] = []  # noqa: RUF012
    max_attempts: Annotated[int, Meta(ge=1, le=limits.JOB_ATTEMPTS)] = 3
    idempotency_key: Name | None = None


@method("job.add", Access.ACT)
async def add(call: Call, params: Add) -> object:
    """Adds a job, which is ready once those in `after` have succeeded."""
    async with call.node.session_lock(call.caller.session) if params.after else nullcontext():
        return await _add(call, params)


async def _add(call: Call, params: Add) -> object:
    after = list(dict.fromkeys(params.after))
    states = {}
    found = await call.read_all([Get(JOB, serial_key(id)) for id in after])
    for id, stored in zip(after, found, strict=True):
        if stored is None:
            raise errors.refused("not_found", f"The id {id[:40]!r} in `after` is not a job's id")
        states[stored.key] = Job.of(stored).state
    unmet = [key for key, state in states.items() if state != "success"]
    state = "blocked" if unmet else "ready"
    spec = encode(Spec(params.title, params.payload, after))
    change = Change([Below(JOB, "", limits.JOBS), Room(JOB_SPEC, len(spec), limits.JOB_BYTES)])
    records = [(JOB_SPEC, "", spec)]
    if any(states[key] not in OPEN_STATES for key in unmet):
        state = "cancelled"
        # The job that failed may be retried meanwhile.
        ended = (each for each in found if each and states[each.key] not in OPEN_STATES)
        change.guards += [Version(JOB, each.key, each.version) for each in ended]
    elif unmet:
        change.guards += [Exists(JOB_OPEN, key) for key in unmet]
        records += [(JOB_OPEN, "", b""), *((JOB_DEPENDENT, f"{key} ", b"") for key in unmet)]
    else:
        records += [(JOB_OPEN, "", b""), (JOB_READY, "", b"")]
        change.wakes.append(TOPIC)
    change.emit("job.added", call.caller.name, title=params.title, after=after, state=state)
    records.append((JOB, "", encode(Job(state, params.max_attempts, len(unmet)))))
    change.ops += [Put(kind, key, value, is_numbered=True) for kind, key, value in records]
    outcome = await change.commit(call, params.idempotency_key and f"job {params.idempotency_key}")
    if outcome.refusal is Refusal.LIMIT:
        [jobs] = await call.read(Count(JOB))
        if jobs.count < limits.JOBS:
            raise _no_room("payloads")
        raise errors.over_limit("jobs in a session", limits.JOBS, "continue in a new session")
    return {"id": str(outcome.stamp)}


def _no_room(what: str) -> errors.RpcError:
    remedy = "keep large values in files and pass their paths, or continue in a new session"
    return errors.over_limit(f"bytes of job {what} in a session", limits.JOB_BYTES, remedy)


class Claim(Params):
    lease: Duration = 60_000
    wait: Wait = 0
    idle: Idle = 0
    idempotency_key: Name | None = None


@method("job.claim", Access.ACT)
async def claim(call: Call, params: Claim) -> object:
    """Claims the first ready job. It never waits while no job is open."""

    async def attempt() -> dict[str, Any]:
        async with call.node.session_lock(call.caller.session):
            if call.connection.gone:
                raise errors.unavailable()
            return await _try_claim(call, params)

    topics = [TOPIC, completion_topic(call.caller.name)]
    with call.node.presence.waiting_for_anyone(call.caller, "job", params.idle) as wait:
        result = await call.until(attempt, lambda r: r["job"] or not r["open"], params.wait, topics)
        wait.is_satisfied = bool(result["job"])
    return result


def _slot(call: Call, key: str | None) -> str:
    return f"{call.caller.nonce} {key or ''}"


async def _try_claim(call: Call, params: Claim) -> dict[str, Any]:
    slot = _slot(call, params.idempotency_key)
    reads = (Member.read(call), Scan(JOB_READY, limit=1), Count(JOB_OPEN), Get(CLAIM_KEY, slot))
    me, ready, open, earlier = (await call.attempt(reads)).results
    change = Change(Member(me).still_running())
    if earlier and (repeated := await _repeat_claim(call, earlier)):
        return repeated
    if not ready:
        return {"job": None, "open": open.count}
    key = job_key(ready[0].key)
    stored, spec = await call.read(Get(JOB, key), Get(JOB_SPEC, key))
    if not (stored and spec and Job.of(stored).state == "ready"):
        raise Stale
    # Others may have claimed the job and given it back between the two reads.
    change.guards.append(Version(JOB_READY, ready[0].key, ready[0].version))
    job = Board(call, change).claim(stored, ready[0].key, call.caller.name, int(params.lease))
    if params.idempotency_key:
        change.guards.append(Version(CLAIM_KEY, slot, earlier.version if earlier else 0))
        change.ops.append(Put(CLAIM_KEY, slot, encode((key, job, open.count))))
    await change.commit(call)
    return {"job": view(spec, job), "open": open.count}


async def _repeat_claim(call: Call, earlier: Record) -> dict[str, Any] | None:
    """Returns the earlier result under this key, unless the key is old or the claim was lost."""
    is_recent = earlier.written > call.now - limits.IDEMPOTENCY_MS
    if earlier.value == _WITHDRAWN:
        if is_recent:
            raise errors.refused("conflict", "This claim was undone: use a new `idempotencyKey`")
        return None
    key, then, open = decode(earlier.value, type=tuple[str, Job, int])
    stored, spec = await call.read(Get(JOB, key), Get(JOB_SPEC, key))
    if is_recent and stored and spec and _is_callers(call, Job.of(stored), then.attempt):
        return {"job": view(spec, then), "open": open}
    return None


def _is_callers(call: Call, job: Job, attempt: int) -> bool:
    """Whether the caller holds this claim, or has finished it."""
    return job.holder == call.caller.name and job.attempt == attempt


class Held(Params):
    id: str
    attempt: Position


async def _claimed(
    call: Call, change: Change, params: Held, *, or_finished: bool = False
) -> Record:
    """Returns the job that the caller has claimed, or raises `conflict`.

    A completed agent has lost its claims, even if they have not been freed yet.
    """
    agent, stored = await call.read(Member.read(call), Get(JOB, serial_key(params.id)))
    me, job = Member(agent), stored and Job.of(stored)
    if stored and job and _is_callers(call, job, params.attempt):
        if job.state != "claimed" and or_finished:
            return stored
        if job.state == "claimed" and not me.has_completed:
            change.guards += me.still_running()
            return stored
    now = f"it is {job.state}, at attempt {job.attempt}" if job else "there is no such job"
    now = "you have completed" if me.has_completed else now
    message = f"You do not hold attempt {params.attempt} of job {params.id[:40]!r}: {now}"
    raise errors.refused("conflict", message)


class Extend(Held):
    lease: Duration


@method("job.extend", Access.ACT)
async def extend(call: Call, params: Extend) -> object:
    """Makes the caller's claim end `lease` from now."""
    change = Change()
    Board(call, change).extend(await _claimed(call, change, params), int(params.lease))
    await change.commit(call)
    return OK


class Finish(Held):
    status: Literal["success", "failure"] = "success"
    result: Raw = NULL


@method("job.finish", Access.ACT)
async def finish(call: Call, params: Finish) -> object:
    """Ends a claimed job for good. A failure cancels the jobs that depend on it."""
    async with call.node.session_lock(call.caller.session):
        change = Change()
        stored = await _claimed(call, change, params, or_finished=True)
        if Job.of(stored).state == "claimed":
            board = Board(call, change)
            if params.status == "failure":
                board.note_failure(stored, "failed", bytes(params.result))
            await board.finish(stored, params.status)
            if not await _commit_with_result(call, change, stored.key, bytes(params.result)):
                raise _no_room("results")
    return OK


async def _commit_with_result(call: Call, change: Change, key: str, result: bytes) -> bool:
    """Returns False, and changes nothing, if the result does not fit. Null always fits."""
    if result != bytes(NULL):
        guards = [*change.guards, Room(JOB_RESULT, len(result), limits.JOB_BYTES)]
        change = Change(guards, [*change.ops, Put(JOB_RESULT, key, result)], change.wakes)
    return (await change.commit(call)).refusal is not Refusal.LIMIT


class Release(Params):
    id: str | None = None
    attempt: Position | None = None
    result: Raw = NULL
    idempotency_key: Name | None = None


@method("job.release", Access.ACT)
async def release(call: Call, params: Release) -> object:
    """Gives up a claim as a failed attempt. With `idempotencyKey`, it undoes the claim instead."""
    async with call.node.session_lock(call.caller.session):
        match params.id, params.attempt, params.idempotency_key:
            case str(id), int(attempt), None:
                await _give_up(call, Held(id=id, attempt=attempt), bytes(params.result))
            case None, None, str(key):
                await _withdraw(call, _slot(call, key))
            case _:
                raise errors.invalid_params("give `id` and `attempt`, or else `idempotencyKey`")
    return OK


async def _give_up(call: Call, held: Held, result: bytes) -> None:
    change = Change()
    stored = await _claimed(call, change, held)
    board = Board(call, change)
    board.note_failure(stored, "released", result)
    job = await board.release(stored, counts=True)
    if job.state == "ready" or not await _commit_with_result(call, change, stored.key, result):
        await change.commit(call)


async def _withdraw(call: Call, slot: str) -> None:
    """Undoes the claim made under a key, and bars the key in case that claim is yet to arrive."""
    [earlier] = await call.read(Get(CLAIM_KEY, slot))
    change = Change([Version(CLAIM_KEY, slot, earlier.version if earlier else 0)])
    change.ops.append(Put(CLAIM_KEY, slot, _WITHDRAWN))
    if earlier and earlier.value != _WITHDRAWN:
        key, then, _ = decode(earlier.value, type=tuple[str, Job, int])
        [stored] = await call.read(Get(JOB, key))
        job = stored and Job.of(stored)
        if stored and job and job.state == "claimed" and _is_callers(call, job, then.attempt):
            await Board(call, change).release(stored, counts=False)
    await change.commit(call)


class ListJobs(Params):
    after: str = "0"


@method("job.list", Access.WATCH)
async def list_jobs(call: Call, params: ListJobs) -> object:
    """Lists jobs in the order in which they were added."""
    if not (after := serial_key(params.after)):
        raise errors.invalid_params("`after` must be the id of a job")
    scans = [Scan(kind, after=after) for kind in (JOB_SPEC, JOB, JOB_RESULT)]
    specs, jobs, results, open = (await call.attempt([*scans, Count(JOB_OPEN)])).results
    values = {result.key: result.value for result in results}
    last = results[-1].key if is_full_page(list(values.values())) else None
    rows = [
        view(spec, Job.of(job), values.get(spec.key, NULL))
        for spec, job in zip(specs, jobs, strict=False)
        if last is None or spec.key <= last
    ]
    return {"jobs": rows, "open": open.count}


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
    async with call.node.session_lock(call.caller.session):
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
    """Returns the reopened jobs' keys. A job that needs another failed job stays cancelled."""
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

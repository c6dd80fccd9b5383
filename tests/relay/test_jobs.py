"""The job board."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandbank_relay import limits
from sandbank_relay.node.committer import Committer
from support.relay import until
from support.wire import LONG, OK, reason, refusal, request


def add(crew, *after, **params):
    return crew.boss("job.add", title="job", after=after, **params)["id"]


def claim(agent, **params):
    job = agent("job.claim", **params)["job"]
    return job and {"id": job["id"], "attempt": job["attempt"]}


def states(crew):
    return [job["state"] for job in crew.boss("job.list")["jobs"]]


@pytest.mark.parametrize("end", ["death", "lease", "release"])
def test_a_job_whose_attempt_failed_goes_behind_the_ready_ones(crew, end):
    crashing, *good = add(crew), add(crew), add(crew)
    held = claim(crew.ann, lease=1 if end == "lease" else LONG)
    if end == "death":
        crew.boss("sandbox.complete", name="ann", status="failure")
    elif end == "release":
        crew.ann("job.release", **held)
    until(lambda: states(crew) == ["ready"] * 3)
    later = add(crew)
    assert [claim(crew.bob)["id"] for _ in range(4)] == [*good, crashing, later]


def test_a_job_is_ready_once_all_before_it_have_succeeded(crew):
    last = add(crew, add(crew), add(crew))
    first, second = claim(crew.ann), claim(crew.cy)
    with crew.bob.waiting("job.claim") as claimed:
        crew.ann("job.finish", **first)
        assert states(crew) == ["success", "claimed", "blocked"]
        crew.cy("job.finish", **second)
        assert claimed.result()["job"]["id"] == last


def test_a_failure_cancels_all_that_depends_on_it_and_frees_every_waiter(crew):
    root = add(crew)
    add(crew, add(crew, root), add(crew, root))
    held = claim(crew.ann)
    with crew.bob.waiting("job.claim") as one, crew.bob.waiting("job.claim") as other:
        crew.ann("job.finish", **held, status="failure")
        assert one.result() == other.result() == {"job": None, "open": 0}
    add(crew, root)
    assert states(crew) == ["failure", *["cancelled"] * 4]


def test_a_lost_claim_is_offered_again_until_its_attempts_are_used(crew):
    add(crew, add(crew, maxAttempts=2))
    lost = claim(crew.ann, lease=50)
    assert claim(crew.bob, wait=LONG) == lost | {"attempt": 2}
    assert reason(crew.ann, "job.finish", **lost) == "conflict"
    assert reason(crew.ann, "job.extend", **lost, lease=LONG) == "conflict"
    crew.bob("sandbox.complete")
    assert states(crew) == ["failure", "cancelled"]


def test_retries_change_nothing(crew):
    assert add(crew, idempotencyKey="k") == add(crew, idempotencyKey="k")
    add(crew)
    held = claim(crew.ann, idempotencyKey="k")
    assert claim(crew.ann, idempotencyKey="k") == held
    crew.ann("job.finish", **held, result=1)
    crew.ann("sandbox.complete")
    assert crew.ann("job.finish", **held, status="failure", result=2) == OK
    rows = [(job["state"], job["result"]) for job in crew.boss("job.list")["jobs"]]
    assert rows == [("success", 1), ("ready", None)]


def test_racing_workers_get_each_job_once(crew):
    added = crew.boss.batch([request("job.add", title="job")] * 60)
    with ThreadPoolExecutor() as pool:
        workers = [crew.ann, crew.bob, crew.cy]
        results = pool.map(lambda worker: worker.batch([request("job.claim")] * 20), workers)
    claimed = [result["job"]["id"] for some in results for result in some]
    assert sorted(claimed) == sorted(job["id"] for job in added)


def test_a_finish_is_not_held_off_by_a_stream_of_dependents(crew, monkeypatch):
    monkeypatch.setattr("sandbank_relay.node.connection._RETRIES", 1)
    root = add(crew)
    held = claim(crew.ann)
    with ThreadPoolExecutor() as pool:
        adding = pool.submit(crew.boss.batch, [request("job.add", title="j", after=[root])] * 600)
        until(lambda: len(states(crew)) > 1)
        assert crew.ann("job.finish", **held) == OK
        adding.result()
    assert states(crew) == ["success", *["ready"] * 600]


def test_the_list_comes_in_pages_of_bounded_size(crew):
    large = "x" * 900_000
    ids = [add(crew) for _ in range(12)]
    for _ in ids:
        crew.ann("job.finish", **claim(crew.ann), result=large)
    first = crew.boss("job.list")["jobs"]
    rest = crew.boss("job.list", after=first[-1]["id"])["jobs"]
    assert len(json.dumps(first)) < limits.PAGE_BYTES + limits.MIB
    assert [(job["id"], job["result"] == large) for job in first + rest] == [(i, True) for i in ids]


def test_limits(crew, monkeypatch):
    monkeypatch.setattr(limits, "JOBS", 1)
    assert reason(add, crew, "77") == "not_found"
    assert refusal(add, crew, maxAttempts=limits.JOB_ATTEMPTS + 1).code == -32602
    assert refusal(add, crew, *["1"] * (limits.JOB_DEPENDENCIES + 1)).code == -32602
    add(crew)
    assert reason(add, crew) == "limit"


def test_one_new_job_does_not_wake_every_waiter(crew, monkeypatch):
    steps, submit = [], Committer.submit

    def counting(self, step, then=None):
        if step.session == crew.id and step.actor == "bob":
            steps[-1] += 1
        submit(self, step, then)

    add(crew)
    claim(crew.ann)
    with crew.bob.socket(push=False) as socket:
        for _ in range(60):
            socket.begin("job.claim", wait=LONG)
        socket("context.keys")
        for _ in range(5):  # a node that may have missed news wakes everyone, now and then
            steps.append(0)
            monkeypatch.setattr(Committer, "submit", counting)
            add(crew)
            until(lambda: states(crew)[-1] == "claimed")
            socket("job.claim")  # takes its turn after every waiter that was woken
    assert 3 <= min(steps) < 15


def test_a_released_job_is_ready_at_once_until_its_attempts_are_used(crew):
    add(crew, add(crew, maxAttempts=2))
    held = claim(crew.ann)
    assert reason(crew.bob, "job.release", **held) == "conflict"
    assert refusal(crew.ann, "job.release", id=held["id"]).code == -32602
    assert refusal(crew.ann, "job.release", **held, idempotencyKey="k").code == -32602
    crew.ann("job.release", **held, result="first")
    assert crew.boss("job.list")["jobs"][0]["result"] is None
    again = claim(crew.ann)
    assert reason(crew.ann, "job.release", **held) == "conflict"
    crew.ann("job.release", **again, result="last")
    rows = [(job["state"], job["result"]) for job in crew.boss("job.list")["jobs"]]
    assert rows == [("failure", "last"), ("cancelled", None)]


def test_a_claim_released_by_its_key_costs_no_attempt(crew):
    add(crew, maxAttempts=1)
    held = claim(crew.ann, idempotencyKey="k")
    crew.bob("job.release", idempotencyKey="k")
    assert states(crew) == ["claimed"]
    with crew.bob.waiting("job.claim") as claimed:
        crew.ann("job.release", idempotencyKey="k")
        assert claimed.result()["job"]["attempt"] == 1
    crew.ann("job.release", idempotencyKey="k")
    crew.bob("job.finish", **held)


def test_a_release_that_overtakes_its_claim_leaves_the_job_to_the_next_waiter(crew):
    add(crew)
    held = claim(crew.cy)
    with crew.bob.socket(push=False) as socket:
        socket.begin("job.claim", wait=LONG, idempotencyKey="k")
        socket("job.release", idempotencyKey="k")
        with crew.bob.waiting("job.claim") as claimed:
            crew.cy("job.release", **held)
            assert claimed.result()["job"]["attempt"] == 2
    add(crew)
    assert reason(claim, crew.bob, idempotencyKey="k") == "conflict"


def test_payloads_and_results_have_a_total_limit(crew, monkeypatch):
    monkeypatch.setattr(limits, "JOB_BYTES", 1000)
    big = "x" * 600
    add(crew, payload=big)
    assert "1,000 bytes of job payloads" in str(refusal(add, crew, payload=big))
    add(crew), add(crew, maxAttempts=1)
    crew.ann("job.finish", **claim(crew.ann), result="x" * 998)
    held = claim(crew.ann)
    assert reason(crew.ann, "job.finish", **held, result=1) == "limit"
    crew.ann("job.finish", **held)
    crew.ann("job.release", **claim(crew.ann), result=big)
    assert states(crew) == ["success", "success", "failure"]
    assert [job["result"] for job in crew.boss("job.list")["jobs"]][1:] == [None, None]


def test_an_interrupted_agents_job_keeps_its_attempt(crew):
    add(crew, maxAttempts=1)
    held = claim(crew.ann)
    assert reason(crew.ann, "sandbox.complete", interrupted=True) == "forbidden"
    crew.boss("sandbox.complete", name="ann", status="cancelled", interrupted=True)
    assert claim(crew.bob) == held

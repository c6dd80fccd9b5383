"""What an operator's tools ask of the relay, and how they put things right."""

import pytest

from sandbank_relay import limits
from support.relay import until
from support.wire import LONG, OK, Caller, payloads, reason, refusal, request


def states(team):
    return [job["state"] for job in team.boss("job.list")["jobs"]]


def work_on(agent, status, result=None):
    job = agent("job.claim", lease=LONG)["job"]
    agent("job.finish", id=job["id"], attempt=job["attempt"], status=status, result=result)
    return job


def waiting(team):
    return {each["name"]: each["ids"] for each in team.viewer("message.waiting")["inboxes"]}


def session_row(team):
    [row] = [row for row in team.viewer("ops.sessions")["sessions"] if row["sessionId"] == team.id]
    return row


def test_a_job_keeps_why_each_attempt_failed(crew):
    id = crew.boss("job.add", title="build", maxAttempts=4)["id"]
    crew.ann("job.claim", lease=LONG)
    crew.ann("job.release", id=id, attempt=1, result={"error": "no disk"})
    crew.bob("job.claim", lease=1)
    crew.cy("job.claim", lease=LONG, wait=LONG)
    crew.cy("sandbox.complete")
    work_on(crew.ann, "failure", "x" * 50_000 + "the end")
    job = crew.viewer("job.get", id=id)["job"]
    attempts = [(each["holder"], each["reason"]) for each in job["failedAttempts"]]
    assert attempts == [
        ("ann", "released"),
        ("bob", "expired"),
        ("cy", "holder_gone"),
        ("ann", "failed"),
    ]
    first, *_, last = (each["result"] for each in job["failedAttempts"])
    assert first == {"error": "no disk"}
    assert "the end" in last and len(last) < 40_000 < len(job["result"])
    assert reason(crew.viewer, "job.get", id="nothing") == "not_found"


def test_a_retry_reopens_the_jobs_that_only_this_failure_cancelled(crew):
    def add(*after):
        return crew.boss("job.add", title="t", after=after, maxAttempts=2)["id"]

    a, b = add(), add()
    c = add(a)
    d, e = add(c), add(b, c)
    work_on(crew.ann, "failure", "broken")
    work_on(crew.ann, "failure")
    late = add(d)
    assert crew.viewer("session.overview")["failedJobs"] == 2
    assert reason(crew.ann, "job.retry", id=a) == "forbidden"
    assert refusal(crew.boss, "job.retry", id=c).data["state"] == "cancelled"

    assert crew.boss("job.retry", id=a, idempotencyKey="k")["reopened"] == [a, c, d, late]
    assert crew.boss("job.retry", id=a, idempotencyKey="k")["ok"]
    assert refusal(crew.boss, "job.retry", id=a).data["state"] == "ready"
    assert states(crew) == ["ready", "failure", "blocked", "blocked", "cancelled", "blocked"]
    assert crew.viewer("job.get", id=a)["job"]["result"] is None
    assert reason(crew.ann, "job.finish", id=a, attempt=1) == "conflict"
    assert crew.boss("job.retry", id=b)["reopened"] == [b, e]

    done = [work_on(crew.bob, "success") for _ in range(6)]
    assert [job["id"] for job in done] == [a, b, c, d, e, late]
    assert (done[0]["attempt"], done[0]["maxAttempts"]) == (2, 3)
    assert crew.bob("job.claim") == {"job": None, "open": 0}
    assert crew.viewer("session.overview")["failedJobs"] == 0


def test_a_retry_wakes_a_waiting_worker(crew):
    id = crew.boss("job.add", title="fails")["id"]
    work_on(crew.ann, "failure")
    crew.boss("job.add", title="keeps the board open")
    crew.ann("job.claim", lease=LONG)
    with crew.bob.waiting("job.claim") as claim:
        crew.boss("job.retry", id=id)
        assert claim.result()["job"]["id"] == id


def test_requeueing_each_sends_what_it_can_and_names_the_rest(crew):
    crew.ann.send("cy", "for the dead")
    crew.boss("session.unregister", name="cy")
    crew.ann.send("bob", "for the living", ttl=1)
    until(lambda: len(crew.letters()) == 2)
    stuck, free = ids = [letter["id"] for letter in crew.letters()]
    first = crew.boss("message.requeue", ids=ids, each=True)
    assert first["requeued"] == [free]
    assert [(each["id"], each["reason"]) for each in first["refused"]] == [
        (stuck, "unknown_recipient")
    ]
    second = crew.admin("message.requeue", ids=[free], each=True)
    assert (second["requeued"], second["refused"][0]["reason"]) == ([], "not_found")
    *_, sent, requeued = crew.viewer("events.read")["events"]
    assert (sent["kind"], requeued["kind"]) == ("message.sent", "message.requeued")
    assert (requeued["seq"], requeued["data"]["letter"]) == (sent["seq"] + 1, free)
    assert payloads(crew.bob.recv()) == ["for the living"]


@pytest.mark.parametrize("ending", ["sandbox.complete", "session.unregister"])
def test_the_unread_mail_of_an_agent_that_has_ended_is_moved(crew, ending):
    crew.ann.batch([request("message.send", to="cy", type="n", payload=n) for n in range(3)])
    crew.cy.recv(limit=1, lease=LONG)
    assert reason(crew.boss, "message.move", name="cy", to="bob") == "conflict"
    crew.boss(ending, name="cy")
    assert reason(crew.boss, "message.move", name="cy", to="nobody") == "unknown_recipient"
    assert crew.boss("message.move", name="cy", to="bob")["moved"] == 3
    assert crew.boss("message.move", name="cy", to="bob")["moved"] == 0
    moved = crew.bob.recv()
    assert [(each["from"], each["payload"]) for each in moved] == [("ann", n) for n in range(3)]
    assert not crew.letters() and not waiting(crew)


def test_waiting_mail_includes_what_came_back_and_not_what_is_leased(crew, monkeypatch):
    ids = [crew.ann.send("bob", n, idempotencyKey=str(n))["id"] for n in range(4)]
    steer = crew.ann.send("bob", priority="steer", idempotencyKey="steer")["id"]
    assert waiting(crew) == {"bob": [*ids, steer]}
    crew.bob.recv(limit=3, lease=LONG)
    crew.bob("message.nack", ids=[ids[0]], delay=LONG)
    crew.bob("message.extend", ids=[steer], lease=1)
    until(lambda: waiting(crew) == {"bob": [ids[0], *ids[2:], steer]})
    monkeypatch.setattr(limits, "PAGE_ITEMS", 2)
    [inbox] = crew.viewer("message.waiting")["inboxes"]
    assert (inbox["ids"], inbox["more"]) == ([ids[0], ids[2]], True)


def test_a_strict_answer_is_told_when_it_is_too_late(crew):
    answered, abandoned = (crew.ann.send("orchestrator", ask=True)["id"] for _ in range(2))
    orphaned = crew.bob.send("orchestrator", ask=True)["id"]
    for _ in range(2):
        reply = {"payload": "yes", "strict": True, "idempotencyKey": "mine"}
        assert crew.boss("message.reply", id=answered, **reply) == OK
    second = refusal(crew.admin, "message.reply", id=answered, payload="no", strict=True)
    assert (second.data["state"], second.data["answer"]) == ("answered", "yes")

    assert [each["abandoned"] for each in crew.viewer("message.questions")["questions"]] == [0, 0]
    assert reason(crew.bob, "message.abandon", id=abandoned) == "not_found"
    crew.ann("message.abandon", id=abandoned)
    crew.bob("sandbox.complete")
    assert [each["abandoned"] for each in crew.viewer("message.questions")["questions"]] == [1, 1]
    for id in (abandoned, orphaned):
        assert refusal(crew.boss, "message.reply", id=id, strict=True).data["state"] == "abandoned"
    crew.boss("message.reply", id=abandoned)
    replies = [e for e in crew.viewer("events.read")["events"] if e["kind"] == "message.replied"]
    assert [event["data"].get("late") for event in replies] == [None, True]


def test_a_closed_session_still_names_its_agents_and_counts_its_failures(crew):
    crew.add("kid", parent="ann")("sandbox.complete", status="failure", summary="s", result=[1])
    crew.bob("sandbox.complete", status="failure")
    crew.boss("session.unregister", name="bob")
    crew.add("bob")
    crew.boss("job.add", title="t")
    work_on(crew.ann, "failure")
    crew.boss("session.close")
    agents = sorted(crew.viewer("session.departed")["agents"], key=lambda each: each["registered"])
    assert [(each["name"], each["parent"], each["status"]) for each in agents] == [
        ("ann", None, "cancelled"),
        ("cy", None, "cancelled"),
        ("kid", "ann", "failure"),
        ("bob", None, "cancelled"),
    ]
    assert crew.viewer("session.departed", names=["kid", "nobody"])["agents"] == [agents[2]]
    assert crew.viewer("sandbox.result", name="kid")["completion"]["result"] == [1]
    row = session_row(crew)
    assert (row["departed"], row["failedAgents"], row["failedJobs"]) == (4, 1, 1)


def test_the_closing_token_only_reads_its_session_just_after_the_close(crew, monkeypatch):
    assert reason(crew.ann, "session.overview") == "forbidden"
    assert crew.viewer("session.overview")["closingToken"] is None
    reader = Caller(crew.relay, crew.id, crew.boss("session.overview")["closingToken"])
    assert reason(reader, "session.overview") == "unauthorized"
    crew.boss("session.close")
    overview = reader("session.overview")
    assert (overview["state"], overview["mayChange"]) == ("closed", False)
    assert reason(reader, "ops.sessions") == reason(reader, "context.set", key="k") == "forbidden"
    monkeypatch.setattr(limits, "CLOSING_TOKEN_MS", 0)
    assert reason(reader, "session.overview") == "unauthorized"


@pytest.mark.parametrize("text", ["NEEDLE", "C:\\data", "É😀", '"path"', "1e400"])
def test_search_finds_text_anywhere_in_a_value(crew, text):
    value = {"long": "x" * 5000 + "needle", "path": "C:\\data", "odd": ["é😀\ud800", "1e400"]}
    crew.ann.send("bob", "hay", ttl=1)
    message = crew.ann.send("bob", value, ttl=1, idempotencyKey="k")["id"]
    crew.ann("context.set", key="k", value=value)
    job = crew.boss("job.add", title="t", payload=value)["id"]
    work_on(crew.ann, "success", value)
    until(lambda: len(crew.letters()) == 2)

    def found(within, text=text):
        return crew.viewer("session.search", text=text, within=within)["ids"]

    assert found("events")[0] == message and len(found("events")) == 2
    assert (found("context"), found("jobs"), found("results")) == (["k"], [job], [job])
    [letter] = [letter for letter in crew.letters() if letter["message"]["id"] == message]
    assert found("letters") == [letter["id"]]
    assert found("events", "priority") == found("letters", "priority") == []


def test_a_shared_relay_has_no_run_folder(crew):
    assert not crew.admin("session.overview")["hasRunFolder"]
    assert reason(crew.admin, "run.read", agent="ann", part="log") == "not_found"
    assert reason(crew.ann, "run.read", agent="ann", part="log") == "forbidden"

"""`sandbank jobs`, and the commands that rescue mail, on a relay that someone else runs."""

import json

import pytest

from support.embedded import embedded
from support.wire import ADMIN, LONG, Team, payloads


@pytest.fixture
def crew(tmp_path):
    with embedded(tmp_path, f"sqlite:///{tmp_path}/relay.db") as relay:
        yield Team(relay, "ann", "bob")


@pytest.fixture
def run(sandbank, crew):
    env = {"SANDBANK_ADMIN_TOKEN": ADMIN}
    return lambda *arguments: sandbank.here(*arguments, "--relay", crew.relay.url, env=env)


def test_jobs_lists_each_attempts_error_and_retries(crew, run):
    first = crew.boss("job.add", title="compile", maxAttempts=2)["id"]
    second = crew.boss("job.add", title="link", after=[first])["id"]
    crew.ann("job.claim", lease=LONG)
    crew.ann("job.release", id=first, attempt=1, result={"error": "Traceback:\nOSError: full\n"})
    crew.bob("job.claim", lease=LONG)
    crew.bob("sandbox.complete")

    _, failed, one, two, cancelled = run("jobs", crew.id).stdout.splitlines()
    assert failed.split()[:3] == [first, "compile", "failure"]
    assert one.endswith("OSError: full") and two.endswith("ended or restarted while holding it")
    assert cancelled.endswith(f"after {first}")

    refused = run("jobs", "retry", crew.id, second)
    assert refused.returncode == 1 and "only a failed job can be retried" in refused.stderr
    assert run("jobs", "retry", crew.id, first).stdout.endswith(f"had cancelled: {second}.\n")
    listed = map(json.loads, run("jobs", "--json").stdout.splitlines())
    assert [(job["id"], job["state"], len(job["failedAttempts"])) for job in listed] == [
        (first, "ready", 2),
        (second, "blocked", 0),
    ]


def test_mail_for_an_ended_agent_blocks_no_other_and_can_be_moved(crew, run):
    crew.ann.send("bob", "for bob")
    crew.bob.send("ann", "for ann")
    for name in ("bob", "ann"):
        crew.boss("session.unregister", name=name)
    ann = crew.add("ann")
    result = run("dead", "requeue", crew.id, "--all")
    assert result.returncode == 1 and "No agent is named 'bob'" in result.stderr
    assert json.loads(run("dead", "move", crew.id, "bob", "--to", "ann", "--json").stdout)["moved"]
    assert payloads(ann.recv()) == ["for ann", "for bob"]

"""What an earlier release stored in Redis opens whole. The sample was written by commit cbff8c1."""

import base64
import json
from pathlib import Path

import pytest

from sandbank_relay.settings import CENTURY_SECONDS
from support.embedded import embedded
from support.redis import PATIENT_MS, ClusterRedis, RedisProcess
from support.wire import ADMIN, Caller, payloads

from ..model.answers import agree

SAMPLE = json.loads((Path(__file__).parent / "samples/redis-format-1.json").read_text())


@pytest.fixture(params=["single", "cluster"])
def relay(request, tmp_path):
    is_single = request.param == "single"
    cluster_options = {"replicas": False, "down_after_ms": PATIENT_MS}
    with (
        RedisProcess(tmp_path) if is_single else ClusterRedis(tmp_path, **cluster_options) as redis
    ):
        for key, dump in SAMPLE["keys"].items():
            server = redis if is_single else redis.primary(key)
            server.client.restore(key, 0, base64.b64decode(dump))
        with embedded(tmp_path, redis.url, session_ttl=CENTURY_SECONDS) as relay:
            yield relay


def test_a_store_of_format_1_is_read_and_used(relay):
    session, numbers = SAMPLE["session"], SAMPLE["numbers"]
    boss, ann, bob = (Caller(relay, session, token) for token in SAMPLE["tokens"].values())
    [listed] = Caller(relay, None, ADMIN)("ops.sessions")["sessions"]
    assert listed["sessionId"] == session
    for method, field in [
        ("events.read", "events"),  # the end of the sample's lock may follow
        ("context.changes", "changes"),
        ("job.list", "jobs"),
        ("message.dead", "letters"),
    ]:
        then = SAMPLE["answers"][method][field]
        assert then and agree(then, boss(method)[field][: len(then)])
    assert boss("sandbox.wait", name="dee")["completion"]["result"] == 42

    mail = bob.recv()
    assert payloads(mail) == ["urgent", "leased", {"waiting": "é"}, "question"]
    assert [message["attempt"] for message in mail] == [1, 2, 1, 1]
    bob("message.reply", id=numbers["question"], payload="answer")
    assert ann("message.await", id=numbers["question"])["reply"]["payload"] == "answer"
    assert bob("job.claim")["job"]["payload"] == "input"
    last_seq = SAMPLE["answers"]["events.read"]["cursor"]
    assert bob("lock.acquire", name="docs")["fence"] > last_seq > numbers["fence"]
    assert ann("context.set", key="plan", ifVersion=numbers["version"])["version"] > last_seq

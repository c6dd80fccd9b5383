"""Writes a sample of a Redis store with whichever relay is imported, for test_redis_format.py.

Run it once for each released format, with that release's `relay` folder first on the path:

    PYTHONPATH=RELEASE/relay:tests python write_redis_sample.py > redis-format-N.json
"""

import base64
import json
import tempfile

from support.embedded import embedded
from support.redis import RedisProcess
from support.wire import Team

READS = ["events.read", "context.changes", "job.list", "message.dead"]

with tempfile.TemporaryDirectory() as folder, RedisProcess(folder) as server:
    with embedded(folder, server.url) as relay:
        team = Team(relay, "ann", "bob", "cy", "dee")
        team.ann.send("bob", "acknowledged")
        team.bob("message.ack", ids=[team.bob.recv(lease=60_000)[0]["id"]])
        team.ann.send("bob", "leased")
        team.bob.recv(lease=2_000)
        team.ann.send("bob", {"waiting": "é"}, idempotencyKey="key")
        team.ann.send("bob", "urgent", priority="steer")
        question = team.ann.send("bob", "question", ask=True)["id"]
        team.ann.send("cy", "undeliverable")
        team.boss("session.unregister", name="cy")
        team.dee("sandbox.complete", summary="done", result=42)
        version = team.ann("context.set", key="plan", value=[1, 2])["version"]
        team.ann("context.set", key="draft")
        team.ann("context.delete", key="draft")
        fence = team.ann("lock.acquire", name="src", ttl=2_000)["fence"]
        first = team.ann("job.add", title="first")["id"]
        team.ann("job.add", title="second", payload="input", after=[first])
        team.bob("job.claim")
        team.bob("job.finish", id=first, attempt=1, result="output")
        answers = {method: team.boss(method) for method in READS}
    dumps = {key.decode(): server.client.dump(key) for key in sorted(server.client.keys())}

sample = {
    "session": team.id,
    "tokens": {name: getattr(team, name).token for name in ("boss", "ann", "bob")},
    "numbers": {"question": question, "version": version, "fence": fence},
    "answers": answers,
    "keys": {key: base64.b64encode(dump).decode() for key, dump in dumps.items()},
}
print(json.dumps(sample))

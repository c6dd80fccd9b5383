"""SQLite's journal: a copy of the file from any moment holds all that was committed."""

import random
import shutil
import sqlite3
from contextlib import closing

import pytest
from msgspec import msgpack

from sandbank_relay import Settings
from sandbank_relay.store import open_store
from sandbank_relay.store import steps as s
from sandbank_relay.store.steps import Step

LONG = 600_000
BIG = 2**20


class Nobody:
    def wake(self, session, topics):
        pass


async def open_in(folder, **settings):
    return await open_store(Settings(store=f"sqlite:///{folder}/relay.db", **settings), Nobody())


def by(name, *ops, **options):
    return Step("s", ops, actor=name, nonce=name, **options)


async def create(folder):
    store = await open_in(folder)
    await store.commit([Step("s", [s.Open(n, n) for n in ("orchestrator", "a")], create=True)])
    return store


async def contents(store):
    """Everything, found by taking it."""
    reads = (s.Events(0), s.Count(s.EVENTS), s.Pending())
    drain = (s.Release("x"), s.Release("y"), s.Take(1000, BIG))
    seen, drained = await store.commit([by("a", *reads), by("a", *drain)])
    await store.close()
    return seen.results, drained.results


def random_step(rng, number, ids):
    some = rng.sample(ids[-8:], min(len(ids), 3))
    lease, owner = rng.choice([LONG, LONG, None]), rng.choice("xy")
    send = s.Enqueue("a", b'{"n":%d}' % number, steer=rng.random() < 0.2)
    plain = s.Enqueue("a", b'{"n":%d}' % number)
    keys = [str(rng.choice([number, 1000 + number])), str(2000 + number)]
    choices = {
        "send": by("orchestrator", send, once=str(rng.randrange(200))),
        "take": by("a", s.Take(rng.randint(1, 3), BIG, lease, owner, lease and 4)),
        "ack": by("a", s.Ack(some)),
        "nack": by("a", s.Nack(some, 0)),
        "group": by("orchestrator", s.EnqueueEach([plain, plain], keys)),
        "put": by("a", s.Put("k", "key", b"")),
    }
    return choices[rng.choices(list(choices), [20, 8, 8, 1, 6, 1])[0]]


@pytest.mark.parametrize("seed", range(20))
async def test_a_crash_loses_nothing_even_if_the_limits_are_then_lowered(tmp_path, seed):
    rng, ids = random.Random(seed), []
    store = await create(tmp_path / "live")
    for number in range(rng.randint(20, 120)):
        batch = [random_step(rng, number, ids) for _ in range(rng.randint(1, 3))]
        ids += [outcome.stamp for outcome in await store.commit(batch)]
        if rng.random() < 0.1:
            await store.due()
    await store.commit([by("a", s.Enqueue("a", b"{}")), by("a", s.Enqueue("a", b"{}"))])
    shutil.copytree(tmp_path / "live", tmp_path / "crashed")
    with closing(sqlite3.connect(tmp_path / "live/relay.db")) as db:
        assert db.execute("SELECT count(*) FROM journal").fetchone() > (0,)
    recovered = await open_in(tmp_path / "crashed", max_inbox_messages=1)
    assert await contents(recovered) == await contents(store)


async def test_a_journal_of_format_1_keeps_its_meaning(tmp_path):
    await (await create(tmp_path)).close()

    def step(op, once=None):
        return ["s", [op], [], "a", "a", once, [], False]

    entries = [
        step(["Enqueue", "a", b'{"n":1}', False, True, None, False], "key"),
        step(["Enqueue", "a", b'{"n":2}', True, True, 2**45, False]),
        step(["Take", 1, BIG, 2**45, "x", 5, None, 0, None]),
        step(["Ack", [1]]),
        step(["Emit", "activity", "a", b"{}"]),
    ]
    with closing(sqlite3.connect(tmp_path / "relay.db")) as db, db:
        db.execute("INSERT INTO journal VALUES (?, 7, ?)", (2**20, msgpack.encode(entries)))
    (events, _, pending), drained = await contents(await open_in(tmp_path))
    kinds = ["message.sent", "message.sent", "message.delivered", "message.acked", "activity"]
    assert [(event.at, event.kind) for event in events] == [(7, kind) for kind in kinds]
    assert pending["a"] == 1
    assert drained[-1].messages == [s.Message(2, 7, True, 2, b'{"n":2}')]

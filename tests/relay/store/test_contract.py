"""What every store must do, in the language of steps."""

import asyncio
import json
import time

import pytest

from sandbank_relay import Settings
from sandbank_relay.store import open_store
from sandbank_relay.store import steps as s
from sandbank_relay.store.steps import Refusal, Step

LONG = 60_000
BIG = 2**20


class Harness:
    """A store with one session, which has the inboxes `orchestrator`, `a` and `b`."""

    def __init__(self, url):
        self.url, self.store, self.woken = url, None, []

    def wake(self, session, topics):
        self.woken += [(session, topic) for topic in topics or ["*"]]

    def sessions(self):
        return ["s"]

    async def open(self, **settings):
        if self.store:
            await self.store.close()
        self.store = await open_store(Settings(store=self.url, **settings), self)

    async def create(self, session, *agents, **options):
        ops = [s.Open(name, name) for name in ("orchestrator", *agents)]
        [outcome] = await self.store.commit([Step(session, ops, create=True, **options)])
        return outcome.refusal

    def step(self, *ops, by="a", **options):
        return Step("s", ops, actor=by, nonce=by, **options)

    async def run(self, *ops, **options):
        [outcome] = await self.store.commit([self.step(*ops, **options)])
        return outcome

    async def result(self, op, **options):
        outcome = await self.run(op, **options)
        assert outcome.refusal is None
        return outcome.results[0]

    async def send(self, *numbers, **options):
        steps = [self.step(s.Enqueue("a", body(n), **options), by="b") for n in numbers]
        return [outcome.stamp for outcome in await self.store.commit(steps)]

    async def take(self, limit=100, size=BIG, **options):
        taken = await self.result(s.Take(limit, size, **options))
        return [(json.loads(m.body)["n"], m.attempt) for m in taken.messages]

    async def letters(self):
        letters = [json.loads(r.value) for r in await self.result(s.Since(s.LETTER, 0), by="b")]
        return [(letter["reason"], letter["body"]["n"]) for letter in letters]

    async def sweep(self):
        """Waits until the session is due, and returns the keys of its due records."""
        async with asyncio.timeout(10):
            while "s" not in await self.store.due():
                await asyncio.sleep(0.005)
        return [record.key for record in await self.result(s.Expire(100))]


def body(n):
    return b'{"n":%d}' % n


@pytest.fixture
async def h(empty_store_url):
    harness = Harness(empty_store_url)
    await harness.open()
    await harness.create("s", "a", "b")
    yield harness
    await harness.store.close()


async def test_a_refused_step_writes_nothing_and_spares_its_neighbours(h):
    outcomes = await h.store.commit(
        [
            h.step(s.Put("k", "first", b"1")),
            h.step(s.Put("k", "stale", b"2"), guards=[s.Version("k", "first", 0)]),
            h.step(s.Put("k", "missing", b"3"), guards=[s.Exists("k", "nothing")]),
            h.step(s.Put("k", "many", b"4"), guards=[s.Below("k", "many", 1)]),
            h.step(s.Enqueue("c", body(1), strict=True), s.Put("k", "unknown", b"5")),
            h.step(s.Put("k", "revoked", b"6"), by="c"),
            Step("other", [s.Put("k", "elsewhere", b"7")]),
            h.step(s.Put("k", "first", b"8"), guards=[s.Below("k", "first", 1)]),
        ]
    )
    names = [outcome.refusal and outcome.refusal.value for outcome in outcomes]
    assert names == [None, "stale", "missing", "limit", "unknown_recipient", *["revoked"] * 2, None]
    assert outcomes[4].results == ["c", ["a", "b", "orchestrator"]]
    [record] = await h.result(s.Scan("k"))
    assert (record.key, record.value, record.version) == ("first", b"8", outcomes[-1].stamp)
    assert abs(record.written - time.time() * 1000) < LONG


async def test_records_by_key_and_by_version(h):
    for key in ["b/2", "é", "b/1", "b", "a", "b0", "b/2"]:
        await h.run(s.Put("k", key, b"\xff\x00"), s.Put("kk", key, b""))
    await h.run(s.Delete("k", "a"), s.Delete("k", "never"))
    assert await h.result(s.Keys("k")) == ["b", "b/1", "b/2", "b0", "é"]
    assert [r.key for r in await h.result(s.Scan("k", "b/"))] == ["b/1", "b/2"]
    assert [r.key for r in await h.result(s.Scan("k", "b", after="b", limit=2))] == ["b/1", "b/2"]
    records = await h.result(s.Since("k", 0, "b"))
    assert [r.key for r in records] == ["b/1", "b", "b0", "b/2"]
    assert await h.result(s.Since("k", records[1].version, limit=1)) == records[2:3]
    assert await h.result(s.Count("k")) == s.Tally(5, 10)
    assert (await h.result(s.Get("k", "é"))).value == b"\xff\x00"
    assert await h.result(s.Get("k", "a")) is None


async def test_lists_stop_after_passing_their_size(h):
    for key in "abc":
        await h.run(s.Emit("big", None, b"x" * 5 * BIG), s.Put("k", key, b"x" * 5 * BIG))
    for read in (s.Scan("k"), s.Since("k", 0), s.Events(0)):
        assert len(await h.result(read)) == 2
    await h.send(1, 2, 3)
    assert await h.take(size=len(body(1))) == [(1, 1), (2, 1)]


async def test_steer_first_and_a_window_for_each_priority(h):
    first, *_ = await h.send(1, 2, 3)
    await h.send(4, 5, 6, steer=True)
    window = {"lease": LONG, "owner": "o", "window": 2}
    assert await h.take(**window) == [(4, 1), (5, 1), (1, 1), (2, 1)]
    assert await h.take(**window) == []
    await h.run(s.Ack([first, first, 999]))
    assert await h.take(**window) == [(3, 1)]
    assert await h.result(s.Pending()) == {"orchestrator": 0, "a": 5, "b": 0}


async def test_the_oldest_message_counts_until_it_is_acknowledged(h):
    assert await h.result(s.Oldest()) is None
    first = await h.run(s.Enqueue("a", body(1)))
    await h.take(lease=LONG)
    while (await h.run()).now == first.now:
        pass
    second = await h.run(s.Enqueue("b", body(2), steer=True))
    assert await h.result(s.Oldest()) == first.now
    await h.run(s.Ack([first.stamp]))
    assert await h.result(s.Oldest()) == second.now


async def test_take_between_two_ids(h):
    ids = await h.send(1, 2, 3, 4)
    assert await h.take(after=ids[0], upto=ids[2]) == [(2, 1), (3, 1)]
    assert await h.take() == [(1, 1), (4, 1)]


async def test_an_owner_resumes_what_it_has_not_given_back(h):
    ids = await h.send(1, 2, 3, 4)
    await h.take(3, lease=LONG, owner="o")
    await h.run(s.Nack([ids[1]], LONG))
    await h.open()
    assert await h.take(lease=LONG, owner="o", resume=0) == [(1, 1), (3, 1)]
    assert await h.take(lease=LONG, owner="o", resume=ids[0]) == [(3, 1)]
    assert await h.take(lease=LONG, owner="o", resume=ids[2]) == [(4, 1)]
    await h.run(s.Release("o"))
    assert await h.take() == [(1, 2), (3, 2), (4, 2)]


async def test_deadlines(h):
    ids = await h.send(1, 2)
    await h.take(lease=LONG)
    await h.run(s.Enqueue("a", body(3), ttl=1), s.Extend(ids[:1], 1))
    await h.run(s.Put("k", "soon", b"", 1), s.Put("k", "late", b"", LONG))
    while await h.sweep() != ["soon"]:
        pass
    assert await h.letters() == [("expired", 3)]
    assert await h.take() == [(1, 2)]
    await h.run(s.Delete("k", "soon"))
    assert await h.result(s.Expire(100)) == []
    await h.store.due()  # it may still name the session once
    assert await h.store.due() == []


async def test_a_numbered_question_is_due_once_its_message_is_dead(h):
    put = s.Put(s.QUESTION, "", b"", is_numbered=True)
    id = (await h.run(s.Enqueue("b", body(1)), put)).stamp
    assert await h.result(s.Unacked("b", [id, id + 1])) == [id]
    assert (await h.run(guards=[s.Holds("b", [id])])).refusal is None
    await h.run(s.Close("b"))
    assert (await h.run(guards=[s.Holds("b", [id])])).refusal is Refusal.STALE
    assert await h.sweep() == [s.numbered("", id)]


async def test_a_prefix_is_unchanged_until_something_is_put_under_it(h):
    since = (await h.run(s.Put("k", "a/1", b""))).stamp
    await h.run(s.Put("k", "b/1", b""), s.Delete("k", "a/1"))
    assert (await h.run(guards=[s.Unchanged("k", "a/", since)])).refusal is None
    assert (await h.run(guards=[s.Unchanged("k", "b/", since)])).refusal is Refusal.STALE


async def test_a_budget_is_spent_by_what_is_sent(h):
    await h.run(s.Budget("a", 2))
    assert (await h.run(s.Enqueue("c", body(1), strict=True))).refusal is Refusal.UNKNOWN_RECIPIENT
    await h.run(s.Enqueue("b", body(1)))
    await h.open()
    await h.run(s.Broadcast(body(2)))
    for op in (s.Enqueue("b", body(3)), s.Broadcast(body(3))):
        assert (await h.run(op)).refusal is Refusal.BUDGET
    await h.run(s.Budget("a", None))
    assert (await h.run(s.Enqueue("b", body(4)))).refusal is None


async def test_the_tenth_lost_lease_and_a_closed_inbox_make_letters(h):
    ids = await h.send(1, 2, 3, 4)
    for attempt in range(1, 11):
        assert await h.take(1, lease=LONG) == [(1, attempt)]
        await h.run(s.Nack(ids[:1], 0) if attempt % 2 else s.Open("a", "a"))
    await h.take(2, lease=LONG)
    await h.run(s.Nack([ids[2]], LONG))
    await h.run(s.Close("a"), by="b")
    assert await h.letters() == [("attempts", 1), *(("recipient_gone", n) for n in (2, 3, 4))]
    await h.run(s.Open("a", "a"), by="b")
    assert await h.take() == []


async def test_full_and_sealed_inboxes(h):
    await h.open(max_inbox_messages=1, max_inbox_steer=1, max_inbox_bytes=20)
    await h.send(1)
    assert (await h.run(s.Enqueue("a", body(2)))).refusal is Refusal.INBOX_FULL
    assert (await h.run(s.Enqueue("a", b"x" * 20, steer=True))).refusal is Refusal.INBOX_FULL
    assert (await h.run(guards=[s.Fits("a", 0, 2, 1)])).refusal is Refusal.INBOX_FULL
    assert await h.result(s.Broadcast(body(3)), by="b") == ["a"]
    await h.run(s.Seal("a"))
    assert (await h.run(s.Enqueue("a", b"{}", True, True))).refusal is Refusal.RECIPIENT_GONE
    await h.send(4, steer=True)
    await h.run(s.Enqueue("nobody", body(5), steer=True))
    assert await h.result(s.Pending()) == {"orchestrator": 2, "a": 2, "b": 0}


async def test_a_key_is_kept_for_the_next_ten_thousand_and_goes_with_its_inbox(h):
    def keyed(key, by="a"):
        return h.step(s.Emit("e", by, b"{}"), once=str(key), by=by)

    first, again, other = await h.store.commit([keyed("k"), keyed("k"), keyed("k", "b")])
    assert first.stamp == again.stamp != other.stamp
    await h.store.commit([keyed(n) for n in range(10_000)])
    await h.open()
    kept, _, forgotten = await h.store.commit([keyed("k"), keyed("one more"), keyed("k")])
    assert kept.stamp == first.stamp != forgotten.stamp
    await h.run(s.Close("a"), s.Open("a", "a"), by="b")
    assert (await h.store.commit([keyed("k")]))[0].stamp > forgotten.stamp


async def test_a_repeated_broadcast_gives_its_first_result(h):
    await h.open(max_inbox_messages=1)
    await h.send(1)
    for _ in range(2):
        assert await h.result(s.Broadcast(body(2)), by="b", once="k") == ["a"]


async def test_history_forgets_its_oldest(h):
    await h.open(max_history_events=3, max_history_bytes=100)
    stamps = [
        (await h.run(s.Emit("e", None, b"{}"), s.Put(s.TOMBSTONE, str(n), b"x" * 40))).stamp
        for n in range(5)
    ]
    assert [event.seq for event in await h.result(s.Events(0))] == stamps[2:]
    assert await h.result(s.Count(s.EVENTS)) == s.Tally(3, 6, stamps[1])
    assert await h.result(s.Keys(s.TOMBSTONE)) == ["3", "4"]
    assert await h.result(s.Count(s.TOMBSTONE)) == s.Tally(2, 80, stamps[2])


async def test_dead_letters_are_trimmed_only_if_the_operator_has_limited_history(h):
    async def bury(*numbers):
        await h.send(*numbers)
        await h.run(s.Bury("a"))
        return [number for _, number in await h.letters()]

    await h.store.close()
    defaults = Settings(store=h.url)
    vars(defaults)["max_history_events"] = 2  # as if the default were this low
    h.store = await open_store(defaults, h)
    assert await bury(1, 2, 3) == [1, 2, 3]
    await h.open(max_history_events=2)
    assert await bury(4) == [3, 4]


async def test_a_commit_wakes_its_topics(h):
    h.woken.clear()
    await h.run(s.Enqueue("b", body(1)), wakes=["mine"])
    await h.run(guards=[s.Exists("k", "nothing")], wakes=["refused"])
    assert {topic for _, topic in h.woken} - {"*"} == {s.inbox_topic("b"), s.EVENTS, "mine"}


async def test_at_the_limit_a_new_session_is_refused(h):
    assert await h.create("t", max_sessions=2) is None
    assert await h.create("{u}", max_sessions=2) is Refusal.SESSIONS
    assert await h.store.sessions("", 10) == ["s", "t"]
    assert await h.store.sessions("s", 10) == ["t"]


async def test_an_unused_session_is_purged_whole(h):
    await h.send(1)
    await h.run(s.Put("k", "key", b""), once="k")
    await h.store.purge()
    assert await h.store.sessions("", 10) == ["s"]
    await h.open(session_ttl=0.001)
    async with asyncio.timeout(10):
        while await h.store.sessions("", 10):
            await h.store.purge()
    await h.create("s", "a")
    outcome = await h.run(s.Keys("k"), s.Events(0), s.Take(1, BIG), once="k")
    assert outcome.results == [[], [], s.Taken([])]

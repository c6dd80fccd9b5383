"""Locks on paths."""

import pytest

from sandbank_relay import limits
from support.wire import LONG, reason


def lock(agent, name, **params):
    return agent("lock.acquire", name=name, **params)


def holders(crew):
    return {row["name"]: row["holder"] for row in crew.boss("lock.list")["locks"]}


@pytest.mark.parametrize("held", ["src/api", "./src//api/", "/src/x/../api"])
def test_a_lock_excludes_what_is_above_and_below(crew, held):
    lock(crew.ann, held)
    for path in [".", "..", "src", "src/api", "src/api/a.py"]:
        assert lock(crew.bob, path) == {"acquired": False, "holder": "ann"}
    for path in ["src/api2", "src/ap", "src/API"]:
        assert lock(crew.bob, path)["acquired"]


def test_own_locks_neither_block_nor_hide_those_of_others(crew):
    for number in range(10):
        lock(crew.ann, f"src/{number}")
    lock(crew.bob, "src/z")
    assert lock(crew.ann, "src") == {"acquired": False, "holder": "bob"}
    crew.bob("lock.release", name="src/z")
    assert lock(crew.ann, "src")["acquired"]
    assert lock(crew.ann, "src/z")["acquired"]
    crew.ann("lock.release", name="src")
    assert not lock(crew.bob, "src/z")["acquired"]


def test_a_fence_lasts_through_renewals_and_rises_with_each_new_hold(crew):
    first = lock(crew.ann, "a")
    assert lock(crew.ann, "a") == lock(crew.ann, "a", ttl=50) == first
    second = lock(crew.bob, "a", wait=LONG)
    crew.ann("lock.release", name="a")
    assert holders(crew) == {"a": "bob"}
    crew.bob("lock.release", name="a")
    assert first["fence"] < second["fence"] < lock(crew.bob, "a")["fence"]


@pytest.mark.parametrize(("held", "wanted"), [("a", "a"), ("a", "a/b/c"), ("a/b/c", ".")])
def test_a_release_wakes_those_above_and_below(crew, held, wanted):
    lock(crew.ann, held)
    with crew.bob.waiting("lock.acquire", name=wanted) as taken:
        crew.ann("lock.release", name=held)
        assert taken.result()["acquired"]


def test_a_waiter_that_completes_gets_no_lock(crew):
    lock(crew.ann, "a")
    with crew.bob.waiting("lock.acquire", name="a") as taken:
        crew.boss("sandbox.complete", name="bob")
        assert reason(taken.result) == "completed"


def test_locks_are_limited_but_still_renewed(crew, monkeypatch):
    monkeypatch.setattr(limits, "LOCKS", 2)
    first = lock(crew.ann, "a")
    lock(crew.ann, "b")
    assert reason(lock, crew.bob, "c") == "limit"
    assert lock(crew.ann, "a") == first
    crew.ann("lock.release", name="b")
    assert lock(crew.bob, "c")["acquired"]

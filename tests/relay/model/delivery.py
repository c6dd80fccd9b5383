"""Rules for mail and context."""

import itertools
import time
from operator import itemgetter

from hypothesis import strategies as st
from hypothesis.stateful import invariant, precondition, rule

from .answers import rising
from .machine import AGENTS, HOUR, Machine, Wait, agents, keys
from .model import ATTEMPTS, BOSS, Model

callers = st.sampled_from([*AGENTS, BOSS])
priorities = st.sampled_from(["normal", "normal", "steer"])
CONTEXT_KEYS = ["x", "y"]


class Delivery(Machine):
    def __init__(self, nodes):
        super().__init__(nodes, Model())
        self.numbers = itertools.count()
        self.seen = []  # (reader, id) of every delivery, settled or not

    def waits(self, agent, other):
        yield from super().waits(agent, other)
        yield Wait(other, "message.recv", {"limit": 1, "lease": HOUR}, itemgetter("messages"))

    def mail(self, priority, key):
        payload = next(self.numbers)
        return {"type": "note", "payload": payload, "priority": priority, "idempotencyKey": key}

    def take(self, name, **params):
        ids = [message["id"] for message in self.both(name, "message.recv", **params)["messages"]]
        self.seen += [(name, id) for id in ids]
        return ids

    def some_seen(self, data):
        """A reader, and ids that it was given: the latest are the likeliest."""
        name, id = data.draw(st.sampled_from(self.seen[::-1]))
        own = [id for reader, id in self.seen if reader == name]
        return name, [id, *data.draw(st.lists(st.sampled_from(own), max_size=2))]

    def filled(self):
        return [name for name, inbox in self.model.inboxes.items() if inbox]

    @rule(
        name=callers,
        to=st.sampled_from([*AGENTS, BOSS, "nobody"]),
        mails=st.lists(st.tuples(priorities, keys), min_size=1, max_size=4),
        strict=st.booleans(),
    )
    def send(self, name, to, mails, strict):
        for mail in mails:
            self.both(name, "message.send", to=to, strict=strict, **self.mail(*mail))

    @rule(name=callers, priority=priorities, key=keys)
    def broadcast(self, name, priority, key):
        self.with_waiters(name, name, "message.broadcast", **self.mail(priority, key))

    @rule(name=callers, limit=st.integers(1, 6))
    def receive(self, name, limit):
        self.take(name, limit=limit)

    @precondition(filled)
    @rule(data=st.data(), limit=st.integers(1, 3), keyed=st.booleans(), times=st.integers(1, 2))
    def lease(self, data, limit, keyed, times):
        name = data.draw(st.sampled_from(self.filled()))
        for _ in range(times):
            self.take(name, limit=limit, lease=HOUR, idempotencyKey=str(limit) if keyed else None)

    @precondition(lambda self: self.seen)
    @rule(data=st.data(), method=st.sampled_from(["message.ack", "message.nack"]))
    def settle(self, data, method):
        name, ids = self.some_seen(data)
        self.both(name, method, ids=ids)

    @precondition(lambda self: self.seen)
    @rule(data=st.data())
    def acknowledge_with_the_next_lease(self, data):
        name, ids = self.some_seen(data)
        self.take(name, limit=2, lease=HOUR, ack=ids)

    @precondition(lambda self: self.seen)
    @rule(data=st.data())
    def outlive_leases(self, data):
        name, ids = self.some_seen(data)
        self.relay(name, "message.extend", ids=ids, lease=1)
        time.sleep(0.005)
        self.model.message_nack(name, ids)
        self.take(name, limit=1, lease=HOUR)

    @precondition(filled)
    @rule(data=st.data(), times=st.integers(ATTEMPTS - 2, ATTEMPTS))
    def fail_again_and_again(self, data, times):
        name = data.draw(st.sampled_from(self.filled()))
        for _ in range(times):
            self.both(name, "message.nack", ids=self.take(name, limit=1, lease=HOUR))

    @rule(
        data=st.data(),
        name=agents,
        key=st.sampled_from(CONTEXT_KEYS),
        once=keys,
        deletes=st.lists(st.sampled_from([False, False, True]), min_size=1, max_size=3),
    )
    def write(self, data, name, key, once, deletes):
        for delete in deletes:
            current = self.model.context_get(name, key)["version"]
            version = data.draw(st.sampled_from([None, current, 0, *self.model.versions[-2:]]))
            params = {"key": key, "ifVersion": version, "idempotencyKey": once}
            if delete:
                self.both(name, "context.delete", **params)
            else:
                self.both(name, "context.set", value=next(self.numbers), **params)

    @invariant()
    def the_context_agrees(self):
        for key in CONTEXT_KEYS:
            self.both(BOSS, "context.get", key=key)
        assert rising(self.model.versions)

    @invariant()
    def the_dead_letters_agree(self):
        letters = self.relay(BOSS, "message.dead", limit=1000)["letters"]
        found = [(each["message"]["payload"], each["inbox"], each["reason"]) for each in letters]
        assert sorted(found) == sorted(self.model.letters)

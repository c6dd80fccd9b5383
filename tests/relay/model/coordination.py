"""Rules for questions, locks and jobs."""

import itertools
from operator import itemgetter

from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, precondition, rule

from support.relay import until
from support.wire import OK

from .answers import agree, rising
from .coordination_model import CoordinationModel, overlap, parts
from .machine import AGENTS, HOUR, Machine, Wait, agents, keys
from .model import BOSS

PATHS = ["src/a.py", "src", "src2", "src/b.py", "./src/", "/src/a.py", "."]
paths = st.sampled_from(PATHS)


class Coordination(Machine):
    def __init__(self, nodes):
        super().__init__(nodes, CoordinationModel())
        self.numbers = itertools.count()
        self.claims = []  # (agent, id, attempt) of every claim, held or lost
        self.finishes = set()  # those of them whose finish was accepted

    def waits(self, agent, other):
        yield from super().waits(agent, other)
        yield Wait(other, "job.claim", {"lease": HOUR}, lambda a: a["job"] or not a["open"])
        for path in PATHS[:4]:
            yield Wait(other, "lock.acquire", {"name": path, "ttl": HOUR}, itemgetter("acquired"))
        for id, question in self.model.questions.items():
            if question.asker not in (None, agent) and not question.outcome:
                yield Wait(question.asker, "message.await", {"id": id}, itemgetter("reply"))

    def compare(self, actual, name, method, params):
        answer = super().compare(actual, name, method, params)
        if job := answer.get("job"):
            self.claims.insert(0, (name, job["id"], job["attempt"]))
        return answer

    @initialize(data=st.data())
    def give_everyone_something_to_lose(self, data):
        for name, other, path in zip(AGENTS, "bca", ("src/a.py", "src2", "src/b.py"), strict=True):
            self.add_job(data, max_attempts=2, key=None)
            self.claim(name)
            self.acquire(name, path)
            self.ask(name, other, key=None)

    @rule(name=agents, to=agents, key=keys)
    def ask(self, name, to, key):
        mail = {"type": "question", "payload": next(self.numbers), "idempotencyKey": key}
        self.both(name, "message.send", to=to, ask=True, **mail)

    @rule(name=agents, lease=st.sampled_from([None, HOUR]))
    def receive(self, name, lease):
        self.both(name, "message.recv", limit=2, lease=lease)

    @rule(data=st.data(), stranger=st.none() | agents)
    def reply(self, data, stranger):
        id = data.draw(st.sampled_from(list(self.model.questions)[::-1]))
        name = stranger or self.model.questions[id].recipient or BOSS
        self.with_waiters(name, name, "message.reply", id=id, payload=next(self.numbers))
        self.both(name, "message.await", id=id)

    @rule(name=agents, path=paths)
    def acquire(self, name, path):
        self.both(name, "lock.acquire", name=path, ttl=HOUR)

    @precondition(lambda self: self.model.locks)
    @rule(data=st.data(), stranger=st.none() | agents)
    def release(self, data, stranger):
        lock = data.draw(st.sampled_from(list(self.model.locks.values())))
        name = stranger or lock["holder"]
        self.with_waiters(name, name, "lock.release", name=lock["name"])

    @precondition(lambda self: self.model.locks)
    @rule(data=st.data())
    def outlive_a_lock(self, data):
        lock = self.model.locks.pop(data.draw(st.sampled_from(list(self.model.locks))))
        self.relay(lock["holder"], "lock.acquire", name=lock["name"], ttl=1)
        until(lambda: len(self.relay(BOSS, "lock.list")["locks"]) == len(self.model.locks))

    @rule(data=st.data(), max_attempts=st.integers(1, 3), key=keys)
    def add_job(self, data, max_attempts, key):
        after = [id for id in list(self.model.jobs)[-3:] if data.draw(st.integers(0, 3)) == 3]
        params = {"after": after, "maxAttempts": max_attempts, "idempotencyKey": key}
        self.both(BOSS, "job.add", title="job", **params)

    @rule(name=agents)
    def claim(self, name):
        self.both(name, "job.claim", lease=HOUR)

    @rule(data=st.data(), status=st.sampled_from(["success", "success", "failure"]))
    def finish(self, data, status):
        claim = name, id, attempt = data.draw(st.sampled_from(self.claims))
        params = {"id": id, "attempt": attempt, "status": status, "result": next(self.numbers)}
        if self.with_waiters(name, name, "job.finish", **params) == OK:
            self.finishes.add(claim)

    @rule(data=st.data())
    def outlive_a_claim(self, data):
        name, id, attempt = data.draw(st.sampled_from(self.claims))
        if self.both(name, "job.extend", id=id, attempt=attempt, lease=1) == OK:
            self.model.lose_claims(self.model.jobs[id])
            until(lambda: agree(self.model.job_list(BOSS), self.relay(BOSS, "job.list")))

    @invariant()
    def overlapping_paths_have_one_holder(self):
        locks = sorted(self.relay(BOSS, "lock.list")["locks"], key=itemgetter("name"))
        for one, other in itertools.combinations(locks, 2):
            if overlap(parts(one["name"]), parts(other["name"])):
                assert one["holder"] == other["holder"]
        assert agree(sorted(self.model.locks.values(), key=itemgetter("name")), locks)
        assert rising(self.model.fences)

    @invariant()
    def a_job_is_finished_once(self):
        self.both(BOSS, "job.list")
        assert len({id for _, id, _ in self.finishes}) == len(self.finishes)

    @invariant()
    def a_question_has_its_outcome(self):
        """Each step looks at another."""
        id, question = list(self.model.questions.items())[self.calls % len(self.model.questions)]
        self.both(question.asker or BOSS, "message.await", id=id)

"""The model's questions, locks and jobs."""

from dataclasses import dataclass, field

from support.wire import OK

from .answers import Chosen, OneOf, refused
from .model import Model

ENDED = ("success", "failure", "cancelled")


@dataclass
class Question:
    asker: str | None
    recipient: str | None
    outcome: dict | None = None

    def settle(self, outcome):
        self.outcome = self.outcome or outcome


@dataclass(eq=False)
class Job:
    after: list["Job"]
    max_attempts: int
    id: Chosen = field(default_factory=Chosen)
    place: tuple[int, ...] = ()  # in the queue
    attempt: int = 0
    holder: str | None = None
    status: str | None = None
    finisher: str | None = None
    result: int | None = None

    @property
    def state(self):
        before = {job.state for job in self.after}
        if before & {"failure", "cancelled"}:
            return "cancelled"
        if before - {"success"}:
            return "blocked"
        return self.status or ("claimed" if self.holder else "ready")


def parts(path):
    return tuple(part for part in path.split("/") if part not in ("", "."))


def overlap(one, other):
    return all(a == b for a, b in zip(one, other, strict=False))


class CoordinationModel(Model):
    def __init__(self):
        super().__init__()
        self.questions, self.locks, self.fences, self.jobs = {}, {}, [], {}
        self.losses = 0

    # Questions

    def message_send(self, caller, to, ask, **mail):
        answer = super().message_send(caller, to, strict=ask, **mail)
        if ask and answer == OK:
            self.questions[self.changed.id] = Question(caller, to)
            return OK | {"id": self.changed.id}
        return answer

    def message_reply(self, caller, id, payload):
        if self.questions[id].recipient != caller:
            return refused("not_found")
        self.questions[id].settle({"reply": {"from": caller, "payload": payload}})
        return self.message_ack(caller, [id])

    def message_await(self, caller, id):
        if self.questions[id].asker != caller:
            return refused("not_found")
        return self.questions[id].outcome or {"reply": None}

    # Locks

    def lock_acquire(self, caller, name, ttl):
        if caller in self.completions:
            return refused("completed")
        path = parts(name)
        holders = {lock["holder"] for held, lock in self.locks.items() if overlap(held, path)}
        if others := holders - {caller}:
            return {"acquired": False, "holder": OneOf(others)}
        if path not in self.locks:
            self.fences.append(fence := Chosen())
            self.locks[path] = {"name": "/".join(path) or ".", "holder": caller, "fence": fence}
        return {"acquired": True, "fence": self.locks[path]["fence"]}

    def lock_release(self, caller, name):
        if self.locks.get(parts(name), {}).get("holder") == caller:
            del self.locks[parts(name)]
        return OK

    # Jobs

    def job_add(self, caller, title, after, maxAttempts):
        job = self.changed = Job([self.jobs[id] for id in after], maxAttempts)
        self.jobs[job.id] = job
        job.place = (len(self.jobs),)
        return {"id": job.id}

    def job_claim(self, caller, lease):
        if caller in self.completions:
            return refused("completed")
        for job in sorted(self.jobs.values(), key=lambda job: job.place):
            if job.state == "ready":
                job.holder, job.attempt = caller, job.attempt + 1
                claimed = {"id": job.id, "attempt": job.attempt, "holder": caller}
                return {"job": claimed, "open": self.open_jobs()}
        return {"job": None, "open": self.open_jobs()}

    def job_extend(self, caller, id, attempt, lease):
        job = self.jobs[id]
        return OK if (job.holder, job.attempt) == (caller, attempt) else refused("conflict")

    def job_finish(self, caller, id, attempt, status, result):
        job = self.jobs[id]
        if (job.holder, job.attempt) == (caller, attempt):
            job.holder, job.finisher, job.status, job.result = None, caller, status, result
        return OK if (job.finisher, job.attempt) == (caller, attempt) else refused("conflict")

    def job_list(self, caller):
        jobs = [{"id": j.id, "state": j.state, "result": j.result} for j in self.jobs.values()]
        return {"jobs": jobs, "open": self.open_jobs()}

    def open_jobs(self):
        return sum(job.state not in ENDED for job in self.jobs.values())

    def lose_claims(self, *jobs):
        self.losses += 1
        for job in jobs:
            job.holder, job.place = None, (len(self.jobs), self.losses, job.place[-1])
            if job.attempt == job.max_attempts:
                job.status = "failure"

    # What an agent's end frees

    def sandbox_complete(self, caller, name, status):
        self.free(name, spared=[])
        return super().sandbox_complete(caller, name, status)

    def sandbox_restart(self, caller, name, token):
        self.free(name, spared=[message.id for message in self.inboxes[name]])
        return super().sandbox_restart(caller, name, token)

    def session_unregister(self, caller, name):
        answer = super().session_unregister(caller, name)
        for question in self.questions.values():  # the name's next agent is a stranger to them
            if question.asker == name:
                question.asker = None
            if question.recipient == name:
                question.recipient = None
        return answer

    def free(self, name, spared):
        self.locks = {path: lock for path, lock in self.locks.items() if lock["holder"] != name}
        self.lose_claims(*(job for job in self.jobs.values() if job.holder == name))
        for id, question in self.questions.items():
            if question.recipient == name and id not in spared:
                question.settle(refused("recipient_gone"))

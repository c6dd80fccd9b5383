"""The records that describe a session and its agents, as they are stored."""

from typing import NamedTuple

from msgspec import UNSET, Raw, Struct, UnsetType
from msgspec.json import decode, encode

from ..node.scope import Scope
from ..rpc import errors
from ..store.steps import Delete, Get, Guard, Put, Record, Version

SESSION = "session"  # one, under the empty key
AGENT = "agent"  # by name, while it is registered
TOKEN = "token"  # by the hash of an agent's token
COMPLETION = "completion"  # by name; unregistering moves it to the departed
LIVENESS_DEADLINE = "vigil"  # by name: due when an agent may have been silent for `lostAfter`
PROPOSAL = "proposal"  # by name: the success that a reviewed agent claims, until it is completed
REPORT = "report"  # one, under the empty key: the latest `session.report`
SUPERVISOR = "supervisor"  # one, under the empty key: `lostAfter` of the last `session.supervise`
KEPT = "kept"  # by name: the ids of its latest `message.keep`

LOCK = "lock"  # by path; due when it runs out
HOLDING = "holding"  # by agent: the locks and jobs that it holds, and the questions put to it
PENDING_CLEANUP = "estate"  # numbered, and due at once: holdings that are yet to be freed

# All by the job's number.
JOB = "job"  # its state; due when its claim runs out
JOB_SPEC = "job_spec"
JOB_RESULT = "job_result"
JOB_READY = "job_ready"  # after a failed attempt, preceded by its place in the queue and a space
JOB_OPEN = "job_open"
FAILED_JOB = "failed_job"
JOB_DEPENDENT = "job_dependent"  # then a space, and the number of a job that waits for it

GET_SESSION = Get(SESSION, "")
GET_SUPERVISOR = Get(SUPERVISOR, "")


class SessionRecord(Struct):
    nonce: str
    token_hash: str | None
    closed: bool = False
    created: int | None = None  # None until the first close: the record's time is the same
    counts_failures: bool = False  # False in a session from before failures were indexed


class TokenRecord(Struct):
    name: str
    nonce: str


class AgentRecord(Struct):
    """`nonce` changes with each process; `order` is the clock at registration."""

    order: int
    sandbox_id: str
    parent: str | None
    nonce: str
    token_hash: str | None
    lost_after: int | None
    status: str | None = None
    summary: Raw = Raw(b"null")
    is_reviewed: bool = False


class Completion(Struct):
    """`reason` is None if the agent gave itself this result. Format 1 did not store the field."""

    name: str
    status: str
    summary: Raw
    result: Raw
    timestamp: str
    reason: str | UnsetType | None = UNSET


class Departure(Completion):
    """What stays of an unregistered agent. Format 1 stored only its completion."""

    parent: str | None = None
    registered: int = 0


class Agent(NamedTuple):
    """An agent's record, with the version and time at which it was last written."""

    name: str
    version: int
    changed: int
    record: AgentRecord

    @classmethod
    def of(cls, stored: Record) -> "Agent":
        return cls(
            stored.key, stored.version, stored.written, decode(stored.value, type=AgentRecord)
        )

    @property
    def running(self) -> bool:
        return self.record.status is None

    def unchanged(self) -> Version:
        return Version(AGENT, self.name, self.version)

    def save(self) -> Put:
        return Put(AGENT, self.name, encode(self.record))


def session_of(stored: Record) -> SessionRecord:
    return decode(stored.value, type=SessionRecord)


def completion_topic(name: str) -> str:
    return "completed " + name


class Member(NamedTuple):
    """The caller's agent record, from the result of `read`. The orchestrator has no record."""

    stored: Record | None

    @staticmethod
    def read(scope: Scope) -> Get:
        return Get(AGENT, scope.caller.name)

    @property
    def has_completed(self) -> bool:
        return self.stored is not None and not Agent.of(self.stored).running

    def still_running(self) -> list[Guard]:
        """Raises if the agent has completed. Returns guards that fail if it does so meanwhile."""
        if self.stored is None:
            return []
        agent = Agent.of(self.stored)
        if not agent.running:
            raise errors.refused(
                "completed", f"{agent.name!r} has completed, so it cannot take a lock or a job"
            )
        return [agent.unchanged()]

    def was_there_at(self, stamp: int) -> bool:
        """Whether the caller was registered by then. If not, an earlier agent had its name."""
        return self.stored is None or stamp >= Agent.of(self.stored).record.order


def holdings_of(name: str) -> str:
    return name + "\t"  # no name holds a control character


def add_holding(name: str, kind: str, key: str = "") -> Put:
    """Notes that an agent holds this record. Without a key, it is the step's numbered record."""
    return Put(HOLDING, f"{holdings_of(name)}{kind}\t{key}", b"", is_numbered=not key)


def remove_holding(name: str, kind: str, key: str) -> Delete:
    return Delete(HOLDING, add_holding(name, kind, key).key)


def session_state(
    session: SessionRecord, supervisor: Record | None, now: int, ms_since_outage: int
) -> str:
    """Returns `closed`, `interrupted` if the session's supervisor has gone silent, or `open`.

    Silence counts only since the relay's last outage, during which no supervisor could call.
    """
    if session.closed:
        return "closed"
    if supervisor:
        silence = min(now - supervisor.written, ms_since_outage)
        if silence > decode(supervisor.value, type=float):
            return "interrupted"
    return "open"

"""The language in which the relay talks to a store.

A session holds inboxes, records and a log of events, and counts up one clock. A `Step` is all or
nothing: if its guards hold, its operations run in order. Of those only the first may still refuse,
because a Redis script cannot roll back.

A step's *stamp* is the next value of the clock. It is the `seq` of the step's first event, and so
the id of a message that it sends, and it is the version of every record that it puts.
Times are the store's, in milliseconds since 1970.
"""

import enum
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from msgspec import Raw, Struct

from .. import limits

T = TypeVar("T")

ORCHESTRATOR = "orchestrator"

LETTER = "letter"  # counts as history only if `Settings.trims_dead_letters`

# Kinds of record that are history: past the limits on history, the oldest are forgotten.
TOMBSTONE = "tombstone"
DEPARTED = "departed"
SUBSCRIBER = "subscriber"
ANSWER = "answer"
CLAIM_KEY = "claim_key"
JOB_ATTEMPT = "job_attempt"
ABANDONED = "abandoned"
FAILED_AGENT = "failed_agent"
HISTORY = (
    TOMBSTONE,
    DEPARTED,
    SUBSCRIBER,
    ANSWER,
    CLAIM_KEY,
    JOB_ATTEMPT,
    ABANDONED,
    FAILED_AGENT,
)

QUESTION = "question"  # numbered like its message, and due once that is a dead letter

EVENTS = "events"  # the topic that new events wake, and the name of their tally


def inbox_topic(name: str) -> str:
    """Woken when that inbox may have something to take."""
    return "inbox " + name


def numbered(key: str, number: int) -> str:
    """Such keys sort by their numbers."""
    return f"{key}{number:016}"


class Data(Struct, array_like=True, gc=False):
    """The base of what goes to and comes from a store."""


class Record(Data):
    kind: str
    key: str
    version: int
    written: int
    due: int | None
    value: bytes


class Tally(Data):
    count: int = 0
    size: int = 0
    forgotten: int = 0  # the highest version or seq that was trimmed


class Event(Data):
    seq: int
    at: int
    kind: str
    agent: str | None
    data: bytes


class Message(Data):
    id: int
    at: int
    steer: bool
    attempt: int
    body: bytes


class Letter(Struct):
    """The value of a dead letter's record. Its key and version are the seq of `message.dead`."""

    inbox: str
    reason: str
    id: int
    at: int
    steer: bool
    attempt: int
    body: Raw


class Taken(Data):
    messages: list[Message]
    again: bool = False  # these were already leased to the owner


class Guard(Data, tag=True):
    """A condition without which a step is refused."""


class Version(Guard):
    """The record has this version; 0 stands for no record."""

    kind: str
    key: str
    version: int


class Unchanged(Guard):
    """No record with this prefix has a version after `since`."""

    kind: str
    prefix: str
    since: int


class Holds(Guard):
    """These messages are all still in the inbox."""

    inbox: str
    ids: list[int]


class Exists(Guard):
    kind: str
    key: str


class Below(Guard):
    """Putting this record would leave at most `limit` of its kind."""

    kind: str
    key: str
    limit: int


class Room(Guard):
    """With `size` more bytes, the values of this kind would have at most `limit` in all."""

    kind: str
    size: int
    limit: int


class Fits(Guard):
    """A strict `Enqueue` would be accepted for this many messages, of this size in all."""

    inbox: str
    normal: int
    steer: int
    size: int


class Op(Data, Generic[T], tag=True):
    """An operation, whose result is a T."""


class Read(Op[T]):
    """An operation that changes nothing. Lists stop after passing `limits.PAGE_BYTES`."""


class Get(Read[Record | None]):
    kind: str
    key: str


class Scan(Read[list[Record]]):
    """Records by key, from the first after `after`, which is empty or has the prefix."""

    kind: str
    prefix: str = ""
    after: str = ""
    limit: int = limits.PAGE_ITEMS


class Keys(Read[list[str]]):
    """All keys with this prefix, in order."""

    kind: str
    prefix: str = ""


class Since(Read[list[Record]]):
    """Records by version, from the first after `after`."""

    kind: str
    after: int
    prefix: str = ""
    limit: int = limits.PAGE_ITEMS


class Count(Read[Tally]):
    kind: str


class Events(Read[list[Event]]):
    after: int
    limit: int = limits.PAGE_ITEMS


class Pending(Read[dict[str, int]]):
    """For each inbox, the number of its messages."""


class Oldest(Read[int | None]):
    """When the oldest message that is still in an inbox was accepted."""


class Unacked(Read[list[int]]):
    """Those of these messages that are still in the inbox, in order."""

    inbox: str
    ids: list[int]


class Waiting(Read[list[int]]):
    """The ids of the oldest messages in this inbox that nobody holds a lease on, in order."""

    inbox: str
    limit: int


class Used(Read[int]):
    """When the session was last written to."""


class Put(Op[None]):
    """With `due_in`, `Expire` lists the record from that many milliseconds on.

    If `is_numbered`, its key is `numbered(key, stamp)`.
    """

    kind: str
    key: str
    value: bytes
    due_in: int | None = None
    is_numbered: bool = False


class Delete(Op[None]):
    kind: str
    key: str


class Emit(Op[None]):
    kind: str
    agent: str | None
    data: bytes


class Open(Op[None]):
    """Makes an inbox. One that exists gets the new nonce, and its leases end."""

    inbox: str
    nonce: str


class Seal(Op[None]):
    """From now on the inbox refuses strict sends."""

    inbox: str


class Budget(Op[None]):
    """Sets how many more times this inbox's owner may `Enqueue` or `Broadcast`."""

    inbox: str
    sends: int | None


class Bury(Op[None]):
    """Makes dead letters of all the messages in an inbox, which stays."""

    inbox: str


class Close(Op[None]):
    """Removes an inbox and its idempotency keys. Its messages become dead letters."""

    inbox: str


class Enqueue(Op[None]):
    """Emits `message.sent`. Unless `strict`, an unknown inbox means the orchestrator's.

    Unless `is_free`, it counts against the actor's `Budget`.
    """

    inbox: str
    body: bytes
    steer: bool = False
    strict: bool = False
    ttl: int | None = None
    is_free: bool = False


class EnqueueEach(Op[list["int | Outcome"]]):
    """Runs each message as a step of its own, with its `once` key. It must be a step's only op.

    For each message, it gives the id, or else the outcome that refused it.
    """

    messages: list[Enqueue]
    keys: list[str | None]


class Broadcast(Op[list[str]]):
    """Enqueues for all but the actor, under one event. Gives the names of the full inboxes."""

    body: bytes
    steer: bool = False


class Take(Op[Taken]):
    """Takes the actor's next messages, steer first, and emits `message.delivered`.

    Without `lease`, the messages leave the inbox. With `window`, `owner` holds at most that many of
    each priority. With `resume`, the messages after that id which `owner` still holds are leased
    anew and returned instead, if there are any. `after` and `upto` bound the ids. Taking stops at
    the message that exceeds `size` bytes.
    """

    limit: int
    size: int
    lease: int | None = None
    owner: str = ""
    window: int | None = None
    resume: int | None = None
    after: int = 0
    upto: int | None = None


class Ack(Op[None]):
    """Removes these from the actor's inbox, and emits `message.acked`."""

    ids: list[int]


class Nack(Op[None]):
    """Takes these messages from their holders now, and makes them ready again after `delay`."""

    ids: list[int]
    delay: int


class Extend(Op[None]):
    ids: list[int]
    lease: int


class Release(Op[None]):
    """Ends the leases that this owner holds in the actor's inbox."""

    owner: str


class Expire(Op[list[Record]]):
    """Ends expired leases, makes dead letters of expired messages, and returns the due records."""

    limit: int


class Step(Data):
    """One call's work.

    `actor` names the caller's inbox, whose nonce must still be `nonce`, so that a revoked token
    changes nothing. `once` is an idempotency key: if the actor has used it before, the step changes
    nothing, and gets the earlier step's stamp and first result. `wakes` are topics to wake after
    the commit. `create` makes the session if there is none, unless the store has `max_sessions`.
    """

    session: str
    ops: Sequence[Op[Any]]
    guards: Sequence[Guard] = ()
    actor: str | None = None
    nonce: str = ""
    once: str | None = None
    wakes: Sequence[str] = ()
    create: bool = False
    max_sessions: int | None = None

    @property
    def only_reads(self) -> bool:
        return all(isinstance(op, Read) for op in self.ops)


class Refusal(enum.Enum):
    UNAVAILABLE = "unavailable"  # the step may or may not have taken effect
    REVOKED = "revoked"  # no such session, or not the actor's nonce
    SESSIONS = "sessions"
    STALE = "stale"  # a `Version`, an `Unchanged` or a `Holds`
    MISSING = "missing"  # an `Exists`
    LIMIT = "limit"  # a `Below`, a `Room`, or a `Broadcast` that is too large
    UNKNOWN_RECIPIENT = "unknown_recipient"
    RECIPIENT_GONE = "recipient_gone"
    INBOX_FULL = "inbox_full"
    BUDGET = "budget"


class Outcome(Data):
    """A refusal about a recipient has two `results`: that inbox, and the names of all inboxes."""

    stamp: int
    now: int
    results: list[Any]
    refusal: Refusal | None = None


UNAVAILABLE = Outcome(0, 0, [], Refusal.UNAVAILABLE)

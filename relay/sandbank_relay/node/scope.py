"""The interface through which the protocol's methods read and write one session."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, overload

from msgspec import Struct
from msgspec.json import encode

from .. import limits
from ..rpc import errors
from ..store.steps import (
    ORCHESTRATOR,
    Emit,
    Exists,
    Guard,
    Op,
    Outcome,
    Read,
    Record,
    Refusal,
    Scan,
    Step,
)
from .committer import Committer

A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")


class Stale(Exception):
    """A record changed between a read and the commit. The work must start over."""


class Caller(Struct, frozen=True, gc=False, cache_hash=True):
    """Who is calling.

    `nonce` identifies the process that owns the inbox `name`, and changes when the agent restarts.
    It is empty if the caller has no inbox: for a viewer, and in a closed session.
    """

    session: str
    name: str = ORCHESTRATOR
    nonce: str = ""
    manages: bool = False
    is_viewer: bool = False

    def step(
        self,
        ops: Sequence[Op[Any]],
        guards: Sequence[Guard] = (),
        once: str | None = None,
        wakes: Sequence[str] = (),
    ) -> Step:
        actor = self.name if self.nonce else None
        return Step(self.session, ops, guards, actor, self.nonce, once, wakes)


def revocation_topic(name: str) -> str:
    """Woken when the tokens that act under this name may have been revoked."""
    return "revoked " + name


def checked(outcome: Outcome) -> Outcome:
    """Raises the error for a refusal that any step can get, and otherwise returns the outcome."""
    if outcome.refusal is not None:
        if outcome.refusal is Refusal.UNAVAILABLE:
            raise errors.unavailable()
        if outcome.refusal is Refusal.REVOKED:
            raise errors.unauthorized()
    return outcome


class Scope:
    """Acts in one session as one caller. `now` is the store's time at the last step.

    `conflicts` counts how often its work had to start over.
    """

    __slots__ = ("caller", "committer", "conflicts", "now")

    def __init__(self, committer: Committer, caller: Caller) -> None:
        self.committer, self.caller = committer, caller
        self.now = self.conflicts = 0

    async def attempt(
        self,
        ops: Sequence[Op[Any]],
        guards: Sequence[Guard] = (),
        once: str | None = None,
        wakes: Sequence[str] = (),
    ) -> Outcome:
        """Runs one step. If a guard fails, the outcome's `refusal` says which kind."""
        outcome = checked(await self.committer.commit(self.caller.step(ops, guards, once, wakes)))
        self.now = outcome.now
        return outcome

    async def commit(
        self,
        ops: Sequence[Op[Any]],
        guards: Sequence[Guard] = (),
        once: str | None = None,
        wakes: Sequence[str] = (),
    ) -> Outcome:
        """Runs one step. Raises `Stale` if a record is no longer as it was read."""
        outcome = await self.attempt(ops, guards, once, wakes)
        if outcome.refusal in (Refusal.STALE, Refusal.MISSING):
            raise Stale
        return outcome

    @overload
    async def read(self, a: Read[A], /) -> tuple[A]: ...
    @overload
    async def read(self, a: Read[A], b: Read[B], /) -> tuple[A, B]: ...
    @overload
    async def read(self, a: Read[A], b: Read[B], c: Read[C], /) -> tuple[A, B, C]: ...
    async def read(self, *ops: Read[Any]) -> tuple[Any, ...]:
        """The results of these reads, all from one moment."""
        return tuple((await self.attempt(ops)).results)

    async def read_all(self, ops: Sequence[Read[A]]) -> list[A]:
        return (await self.attempt(ops)).results if ops else []

    async def was_done(self, once: str | None) -> bool:
        """Whether a step with this `once` key has taken effect."""
        # Only a repeated step gets past a guard that never holds.
        return bool(once) and not (await self.attempt((), [Exists("", "")], once)).refusal

    async def clock(self) -> int:
        """Returns the highest version or event number that the session has given out."""
        return (await self.attempt(())).stamp - 1

    async def scan(self, kind: str, prefix: str = "") -> list[Record]:
        """All records with this prefix, page by page."""
        records: list[Record] = []
        while True:
            [page] = await self.read(Scan(kind, prefix, records[-1].key if records else ""))
            records += page
            if not is_full_page([record.value for record in page]):
                return records


def is_full_page(values: list[bytes]) -> bool:
    """Whether a read stopped at the size of a page, so that more records may follow."""
    return len(values) >= limits.PAGE_ITEMS or sum(map(len, values)) > limits.PAGE_BYTES


@dataclass
class Change:
    """A step that several functions build together, and that is committed as a whole."""

    guards: list[Guard] = field(default_factory=list)
    ops: list[Op[Any]] = field(default_factory=list)
    wakes: list[str] = field(default_factory=list)

    def emit(self, kind: str, agent: str, /, **data: object) -> None:
        self.ops.append(Emit(kind, agent, encode(data)))

    async def commit(self, scope: Scope, once: str | None = None) -> Outcome:
        return await scope.commit(self.ops, self.guards, once, self.wakes)

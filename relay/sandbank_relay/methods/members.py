"""The caller as one who can hold locks, claims and questions."""

from typing import NamedTuple

from ..node.scope import Scope
from ..rpc import errors
from ..store.steps import Delete, Get, Guard, Put, Record
from .records import AGENT, HOLDING, Agent


def completion_topic(name: str) -> str:
    return "completed " + name


class Member(NamedTuple):
    """The caller, made from the result of `read`. The orchestrator has no record."""

    stored: Record | None

    @staticmethod
    def read(scope: Scope) -> Get:
        return Get(AGENT, scope.caller.name)

    @property
    def has_completed(self) -> bool:
        return self.stored is not None and not Agent.of(self.stored).running

    def still_running(self) -> list[Guard]:
        """Guards that keep a completed agent from taking anything."""
        if self.stored is None:
            return []
        agent = Agent.of(self.stored)
        if not agent.running:
            raise errors.refused("completed", f"{agent.name!r} has completed, and can hold nothing")
        return [agent.unchanged()]

    def was_there_at(self, stamp: int) -> bool:
        """False for what belongs to an earlier agent of the same name."""
        return self.stored is None or stamp >= Agent.of(self.stored).record.order


def holdings_of(name: str) -> str:
    return name + "\t"  # no name holds a control character


def hold(name: str, kind: str, key: str = "") -> Put:
    """Lists a record among an agent's holdings. Without a key, it is the step's numbered one."""
    return Put(HOLDING, f"{holdings_of(name)}{kind}\t{key}", b"", is_numbered=not key)


def let_go(name: str, kind: str, key: str) -> Delete:
    return Delete(HOLDING, hold(name, kind, key).key)

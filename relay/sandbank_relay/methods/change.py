"""A step that several rules build together."""

from dataclasses import dataclass, field
from typing import Any

from msgspec.json import encode

from ..node.scope import Scope
from ..store.steps import Emit, Guard, Op, Outcome


@dataclass
class Change:
    guards: list[Guard] = field(default_factory=list)
    ops: list[Op[Any]] = field(default_factory=list)
    wakes: list[str] = field(default_factory=list)

    def emit(self, kind: str, agent: str, /, **data: object) -> None:
        self.ops.append(Emit(kind, agent, encode(data)))

    async def commit(self, scope: Scope, once: str | None = None) -> Outcome:
        return await scope.commit(self.ops, self.guards, once, self.wakes)

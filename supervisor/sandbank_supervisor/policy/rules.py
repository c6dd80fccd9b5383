"""A policy as data, and what it says of a call."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from .paths import within

PATH = "workspace.path"

Word = Annotated[str, Field(min_length=1)]


class _Data(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


def _fits(pattern: str | None, value: str | None) -> bool:
    return pattern in (None, "*", value)


class Need(_Data):
    """One thing that a call would do. A path is the `scope`, with its links resolved."""

    kind: Word
    action: Word
    id: str | None = None
    scope: str | None = None

    def __str__(self) -> str:
        # Any scope but a path may hold what the call carries, as a URL's query does.
        path = self.scope if self.kind == PATH else None
        return " ".join(filter(None, (self.action, self.kind, self.id, path)))


class Grant(_Data):
    """Allows the needs that it matches. `*`, or a field left out, matches anything."""

    kind: Word
    id: Word | None = None
    scope: Word | None = None
    actions: tuple[Word, ...] | None = None

    def covers(self, need: Need, root: str) -> bool:
        return (
            _fits(self.kind, need.kind)
            and _fits(self.id, need.id)
            and (self.actions is None or any(_fits(each, need.action) for each in self.actions))
            and (self.scope is None or self.scope == "*" or _in_scope(need, [self.scope], root))
        )


def _in_scope(need: Need, patterns: Sequence[str], root: str) -> bool:
    return bool(need.scope and within(need.scope, patterns, root))


class ApprovalRule(_Data):
    """The calls that wait for a yes. An empty rule matches every call."""

    tool: Word | None = None
    kind: Word | None = None
    id: Word | None = None
    action: Word | None = None

    def matches(self, tool: str, needs: Sequence[Need]) -> bool:
        if not _fits(self.tool, tool):
            return False
        if {self.kind, self.id, self.action} <= {None, "*"}:
            return True
        return any(
            _fits(self.kind, need.kind)
            and _fits(self.action, need.action)
            and (need.id is None or _fits(self.id, need.id))  # A need with no id may touch any.
            for need in needs
        )


class Policy(_Data):
    """What an agent's tools may do. A list left unset allows all; an empty one allows none."""

    allowed_tools: tuple[Word, ...] | None = None
    readable_paths: tuple[Word, ...] | None = None
    writable_paths: tuple[Word, ...] | None = None
    grants: tuple[Grant, ...] | None = None
    require_approval: tuple[ApprovalRule, ...] = ()
    parent: "Policy | None" = None
    """A policy that each call must pass as well. `narrow` sets it."""

    def narrow(self, child: "Policy | None" = None) -> "Policy":
        """The policy of a child: it allows only what both do, and asks whenever either asks."""
        if child is None:
            return self
        tools = self.allowed_tools
        if child.allowed_tools is not None:
            tools = tuple(filter(self.allows_tool, child.allowed_tools))
        parent = self.narrow(child.parent)
        return child.model_copy(update={"allowed_tools": tools, "parent": parent})

    def allows_tool(self, tool: str) -> bool:
        if self.parent and not self.parent.allows_tool(tool):
            return False
        return self.allowed_tools is None or tool in self.allowed_tools

    def objection(self, need: Need, root: str) -> str | None:
        """Why `need` is refused, if it is. Relative paths start at `root`."""
        if need.kind == PATH:
            field = "readable_paths" if need.action == "read" else "writable_paths"
            paths = getattr(self, field)
            if paths is not None and not _in_scope(need, paths, root):
                return f"{need} is outside {field} {list(paths)}"
        if self.grants is not None and not any(grant.covers(need, root) for grant in self.grants):
            return f"no grant allows {need}"
        return self.parent.objection(need, root) if self.parent else None

    def asks(self, tool: str, needs: Sequence[Need]) -> bool:
        if self.parent and self.parent.asks(tool, needs):
            return True
        return any(rule.matches(tool, needs) for rule in self.require_approval)

"""A policy's rules, and how they decide whether a call is allowed or needs approval."""

import posixpath
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

PATH = "workspace.path"

Word = Annotated[str, Field(min_length=1)]


class _Data(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


def _word_matches(pattern: str | None, value: str | None) -> bool:
    return pattern in (None, "*", value)


class Need(_Data):
    """A permission that a call needs. For a file, `scope` is its path with links resolved."""

    kind: Word
    action: Word
    id: str | None = None
    scope: str | None = None

    def __str__(self) -> str:
        # Only a path is shown. Another scope, such as a URL with a query, may hold secrets.
        path = self.scope if self.kind == PATH else None
        return " ".join(filter(None, (self.action, self.kind, self.id, path)))


class Grant(_Data):
    """Allows the needs that it matches. `*`, or a field left out, matches anything."""

    kind: Word
    """The kind of resource, such as "workspace.path"."""
    id: Word | None = None
    """Which resource of that kind."""
    scope: Word | None = None
    """The folder or glob within which the grant holds."""
    actions: tuple[Word, ...] | None = None
    """What may be done with the resource, such as "read"."""

    def covers(self, need: Need, root: str) -> bool:
        return (
            _word_matches(self.kind, need.kind)
            and _word_matches(self.id, need.id)
            and (
                self.actions is None
                or any(_word_matches(each, need.action) for each in self.actions)
            )
            and (self.scope is None or self.scope == "*" or _in_scope(need, [self.scope], root))
        )


def _in_scope(need: Need, patterns: Sequence[str], root: str) -> bool:
    return bool(need.scope and within(need.scope, patterns, root))


class ApprovalRule(_Data):
    """Selects the calls that need a person's approval. An empty rule matches every call."""

    tool: Word | None = None
    """The name of the tool that is called."""
    kind: Word | None = None
    """The kind of resource that the call needs, such as "workspace.path"."""
    id: Word | None = None
    """Which resource of that kind."""
    action: Word | None = None
    """What the call would do with the resource, such as "write"."""

    def matches(self, tool: str, needs: Sequence[Need]) -> bool:
        if not _word_matches(self.tool, tool):
            return False
        if {self.kind, self.id, self.action} <= {None, "*"}:
            return True
        return any(
            _word_matches(self.kind, need.kind)
            and _word_matches(self.action, need.action)
            and (need.id is None or _word_matches(self.id, need.id))  # It could be any id.
            for need in needs
        )


class Policy(_Data):
    """What an agent's tools may do. An unset list allows everything, an empty list nothing."""

    allowed_tools: tuple[Word, ...] | None = None
    """The names of the tools that may be called. The model is not shown the others."""
    readable_paths: tuple[Word, ...] | None = None
    """The folders or globs that the file tools may read."""
    writable_paths: tuple[Word, ...] | None = None
    """The folders or globs that the file tools may change."""
    grants: tuple[Grant, ...] | None = None
    """The resources that calls may use. Each need of a call must match one grant."""
    require_approval: tuple[ApprovalRule, ...] = ()
    """A call that matches one of these rules waits for a person's approval."""
    parent: "Policy | None" = None
    """A policy that each call must pass as well. `narrow` sets it."""

    def narrow(self, child: "Policy | None" = None) -> "Policy":
        """Combine this policy with a child's: both must allow a call, and either can ask."""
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
        """Returns why `need` is refused, or None. Relative paths start at `root`."""
        if need.kind == PATH:
            field = "readable_paths" if need.action == "read" else "writable_paths"
            paths = getattr(self, field)
            if paths is not None and not _in_scope(need, paths, root):
                return f"{need} is outside {field} {list(paths)}"
        if self.grants is not None and not any(grant.covers(need, root) for grant in self.grants):
            return f"no grant allows {need}"
        return self.parent.objection(need, root) if self.parent else None

    def asks(self, tool: str, needs: Sequence[Need]) -> bool:
        """Whether a person must approve the call."""
        if self.parent and self.parent.asks(tool, needs):
            return True
        return any(rule.matches(tool, needs) for rule in self.require_approval)

    def reads_freely(self, path: str, root: str) -> bool:
        """Whether the rules on paths and approvals let Read have this file without asking."""
        need = Need(kind=PATH, action="read", scope=path)
        return self.objection(need, root) is None and not self.asks("Read", [need])


def within(path: str, patterns: Iterable[str], root: str) -> bool:
    """Whether `path`, or a folder above it, matches a pattern. Relative ones start at `root`.

    `..` is resolved here. Links are for the caller to resolve, since only the sandbox knows them.
    """
    segments = _split(posixpath.join(root, path))
    return any(_path_matches(segments, pattern, root) for pattern in patterns)


def _split(path: str) -> list[str]:
    return [part for part in posixpath.normpath(path).split("/") if part not in ("", ".")]


def _path_matches(segments: list[str], pattern: str, root: str) -> bool:
    globs = _split(pattern)
    base = [] if pattern.startswith("/") else _split(root)
    while globs[:1] == [".."]:
        base, globs = base[:-1], globs[1:]
    if segments[: len(base)] != base:  # Wildcards in the root are literal characters.
        return False
    reached = {len(base)}
    for glob in globs:
        if glob == "**" and reached:
            reached = set(range(min(reached), len(segments) + 1))
        else:
            reached = {
                at + 1
                for at in reached
                if at < len(segments) and (segments[at] == glob or fnmatchcase(segments[at], glob))
            }
    return bool(reached)

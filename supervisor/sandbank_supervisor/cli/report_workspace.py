"""What `sandbank run` says of the workspace: what came in, what did not, and how to get it."""

import shlex
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.text import Text

from .. import Agent, Session
from ..workspace import Merged
from ..workspace.sync.forks import collapse_repositories
from .terminal import counted, harmless, harmless_lines


def is_whole(session: Session) -> bool:
    """Whether the work of every agent reached the workspace."""
    return not any(map(_why_not_merged, session.agents))


def as_data(session: Session, folder: Path) -> dict[str, Any] | None:
    if not session.workspace:
        return None
    return {
        "name": session.workspace.name,
        "taken": session.taken and asdict(session.taken),
        "agents": {
            agent.name: asdict(agent.changes or Merged((), (), ())) | {"error": agent.sync_error}
            for agent in session.agents
            if agent.changes or agent.sync_error
        },
        "commands": _commands(session.workspace.name, session.id, folder),
    }


def summary(session: Session, folder: Path) -> Iterator[Text]:
    if not session.workspace:
        return
    yield Text(f"\nWorkspace {session.workspace.name}", "bold")
    if session.taken:
        yield from _merge("From your folder", session.taken)
    for agent in session.agents:
        if agent.changes:
            yield from _merge(agent.name, agent.changes)
        if why := _why_not_merged(agent):
            yield Text(harmless(f"    {agent.name}: {why}"), "red")
    commands = _commands(session.workspace.name, session.id, folder)
    purposes = {"diff": "To list the work", "apply": "To bring it in", "export": "To copy it out"}
    for key, purpose in purposes.items():
        yield Text(harmless(f"{purpose}: {commands[key]}"))


def _why_not_merged(agent: Agent) -> str | None:
    if not agent.sync_error and agent.changes and agent.changes.is_refused:
        return f"on_conflict is fail, so its edits were not merged. They stay in {agent.files}"
    return agent.sync_error


def _merge(who: str, merged: Merged) -> Iterator[Text]:
    yield Text(
        harmless(f"    {who}: {counted(len(collapse_repositories(merged.changed)), 'change')}")
    )
    if details := Merged((), merged.conflicts, merged.left_out).summary():
        style = "yellow" if merged.conflicts else "dim"
        yield from (Text(f"        {line}", style) for line in harmless_lines(details))


def _commands(name: str, run_id: str, folder: Path) -> dict[str, str]:
    # Beside the folder, or the next run would take the export in.
    copy = folder.parent / f"{folder.name}-{run_id}"
    last = {"diff": f"before-{run_id}", "apply": str(folder), "export": str(copy)}
    lines = {key: ["sandbank", "workspace", key, name, word] for key, word in last.items()}
    return {key: shlex.join(line) for key, line in lines.items()}

"""The part of a run's report that says what was merged, what was not, and how to get it."""

import shlex
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.text import Text

from .. import Agent, Session
from ..workspace import Merged, WorkspaceError
from ..workspace.store.trees import changed_files
from ..workspace.sync.repositories import can_be_tracked, collapse_repositories
from ..workspace.team.work import TeamWork
from .terminal import counted, escaped, escaped_lines
from .work import untested_dependencies

_PURPOSES = {"diff": "To read it", "branch": "To make a branch", "apply": "To merge it here"}


def is_whole(session: Session) -> bool:
    """Whether the edits of every agent were merged."""
    return not any(map(_why_not_merged, session.agents))


def changed_nothing(session: Session) -> bool:
    """Whether the agents had a folder, and their merged work leaves its files as they were."""
    work = _work_of(session)
    return work is not None and not _changed(work)


def changed_dependencies(session: Session) -> bool:
    """Whether the merged work has changed an input of `[prepare]`."""
    work = _work_of(session)
    return work is not None and bool(work.changed_inputs(work.merged))


def as_data(session: Session, folder: Path) -> dict[str, Any]:
    """The keys `work` and `workspace` of the run's JSON, as far as they apply."""
    data: dict[str, Any] = {}
    agents = {
        agent.name: asdict(agent.changes or Merged((), (), ())) | {"error": agent.sync_error}
        for agent in session.agents
        if agent.changes or agent.sync_error
    }
    if (work := _work_of(session)) and ((changed := _changed(work)) or work.record.notices):
        data["work"] = {
            "changed": changed,
            "changedInputs": work.changed_inputs(work.merged),
            "agents": agents,
            "notices": work.record.notices,
            "commands": _commands(work, session.id),
        }
    if session.workspace:
        data["workspace"] = {
            "name": session.workspace.name,
            "taken": session.taken and asdict(session.taken),
            "agents": agents,
            "commands": _workspace_commands(session.workspace.name, session.id, folder),
        }
    return data


def summary(session: Session) -> Iterator[Text]:
    """The last lines of the run's summary."""
    if not (work := _work_of(session)):
        return
    for notice in work.record.notices:
        yield Text(f"\n{escaped(notice)}", "yellow")
    if inputs := work.unchecked_inputs(work.merged):
        yield Text(f"\n{untested_dependencies(inputs)}", "yellow")
    changed = _changed(work)
    if session.workspace:
        yield Text(f"\nWorkspace {session.workspace.name}", "bold")
    if session.taken:
        yield from _merge("From your folder", session.taken)
        if any(conflict.resolution == "yours" for conflict in session.taken.conflicts):
            yield Text(
                "        Your edits replaced conflicting lines of the agents' earlier work. Their "
                f"version is in the history: sandbank workspace log {work.record.workspace}",
                "yellow",
            )
    has_news = any(_is_worth_telling(agent.changes) for agent in session.agents if agent.changes)
    if has_news and not session.workspace:
        yield Text("\nWork", "bold")
    for agent in session.agents:
        if agent.changes and (session.workspace or _is_worth_telling(agent.changes)):
            yield from _merge(agent.name, agent.changes)
        if session.workspace and (why := _why_not_merged(agent)):
            yield Text(escaped(f"    {agent.name}: {why}"), "red")
    if changed:
        yield Text(f"The team's work changes {counted(len(changed), 'file')}.")
        for key, command in _commands(work, session.id).items():
            yield Text(f"{_PURPOSES[key] + ':':<18}{command}")


def _work_of(session: Session) -> TeamWork | None:
    try:
        return next(iter(TeamWork.of_run(session.folder)), None)
    except (WorkspaceError, OSError):
        return None  # The agents' own errors already report this.


def _changed(work: TeamWork) -> list[str]:
    return sorted(filter(can_be_tracked, changed_files(work.store, work.start, work.merged)))


def _is_worth_telling(merged: Merged) -> bool:
    lost = (item for item in merged.left_out if item.reason not in ("ignored", "repository"))
    return bool(merged.changed or merged.conflicts or any(lost))


def _why_not_merged(agent: Agent) -> str | None:
    if not agent.sync_error and agent.changes and agent.changes.is_refused:
        return (
            f'its edits were not merged, because of a conflict under on_conflict = "fail". '
            f"They stay in {agent.files}"
        )
    return agent.sync_error


def _merge(who: str, merged: Merged) -> Iterator[Text]:
    count = len(collapse_repositories(merged.changed))
    yield Text(escaped(f"    {who}: {counted(count, 'change')}"))
    if details := Merged((), merged.conflicts, merged.left_out).summary():
        style = "yellow" if merged.conflicts else "dim"
        yield from (Text(f"        {line}", style) for line in escaped_lines(details))


def _commands(work: TeamWork, run_id: str) -> dict[str, str]:
    commands = {key: f"sandbank {key} {run_id}" for key in _PURPOSES}
    commands["branch"] += f" --name sandbank/{run_id}"
    return {key: line for key, line in commands.items() if key != "branch" or work.record.origin}


def _workspace_commands(name: str, run_id: str, folder: Path) -> dict[str, str]:
    # The export goes beside the folder, or the next run would take it in.
    copy = folder.parent / f"{folder.name}-{run_id}"
    last = {"diff": f"before-{run_id}", "apply": str(folder), "export": str(copy)}
    lines = {key: ["sandbank", "workspace", key, name, word] for key, word in last.items()}
    return {key: shlex.join(line) for key, line in lines.items()}

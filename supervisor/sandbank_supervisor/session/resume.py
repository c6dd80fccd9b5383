"""Reads what an earlier supervisor has left of a run, and prepares the run to continue."""

import asyncio
import contextlib
import logging
import os
from dataclasses import replace
from pathlib import Path

from sandbank_agent import Completion, NotFound
from sandbank_relay.limits import AGENTS

from ..errors import SupervisorError
from ..events import MessagesAcknowledged, MessagesDelivered
from ..log import Log
from ..redaction import Redactor
from ..runs import LOG
from ..sandboxes import Provider, SandboxError, provider_named
from ..sandboxes.registry import missing_setup
from ..specs.budget import Usage
from ..state import STATE, FolderState, StateFile, note_delivered, state_files
from ..workspace import WorkspaceError
from .agent import was_interrupted
from .folder import Folders, stored_folder
from .lifecycle import KnownAs
from .link import Link
from .tasks import ORPHANED, TaskKeys, is_final, result_on_record

KEPT_AGENTS = AGENTS - 50
"""How many agents a session lists. Beyond this, the oldest agents that have ended are dropped."""

logger = logging.getLogger("sandbank.supervisor")


class Past:
    """The agents of the run's earlier supervisors. A new run has none."""

    def __init__(self, run_folder: Path) -> None:
        self.files = state_files(run_folder)
        self.results: dict[str, Completion] = {}
        self.going_on: dict[str, KnownAs] = {}
        """The agents that run again once they are spawned, and how the relay knows them."""
        self.ended_on_relay: list[str] = []
        """The completed agents that the relay still lists."""
        self._retries: set[str] = set()

    @property
    def spent(self) -> list[Usage]:
        """Each agent's usage. It is not summed, as the budget counts unpriced models separately."""
        return [file.state.usage for file in self.files.values()]

    @property
    def subagents(self) -> list[StateFile]:
        """The oldest first."""
        found = [file for file in self.files.values() if file.state.depth]
        return sorted(found, key=lambda file: (file.state.started, file.state.depth))

    def not_spawned(self, *, failed: bool) -> bool:
        """Whether an interrupted agent, or with `failed` a failed agent, was not spawned again."""
        names = self.going_on.keys() - self._retries
        if failed:
            ended = (name for name, result in self.results.items() if has_failed(result))
            names = {*ended, *(self.going_on.keys() & self._retries)}
        return any(not (s := self.files[name].state).is_daemon and not s.depth for name in names)

    async def end_sandboxes(self, home: Path) -> None:
        """Fetch the edits from the remote sandboxes that were left, and stop paying for them."""
        left = [(file, *file.state.sandbox) for file in self.files.values() if file.state.sandbox]
        await asyncio.gather(*(_end_sandbox(*each, home) for each in left))

    async def distrust_unflushed_work(self) -> None:
        """After a power cut, make sure that no result or merge relies on files that may be gone.

        An agent gives its result to the relay before the supervisor can flush the agent's work, so
        only the agent's state tells whether the work has followed the result to the disk.
        """
        for name, file in self.files.items():
            state, folder = file.state, file.state.folder
            is_open = state.task and not (state.task.is_delivered or state.task.result)
            if state.durability == "flushed" or (state.depth and not (is_open or folder.fork)):
                continue
            if not state.depth or folder.checkout:
                logger.warning(
                    "The machine has restarted, so agent %r may lack its last edits", name
                )
                await file.save(durability="in_doubt")
            elif folder.fork or (folder.has_files and not folder.closed_fork):
                await _set_task_aside(file)

    async def read(self, link: Link, *, retry_failed: bool) -> None:
        """Ask the relay how each agent stands, and keep the running agents from being lost."""
        listed = {agent.name: agent.state for agent in await link.agents()}
        recent = {file.state.name for file in self.subagents[-KEPT_AGENTS:]}
        for name, file in self.files.items():
            state = file.state
            is_open = state.folder.has_unmerged_edits or (
                state.task and not state.task.is_delivered
            )
            if not state.depth or is_open or name in recent or name in listed:
                with contextlib.suppress(NotFound):  # It was never registered.
                    # A success that still awaits its review is in doubt too.
                    if state.durability == "in_doubt" and await link.proposal(name):
                        await link.complete(name, "cancelled", ORPHANED, "orphaned")
                    self._classify(file, await link.completion(name), retry_failed)
        has_worked = any(file.state.folder.has_files for file in self.files.values())
        if has_worked and not (self.results or self.going_on):
            raise SupervisorError(
                "the relay no longer has this run's agents, so it cannot be resumed. "
                "Their files are still in its folder"
            )
        for name, known_as in self.going_on.items():
            if known_as == "running":
                link.keep_alive(name)
        self.ended_on_relay = [name for name in self.results if name in listed]
        gone = [
            name for name in self.results if not (name in listed or self.files[name].state.depth)
        ]
        for name in gone[: max(0, KEPT_AGENTS - len(listed))]:
            await link.restore(name)
            self.ended_on_relay.append(name)
        if retry_failed and self._retries:
            await link.retry_failed_jobs()
        await link.give_back(await _mail_in_hand(link))
        await link.return_mail("orchestrator")

    def _classify(self, file: StateFile, completion: Completion | None, retry_failed: bool) -> None:
        name = file.state.name
        if completion and completion.status == "success" and file.state.durability == "in_doubt":
            completion = replace(
                completion, status="cancelled", summary=ORPHANED, result=None, reason="orphaned"
            )
        if completion is None:
            self.going_on[name] = "running"
        elif file.state.depth:
            self.results[name] = completion
        elif was_interrupted(completion):
            self.going_on[name] = "ended"
        elif completion.reason == "prerequisite_failed" or (
            retry_failed and has_failed(completion)
        ):
            self.going_on[name] = "ended"
            self._retries.add(name)
            file.change(steps=0, first_attempt=file.state.attempt)
        else:
            self.results[name] = completion

    async def end_tasks(self, link: Link, folders: Folders, keys: TaskKeys) -> None:
        """Cancel and merge the Tasks that were running, as a clean stop would have done.

        Each Task continues when its parent does, or when the orchestrator repeats its key.
        """
        for file in sorted(self.subagents, key=lambda file: -file.state.depth):
            name = file.state.name
            if self.going_on.pop(name, None):
                self.results[name] = await link.complete(name, "cancelled", ORPHANED, "orphaned")
                self.ended_on_relay.append(name)
            completion = self.results.get(name)
            if file.state.folder.fork or file.state.folder.awaits_sync:
                with contextlib.closing(Log(file.directory / LOG, Redactor())) as log:
                    folder = folders.for_agent(file, log, files=None)
                    if file.state.has_check and not (completion and completion.status == "success"):
                        await folder.hold_back()
                    await folder.close(about=None)
            task = file.state.task
            is_open = task and not (task.is_delivered or task.result)
            if task and is_open and completion and is_final(completion, task.key):
                result = result_on_record(file.state, completion)
                if task.key is None:
                    await file.save(task=replace(task, result=result.as_dict()))
                    continue
                if not ((found := keys.find(file.state.parent, task.key)) and found.result):
                    await keys.save(file.state, result)
                await note_delivered(file)


def has_failed(completion: Completion) -> bool:
    return completion.status not in ("success", "cancelled")


async def _set_task_aside(file: StateFile) -> None:
    """Make a Task start again from its prompt, and keep its files and its conversation.

    A Task's copy of the files is never flushed, so a power cut can leave any file in the copy
    empty. Merging the copy would then empty that file in the caller's folder too.
    """
    stale = [path for path in file.directory.iterdir() if path.name not in (STATE, LOG)]
    (kept := file.directory / f"before-restart-{os.urandom(4).hex()}").mkdir()
    for path in stale:
        path.rename(kept / path.name)
    await file.save(durability="in_doubt", folder=FolderState(), is_set_up=False, prepared=None)
    logger.warning(
        "The machine has restarted, so the edits of Task %r are not merged, and stay in %s",
        file.state.name,
        kept,
    )


async def _mail_in_hand(link: Link) -> list[str]:
    """The ids of the orchestrator's messages that were delivered but never acknowledged."""
    ids: set[str] = set()
    while events := await link.next_events():
        for event in events:
            match event:
                case MessagesDelivered(agent="orchestrator"):
                    ids.update(event.ids)
                case MessagesAcknowledged(agent="orchestrator"):
                    ids.difference_update(event.ids)
    return list(ids)


async def _end_sandbox(file: StateFile, provider_name: str, id: str, home: Path) -> None:
    try:
        async with contextlib.AsyncExitStack() as stack:
            provider = provider_named(provider_name, home=home)
            stack.push_async_callback(provider.close)
            if reason := missing_setup(provider_name):
                raise SandboxError(reason, provider_name)
            if file.state.is_mirrored:
                await _fetch_files(file, provider, id)
            await provider.destroy(id)
    except SandboxError as error:
        logger.warning("Sandbox %s may still exist, so run `sandbank clean`: %s", id, error)
    else:
        file.change(sandbox=None)
    if file.state.is_mirrored:
        name = file.state.name
        logger.warning(
            "Agent %r continues without its latest edits, which were in sandbox %s", name, id
        )
    await file.save(is_mirrored=False)


async def _fetch_files(file: StateFile, provider: Provider, sandbox_id: str) -> None:
    try:
        sandbox = await provider.get(sandbox_id)
        await sandbox.fetch_files(stored_folder(file))
    except (SandboxError, WorkspaceError, OSError) as error:
        logger.warning("The files of agent %r were not fetched: %s", file.state.name, error)
    else:
        file.change(is_mirrored=False)

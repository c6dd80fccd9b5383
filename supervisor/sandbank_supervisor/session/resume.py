"""What a supervisor that died has left of a run, and putting that in order for the next."""

import asyncio
import contextlib
import logging
from pathlib import Path
from typing import Literal

from sandbank_agent import Completion

from ..errors import SupervisorError
from ..events import MessagesAcknowledged, MessagesDelivered
from ..log import Log
from ..redaction import Redactor
from ..runs import LOG
from ..sandboxes import Provider, SandboxError, provider_named
from ..sandboxes.registry import missing_setup
from ..specs.budget import Usage
from ..specs.task import PREVIEW, RESULT_MESSAGE, TaskResult
from ..state import AgentState, StateFile, state_files
from ..workspace import WorkspaceError
from .folder import Folders, WorkingFolder, stored_folder
from .link import Link

ORPHANED = "its supervisor died"

logger = logging.getLogger("sandbank.supervisor")


class Past:
    """The agents of the run's earlier supervisors. A new run has none."""

    def __init__(self, run_folder: Path) -> None:
        self.files = state_files(run_folder)
        self.results: dict[str, Completion] = {}
        self.unfinished: dict[str, Literal["running", "lost"]] = {}
        """The agents that have yet to be spawned again, as the relay knows them.

        A remote relay gives up on agents that went silent with their supervisor. Those are lost.
        """

    @property
    def spent(self) -> list[Usage]:
        """For each agent, because the budget counts the agents whose models have no price apart."""
        return [file.state.usage for file in self.files.values()]

    @property
    def subagents(self) -> list[StateFile]:
        """Parents come before their children."""
        found = [file for file in self.files.values() if file.state.depth]
        return sorted(found, key=lambda file: file.state.depth)

    @property
    def left_to_do(self) -> list[str]:
        """The agents that have yet to be spawned again, or to have their files synced."""
        unsynced = (name for name, file in self.files.items() if file.state.folder.awaits_sync)
        return sorted({*self.unfinished, *unsynced})

    async def end_sandboxes(self, home: Path) -> None:
        """Remote sandboxes may hold edits, and are billed beside those that replace them."""
        left = [(file, *file.state.sandbox) for file in self.files.values() if file.state.sandbox]
        await asyncio.gather(*(_end_sandbox(*each, home) for each in left))

    async def read(self, link: Link) -> None:
        """Ask the relay. From here on it counts the unfinished agents as present again."""
        known = self.files.keys() & {agent.name for agent in await link.agents()}
        if not known and any(file.state.folder.has_files for file in self.files.values()):
            raise SupervisorError(
                "the relay no longer has this run's agents, so it cannot be resumed. "
                "Their files are still in its folder"
            )
        for name in known:
            if not (completion := await link.completion(name)):
                link.keep_alive(name)
                self.unfinished[name] = "running"
            elif completion.reason == "lost" and not self.files[name].state.depth:
                self.unfinished[name] = "lost"
            else:
                self.results[name] = completion
        await link.give_back(await _mail_in_hand(link))

    async def end_tasks(self, link: Link, folders: Folders) -> None:
        """Cancel the Tasks that were in flight, and merge their edits, the deepest first."""
        for file in reversed(self.subagents):
            name = file.state.name
            if self.unfinished.pop(name, None):
                self.results[name] = await link.complete(name, "cancelled", ORPHANED, "orphaned")
            with contextlib.closing(Log(file.directory / LOG, Redactor())) as log:
                folder = folders.for_agent(file, log, files=None)
                completion = self.results.get(name)
                if file.state.has_check and not (completion and completion.status == "success"):
                    await folder.hold_back()
                await folder.close(about=None)
            if file.state.parent and file.state.background_task is not None:
                result = _result(file.state, completion, folder)
                await link.notify(file.state.parent, RESULT_MESSAGE, result.as_dict())
                await file.save(background_task=None)


async def _mail_in_hand(link: Link) -> list[str]:
    """Reads the whole history, for the orchestrator's mail that no listener had finished."""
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
        logger.warning("Sandbox %s may be left; run `sandbank clean`: %s", id, error)
    else:
        file.change(sandbox=None)
    if file.state.is_mirrored:
        name = file.state.name
        logger.warning(
            "Agent %r goes on without its latest edits, which were in sandbox %s", name, id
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


def _result(child: AgentState, completion: Completion | None, folder: WorkingFolder) -> TaskResult:
    succeeded = completion is not None and completion.status == "success"
    text = (completion.summary if completion else ORPHANED)[:PREVIEW]
    return TaskResult(
        subagent=child.name,
        description=child.background_task or "",
        result=text if succeeded else "",
        error=None if succeeded else text or ORPHANED,
        usage=child.usage,
        duration_ms=0,
        changes=folder.merged.summary() if folder.merged else folder.state.merge_error or "",
    )

"""What a supervisor that died has left, and putting that in order for the one that resumes."""

import asyncio
import contextlib
import logging
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sandbank_agent import Completion

from ..errors import SupervisorError
from ..link.link import Link
from ..runs import agent_folder
from ..sandboxes import Provider, SandboxError, provider_named
from ..sandboxes.remote.sandbox import RemoteSandbox
from ..specs.budget import Usage
from ..specs.task import PREVIEW, RESULT_MESSAGE, TaskResult
from ..workspace import Folder, Workspace, WorkspaceError
from ..workspace.store.objects import FOLDER, Entry, Store
from ..workspace.sync.forks import Fork
from .journal import Journal
from .outpost import recover

ORPHANED = "its supervisor died"

logger = logging.getLogger("sandbank.supervisor")


@dataclass
class Past:
    """It is empty for a new run."""

    journals: dict[str, Journal] = field(default_factory=dict)
    running: set[str] = field(default_factory=set)
    """The agents that the relay still holds a place for."""
    lost: set[str] = field(default_factory=set)
    """Those that a relay which outlived the supervisor has given up on."""
    results: dict[str, Completion] = field(default_factory=dict)
    sent: Counter[str] = field(default_factory=Counter)
    received: Counter[str] = field(default_factory=Counter)
    mail_in_hand: set[str] = field(default_factory=set)
    """The ids of the orchestrator's messages that were delivered and never acknowledged."""
    cursor: int = 0

    @property
    def spent(self) -> Usage:
        return sum((journal.usage for journal in self.journals.values()), Usage())

    @property
    def children(self) -> list[Journal]:
        """The deepest first."""
        found = [journal for journal in self.journals.values() if journal.depth]
        return sorted(found, key=lambda journal: -journal.depth)

    @property
    def unfinished(self) -> list[str]:
        """Those that have yet to be carried on, or to have their files synced."""
        unsynced = {name for name, journal in self.journals.items() if journal.awaits_sync}
        return sorted(self.running | self.lost | unsynced)

    async def end_sandboxes(self, run_folder: Path, home: Path) -> None:
        """Remote ones may have edits, and go on being billed beside those that replace them."""

        async def end(journal: Journal, name: str, sandbox_id: str) -> None:
            try:
                async with contextlib.AsyncExitStack() as stack:
                    provider = provider_named(name, home=home)
                    stack.push_async_callback(provider.close)
                    if reason := await provider.why_unusable():
                        raise SandboxError(reason, name)
                    if journal.is_mirrored:
                        await _recover(provider, sandbox_id, journal, run_folder)
                    await provider.destroy(sandbox_id)
            except SandboxError as error:
                logger.warning(
                    "Sandbox %s may be left; run `sandbank clean`: %s", sandbox_id, error
                )
            else:
                journal.sandbox = None
            if journal.is_mirrored:
                logger.warning(
                    "Agent %r goes on without its latest edits, which were in sandbox %s",
                    journal.name,
                    sandbox_id,
                )
            journal.is_mirrored = False
            journal.save(run_folder)

        left = [(each, *each.sandbox) for each in self.journals.values() if each.sandbox]
        await asyncio.gather(*(end(*each) for each in left))

    async def read(self, link: Link) -> None:
        """Ask the relay. From here on it counts the unfinished agents as present again."""
        known = self.journals.keys() & await link.names()
        if not known and any(journal.has_files for journal in self.journals.values()):
            raise SupervisorError(
                "the relay no longer has this run's agents, so it cannot be resumed. "
                "Their files are still in its folder"
            )
        for name in known:
            if not (completion := await link.completion(name)):
                link.vouch_for(name)
                self.running.add(name)
            elif completion.reason == "lost" and not self.journals[name].depth:
                self.lost.add(name)
            else:
                self.results[name] = completion
        while (page := await link.events(self.cursor, wait=0))["events"]:
            self.cursor = page["cursor"]
            for event in page["events"]:
                self._take_in(event)
        await link.give_back(list(self.mail_in_hand))

    def _take_in(self, event: dict[str, Any]) -> None:
        data = event["data"]
        if event["kind"] == "message.sent":
            self.sent[event["agent"]] += 1
        elif event["kind"] == "message.delivered":
            self.received[event["agent"]] += len(data["ids"])
            if event["agent"] == "orchestrator":
                self.mail_in_hand.update(data["ids"])
        elif event["kind"] == "message.acked" and event["agent"] == "orchestrator":
            self.mail_in_hand.difference_update(data["ids"])

    async def end_tasks(
        self, link: Link, run_folder: Path, store: Store, workspace: Workspace | None
    ) -> None:
        """Cancel the Tasks that were in flight, and bring their files where they were bound."""
        for child in self.children:
            if child.name in self.running:
                self.results[child.name] = await link.complete(child.name, "cancelled", ORPHANED)
                self.running.remove(child.name)
            files = Folder(agent_folder(run_folder, child.name) / "files")
            try:
                changes = await _bring_back(child, files, store, workspace)
            except (WorkspaceError, OSError) as error:
                changes = f"its files were not merged, and stay in {files.path}: {error}"
                logger.warning("Task %r: %s", child.name, changes)
                child.merge_error = changes
            if child.parent and child.owed is not None:
                result = _result(child, self.results.get(child.name), changes)
                await link.tell(child.parent, RESULT_MESSAGE, result.as_dict())
            child.fork = child.checkout = child.owed = None
            child.save(run_folder)


async def _recover(provider: Provider, sandbox_id: str, journal: Journal, run_folder: Path) -> None:
    try:
        sandbox = await provider.get(sandbox_id)
        assert isinstance(sandbox, RemoteSandbox)
        await recover(sandbox, agent_folder(run_folder, journal.name) / "files")
    except (SandboxError, WorkspaceError, OSError) as error:
        logger.warning("The files of agent %r were not fetched: %s", journal.name, error)
    else:
        journal.is_mirrored = False


async def _bring_back(
    child: Journal, files: Folder, store: Store, workspace: Workspace | None
) -> str:
    if child.fork:
        origin, base = child.fork
        fork = Fork(store, Folder(Path(origin)), files, Entry(FOLDER, base))
        return (await fork.merge(label=child.name)).summary()
    if workspace and child.awaits_sync:
        checkout = await workspace.reattach(files, str(child.checkout))
        try:
            return (await checkout.sync()).summary()
        finally:
            await checkout.close()
    return ""


def _result(child: Journal, completion: Completion | None, changes: str) -> TaskResult:
    succeeded = completion is not None and completion.status == "success"
    text = (completion.summary if completion else ORPHANED)[:PREVIEW]
    return TaskResult(
        subagent=child.name,
        description=child.owed or "",
        result=text if succeeded else "",
        error=None if succeeded else text or ORPHANED,
        usage=child.usage,
        duration_ms=0,
        changes=changes,
    )

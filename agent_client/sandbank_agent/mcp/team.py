"""The tools for context, locks, jobs and completing. Each docstring is what the model reads.

Lock and ClaimJob can be repeated, so a result that never reached the model strands nothing.
"""

from __future__ import annotations

import asyncio
import contextvars
from typing import Annotated, Literal

from mcp.server.mcpserver.exceptions import ToolError
from pydantic import Field

from ..client import AsyncClient
from ..errors import ClaimLost, Conflict
from ..jobs import Job
from ..locks import HeldLock, Lock
from ..wire import lock_key
from .arguments import LONGEST_WAIT, Id, Json, OrNull, Timeout


class TeamTools:
    def __init__(self, agent: AsyncClient) -> None:
        self._agent = agent
        self._locks: dict[str, tuple[Lock, HeldLock]] = {}
        #: In one context, the agent's locks nest and do not wait for each other.
        self._locking = contextvars.Context()
        #: With the iterator that gave it, whose end would give the job back.
        self._claim: tuple[Job, object] | None = None
        self._claiming = asyncio.Lock()

    async def agents(self) -> object:
        """List the agents of your team, whether each still runs, and how the others ended."""
        fields = ("name", "parent", "state", "status", "summary")
        rows = (await self._agent.call("session.agents"))["agents"]
        return {"you": self._agent.name, "agents": [{f: row[f] for f in fields} for row in rows]}

    async def get(self, key: str) -> object:
        """Read a value that the whole team shares. Version 0 means that there is none."""
        return await self._agent.call("context.get", key=key)

    async def set(
        self,
        key: str,
        value: Json,
        if_version: Annotated[
            int | None, Field(description="Only at this version; 0 for a new key.")
        ] = None,
    ) -> object:
        """Store a value that the whole team shares."""
        try:
            stored = await self._agent.call(
                "context.set", key=key, value=value, ifVersion=if_version
            )
        except Conflict as conflict:
            version = conflict.data["version"]
            raise ToolError(f"The key is at version {version}: read it again.") from None
        return {"version": stored["version"]}

    async def keys(self, prefix: str | None = None) -> object:
        """List the keys of the values that the team shares."""
        return {"keys": await self._agent.context.keys(prefix)}

    async def lock(self, path: str, timeout: Timeout = LONGEST_WAIT) -> object:
        """Keep other agents from locking a path, or anything below it, until you Unlock or end."""
        key = lock_key(path)
        if key in self._locks and self._locks[key][1].lost:
            await self.unlock(path)  # raises LockLost, with the cause

        async def acquire() -> None:
            lock = self._agent.lock(path, timeout=timeout)
            self._locks[key] = lock, await lock.__aenter__()

        if key not in self._locks:
            await asyncio.create_task(acquire(), context=self._locking)
        return {"locked": path, "fence": self._locks[key][1].fence}

    async def unlock(self, path: str) -> object:
        """Give up a lock. It is an error if the lock was lost while you held it."""
        if not (entry := self._locks.pop(lock_key(path), None)):
            held = [held.path for _, held in self._locks.values()]
            raise ToolError(f"You hold no lock on {path!r}. You hold: {held}")
        release = entry[0].__aexit__(None, None, None)
        await asyncio.shield(asyncio.create_task(release, context=self._locking))
        return {"unlocked": path}

    async def add_job(
        self,
        title: str,
        payload: Json = None,
        after: Annotated[
            OrNull[tuple[Id, ...]], Field(description="Ids of jobs to succeed first.")
        ] = (),
    ) -> object:
        """Put a job on the team's board, for any agent to claim."""
        return {"id": await self._agent.add_job(title, payload, after=after)}

    async def jobs(self) -> object:
        """List the jobs on the board, with their states and results."""
        return {"jobs": await self._agent._job_rows()}

    async def claim_job(self, timeout: Timeout = LONGEST_WAIT) -> object:
        """Take the next job from the board, waiting for one to be ready. Null: none is left.
        Until you call FinishJob, this gives the job that you hold."""
        try:
            async with asyncio.timeout(max(timeout, 1)), self._claiming:
                if not self._claim or self._claim[0].lost:
                    jobs = self._agent.jobs()
                    job = await anext(jobs, None)  # noqa: F821
                    self._claim = (job, jobs) if job else None
        except TimeoutError:
            return "No job became ready in time. Call this again to wait on."
        fields = ("id", "title", "payload", "attempt")
        return {"job": self._claim and {field: getattr(self._claim[0], field) for field in fields}}

    async def finish_job(
        self,
        status: OrNull[Literal["success", "failure", "retry"]] = "success",
        result: Json = None,
    ) -> object:
        """End the job that you hold. A failure is final; retry offers it to the team again."""
        if not (claim := self._claim):
            raise ToolError("You hold no job. Call ClaimJob first.")
        job = claim[0]
        try:
            await {"success": job.finish, "failure": job.fail, "retry": job.retry}[status](result)
        except ClaimLost:
            self._claim = None
            raise
        finally:
            if job._claim.settled:  # it is not if the result was refused
                self._claim = None
        return {"finished": job.id}

    async def complete(
        self,
        status: OrNull[Literal["success", "failure"]] = "success",
        summary: Annotated[OrNull[str], Field(description="What happened, in a few lines.")] = "",
        result: Json = None,
    ) -> object:
        """Record your one result when all your work is done. It cannot be changed. It frees your
        locks and your job, and nobody can ask you anything afterwards."""
        await self._agent.complete(status, summary, result)
        self._locks, self._claim = {}, None
        if (first := (await self._agent.wait_for(str(self._agent.name))).status) != status:
            raise ToolError(f"You had already ended, and that result stands: {first}.")
        return {"completed": True}

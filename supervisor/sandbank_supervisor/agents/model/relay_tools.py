"""The tools through which a model works with its team."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import asdict
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from sandbank_agent import AsyncClient, ClaimLost, Conflict, HeldLock, Job
from sandbank_agent.wire import TASK_CANCEL, TASK_REQUEST, lock_key

from ...policy import Need
from ..tools import Parameters, Tool, ToolError
from ..tools.tool import Result
from .inbox import Inbox

LONGEST_WAIT = 3600

Id = Annotated[str, Field(coerce_numbers_to_str=True)]
"""Ids look like numbers, and models send them as such."""


class _Waiting(Parameters):
    timeout: float = Field(300, ge=0, le=LONGEST_WAIT, description="Seconds.")


class _Addressed(Parameters):
    to: str = Field(description="An agent's name, or orchestrator.")
    message: Any = Field(description="Text, or any JSON that the recipient expects.")

    @field_validator("type", check_fields=False)
    @classmethod
    def _is_no_task(cls, type: str) -> str:
        """As a message, a Task would get round plan mode."""
        if type in (TASK_REQUEST, TASK_CANCEL):
            raise ValueError("that type is Sandbank's own; to delegate, use the tool Task")
        return type


class Send(_Addressed):
    type: str = "message"
    steer: bool = Field(False, description="Interrupt what the recipient is doing.")


class Ask(_Waiting, _Addressed):
    type: str = "question"


class Reply(Parameters):
    question_id: Id
    message: Any = Field(description="Text, or any JSON that the asker expects.")


class Key(Parameters):
    key: str


class Entry(Key):
    value: Any = Field(description="Any JSON.")
    if_version: int | None = Field(None, description="Only at this version; 0 for a new key.")


class Prefix(Parameters):
    prefix: str | None = None


class Unlock(Parameters):
    path: str


class Lock(_Waiting, Unlock):
    pass


class NewJob(Parameters):
    title: str
    payload: Any = Field(None, description="Any JSON.")
    after: list[Id] = Field([], description="Ids of jobs that must succeed first.")


class Outcome(Parameters):
    status: Literal["success", "failure", "retry"] = "success"
    result: Any = Field(None, description="Any JSON.")


class RelayTools:
    """Each method's docstring is what the model reads. Closing the client frees what is held."""

    def __init__(self, client: AsyncClient, inbox: Inbox) -> None:
        self._client = client
        self._inbox = inbox
        self._locks: dict[str, tuple[AbstractAsyncContextManager[object], HeldLock]] = {}
        self._holder = contextvars.Context()
        """Each call is a task, and the client keeps tasks apart unless they share this."""
        self._locking = asyncio.Lock()
        self._claim: tuple[Job, object] | None = None
        """With the iterator that gave it, whose end would give the job back."""
        self._claiming = asyncio.Lock()

    def tools(self) -> list[Tool[Any]]:
        return [
            _tool("SendMessage", Send, self._send, "relay.message", "send", "to"),
            _tool("Ask", Ask, self._ask, "relay.message", "send", "to"),
            _tool("Reply", Reply, self._reply, "relay.message", "reply"),
            _tool("Wait", _Waiting, self._wait, "relay.message", "wait"),
            _tool("ListAgents", Parameters, self._agents, "relay.agents", "read"),
            _tool("ContextGet", Key, self._get, "relay.context", "read", "key"),
            _tool("ContextSet", Entry, self._set, "relay.context", "write", "key"),
            _tool("ContextKeys", Prefix, self._keys, "relay.context", "read"),
            _tool("Lock", Lock, self._lock, "relay.lock", "hold", "path"),
            _tool("Unlock", Unlock, self._unlock, "relay.lock", "hold", "path"),
            _tool("AddJob", NewJob, self._add_job, "relay.job", "add"),
            _tool("ListJobs", Parameters, self._jobs, "relay.job", "read"),
            _tool("ClaimJob", _Waiting, self._claim_job, "relay.job", "work"),
            _tool("FinishJob", Outcome, self._finish_job, "relay.job", "work"),
        ]

    async def _send(self, args: Send) -> Result:
        """Send a message to another agent, without waiting for an answer."""
        priority: Literal["steer", "normal"] = "steer" if args.steer else "normal"
        return {"id": await self._client.send(args.to, args.type, args.message, priority=priority)}

    async def _ask(self, args: Ask) -> Result:
        """Ask another agent a question, and wait for its reply."""
        reply = await self._client.ask(args.to, args.type, args.message, timeout=args.timeout)
        return {"reply": reply}

    async def _reply(self, args: Reply) -> Result:
        """Answer a message that has a question_id. Its sender waits until you do."""
        await self._client.call("message.reply", id=args.question_id, payload=args.message)
        return {"replied": True}

    async def _wait(self, args: _Waiting) -> Result:
        """Wait for a message. It is shown after this call's result."""
        await self._inbox.until(lambda: self._inbox.unread, args.timeout)
        return {"messages": len(self._inbox.unread)}

    async def _agents(self, args: Parameters) -> Result:
        """List the agents of your team, and whether each still runs."""
        agents = await self._client.agents()
        shown = ("name", "parent", "state", "status")
        return {"agents": [{key: getattr(agent, key) for key in shown} for agent in agents]}

    async def _get(self, args: Key) -> Result:
        """Read a value that the whole team shares. Version 0 means that there is none."""
        entry = await self._client.call("context.get", key=args.key)
        return {"value": entry.get("value"), "version": entry["version"]}

    async def _set(self, args: Entry) -> Result:
        """Store a value that the whole team shares."""
        params = {"key": args.key, "value": args.value, "ifVersion": args.if_version}
        try:
            return {"version": (await self._client.call("context.set", **params))["version"]}
        except Conflict as conflict:
            raise ToolError("The key has another version.", current=conflict.data) from None

    async def _keys(self, args: Prefix) -> Result:
        """List the keys of the values that the team shares."""
        return {"keys": await self._client.context.keys(args.prefix)}

    async def _lock(self, args: Lock) -> Result:
        """Keep other agents from locking a path, or anything below it, until you Unlock or end."""
        key = lock_key(args.path)

        async def acquire() -> None:
            lock = self._client.lock(args.path, timeout=args.timeout)
            self._locks[key] = lock, await lock.__aenter__()

        async with self._locking:
            if key not in self._locks:
                await asyncio.create_task(acquire(), context=self._holder)
            elif self._locks[key][1].lost:
                await self._unlock(args)  # It raises, with the cause.
        return {"locked": args.path}

    async def _unlock(self, args: Unlock) -> Result:
        """Give up a lock."""
        if not (entry := self._locks.pop(lock_key(args.path), None)):
            paths = [held.path for _, held in self._locks.values()]
            raise ToolError(f"You hold no lock on {args.path!r}.", held=paths)
        await asyncio.create_task(entry[0].__aexit__(None, None, None), context=self._holder)
        return {"unlocked": args.path}

    async def _add_job(self, args: NewJob) -> Result:
        """Put a job on the team's board, for any agent to claim."""
        return {"id": await self._client.add_job(args.title, args.payload, after=args.after)}

    async def _jobs(self, args: Parameters) -> Result:
        """List the jobs on the board, with their states and results."""
        return {"jobs": [asdict(job) for job in await self._client.list_jobs()]}

    async def _claim_job(self, args: _Waiting) -> Result:
        """Take the next job from the board, waiting for one to be ready. Null: none is left."""
        async with self._claiming:
            if self._claim:
                raise ToolError(f"You hold job {self._claim[0].id}. Call FinishJob first.")
            jobs = self._client.jobs()
            try:
                job = await asyncio.wait_for(anext(jobs, None), max(args.timeout, 1))
            except TimeoutError:
                raise ToolError("Jobs are open, but none became ready in time.") from None
            self._claim = (job, jobs) if job else None
        shown = ("id", "title", "payload", "attempt")
        return {"job": job and {key: getattr(job, key) for key in shown}}

    async def _finish_job(self, args: Outcome) -> Result:
        """End the job that you hold. A failure is final; retry offers it to the team again."""
        if not (claim := self._claim):
            raise ToolError("You hold no job. Call ClaimJob first.")
        job = claim[0]
        finish = {"success": job.finish, "failure": job.fail, "retry": job.retry}[args.status]
        try:
            await finish(args.result)
        except ClaimLost:
            self._claim = None
            raise
        finally:
            if job._claim.settled:  # It is not if the result was refused.
                self._claim = None
        return {"finished": job.id}


def _tool(
    name: str,
    parameters: type[Parameters],
    method: Callable[[Any], Awaitable[Result]],
    kind: str,
    action: str,
    subject: str | None = None,
) -> Tool[Any]:
    """`subject` is the parameter that a policy sees as the need's id."""

    async def needs(args: Parameters, _: object) -> list[Need]:
        return [Need(kind=kind, action=action, id=subject and getattr(args, subject))]

    return Tool(
        name,
        method.__doc__ or "",
        parameters,
        lambda args, _: method(args),
        needs=needs,
        reads_files=False,
        times_itself=True,
    )

"""The client's API. `Client`, in blocking.py, runs these same coroutines without an event loop."""

from __future__ import annotations

import os
import sys
from contextlib import suppress

from . import wire
from .context import Context
from .errors import ArtifactRefused, ConfigError, SandbankError, TaskRefused
from .idleness import Polls
from .inbox import Inbox, Messages, handle
from .leases import Leases
from .transport.config import Config
from .transport.driver import Driver
from .waiting import Deadline, milliseconds, suspend

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import AsyncIterator, Callable, Iterable
    from typing import Any, Literal, NoReturn

    from .inbox import Message
    from .jobs import Job
    from .locks import Lock
    from .records import AgentInfo, Completion, JobInfo
    from .transport.route import File
    from .waiting import Waiter

    Priority = Literal["normal", "steer"]
    Transport = Literal["auto", "http", "websocket"]


def connect(
    url: str | None = None,
    *,
    session_id: str | None = None,
    name: str | None = None,
    token: str | None = None,
    ws_url: str | None = None,
    transport: Transport = "auto",
    retry_for: float = 60.0,
    lease: float = 30.0,
    ca_file: File | None = None,
    own_relay: bool = False,
) -> AsyncClient:
    """A client for asyncio, to use in `async with`. It connects with its first call.

    Arguments default to the SANDBANK_* variables. Given a `url` and no `name`, the caller is the
    orchestrator. A call is retried for `retry_for` seconds. If this process dies, the messages,
    locks and jobs that it held are free after `lease` seconds at most. An https relay must have a
    certificate from an authority in `ca_file`, or without that, from one that the system trusts.
    `own_relay` says that the relay is suspended whenever this process is, as a run's own relay is.
    """
    config = Config(
        url, session_id, name, token, ws_url, transport, retry_for, lease, ca_file, own_relay
    )
    return AsyncClient(config, suspend)


class AsyncClient:
    """What `connect` returns.

    Calls take effect in the order they were made, retries included. A cancelled call is not
    tried again, but may have taken effect if it was already under way.
    """

    def __init__(self, config: Config, wait: Waiter) -> None:
        self.name, self.session_id = config.name, config.session_id
        self._driver = Driver(config, wait)
        self._inbox = Inbox(self._driver)
        self._leases = Leases(self._driver)
        self._inherited_trace = wire.inherited_trace()
        self._failed = False
        self.context = Context(self._driver)

    @property
    def transport(self) -> str | None:
        """Either http or websocket, once a call has been made."""
        return self._driver.transport

    async def call(self, method: str, /, **params: Any) -> Any:
        """Calls any relay method, with retries. Names and milliseconds are those of the wire."""
        if method in ("message.send", "message.broadcast") and "traceparent" not in params:
            params.update(wire.current_trace() or self._inherited_trace)
        return await self._driver.call(method, params)

    async def send(
        self,
        to: str,
        type: str,
        payload: Any = None,
        *,
        priority: Priority = "normal",
        strict: bool = True,
        ttl: float | None = None,
    ) -> str:
        """Sends a message, and returns its id once the relay has stored it.

        Without `strict`, mail for an unknown name goes to the orchestrator. After `ttl` seconds
        an unread message becomes a dead letter.
        """
        params = {
            "to": to,
            "type": type,
            "payload": payload,
            "priority": priority,
            "strict": strict,
        }
        if ttl is not None:
            _at_least(0.001, ttl=ttl)
            params["ttl"] = milliseconds(ttl)
        params.update(wire.current_trace() or self._inherited_trace)
        return str((await self._driver.call("message.send", params))["id"])

    async def ask(
        self,
        to: str,
        type: str,
        payload: Any = None,
        *,
        priority: Priority = "normal",
        timeout: float | None = None,
    ) -> Any:
        """Sends a question and returns the payload of its reply.

        Raises `RecipientGone` or `DeadLetter` as soon as no reply can come, and `TimeoutError`
        after `timeout` seconds.
        """
        deadline = Deadline(timeout)
        id = await self._send_question(to, type, payload, priority)
        try:
            if reply := await self._poll("message.await", "reply", deadline, id=id):
                return reply["payload"]
            raise TimeoutError(f"{to!r} did not reply within {timeout} s")
        except (SandbankError, GeneratorExit):
            raise
        except BaseException:
            self._driver.send("message.abandon", {"id": id})  # Nobody needs to answer it now.
            raise

    async def task(
        self,
        prompt: str,
        subagent_type: str | None = None,
        *,
        description: str = "",
        system_prompt: str | None = None,
        tools: list[str] | None = None,
        key: str | None = None,
        resume: str | None = None,
        timeout: float | None = None,
    ) -> dict[str, Any]:
        """Asks the supervisor to run a sub-agent, and to merge its edits into this agent's files.

        Returns a dict with the sub-agent's `result`, and with an `error` if the sub-agent failed.
        Raises `TaskRefused` if the sub-agent does not start. If this call is cancelled or reaches
        its `timeout`, the sub-agent is cancelled too.

        A call that repeats an earlier call's `key` gets that call's Task. With `resume`, the
        finished sub-agent of that name gets the prompt as a follow-up.
        """
        request: dict[str, Any] = {
            "prompt": prompt,
            "subagent_type": subagent_type,
            "description": description,
            "system_prompt": system_prompt,
            "tools": tools,
            "key": key,
            "resume": resume,
        }
        if not (answer := await self._request(wire.TASK_REQUEST, request, timeout)):
            raise TimeoutError(f"the Task did not end within {timeout} s, and is cancelled")
        if "refused" in answer:
            raise TaskRefused(answer["refused"])
        return answer

    async def put_artifact(self, path: str | os.PathLike[str], name: str) -> int:
        """Hands a file of up to 2 GiB to the run under `name`, and returns its size."""
        return await self._move_artifact("put", name, os.path.abspath(path))

    async def get_artifact(
        self, name: str, path: str | os.PathLike[str], *, wait: float = 0
    ) -> int:
        """Writes an artifact to `path`, and returns its size.

        Raises `TimeoutError` if the run has no artifact of that name after `wait` seconds.
        """
        return await self._move_artifact("get", name, os.path.abspath(path), wait)

    async def _move_artifact(self, action: str, name: str, path: str, wait: float = 0) -> int:
        """`path` is absolute, or relative to the agent's working folder."""
        request = {"action": action, "name": name, "path": path, "wait": min(wait, 1e9)}
        answer = await self._request(wire.ARTIFACT_REQUEST, request, None) or {}
        if "refused" in answer:
            raise ArtifactRefused(answer["refused"])
        if answer["size"] is None:
            raise TimeoutError(f"the run has no artifact {name!r} after {wait:g} s of waiting")
        return int(answer["size"])

    async def _send_question(self, to: str, type: str, payload: object, priority: Priority) -> str:
        question = {"to": to, "type": type, "payload": payload, "priority": priority}
        return str((await self.call("message.send", ask=True, **question))["id"])

    async def _request(
        self, type: str, payload: object, timeout: float | None
    ) -> dict[str, Any] | None:
        """Returns the supervisor's answer, or None at the timeout. Giving up cancels the request.

        A request is a steer message, so it fits even if the orchestrator's inbox is full.
        """
        deadline = Deadline(timeout)
        id = await self._send_question("orchestrator", type, payload, "steer")
        try:
            if not (reply := await self._poll("message.await", "reply", deadline, id=id)):
                raise TimeoutError
        except (SandbankError, GeneratorExit):
            raise
        except BaseException as error:
            with suppress(SandbankError):
                await self._send_question("orchestrator", wire.REQUEST_CANCEL, id, "steer")
            if isinstance(error, TimeoutError):
                return None
            raise
        return dict(reply["payload"])

    async def broadcast(
        self, type: str, payload: Any = None, *, priority: Priority = "normal"
    ) -> list[str]:
        """Sends to everyone else. Returns the names that were skipped for a full inbox."""
        result = await self.call("message.broadcast", type=type, payload=payload, priority=priority)
        return list(result.get("skipped", ()))

    async def recv(
        self, *, wait: float = 0, limit: int = 100, auto_ack: bool = True
    ) -> list[Message]:
        """Returns the messages in the inbox, and waits up to `wait` seconds if there are none.

        With `auto_ack`, the next `recv` acknowledges them. Cancelling loses no message.
        """
        _at_least(0, wait=wait)
        _at_least(1, limit=limit)
        return await self._inbox.receive(limit, wait, auto_ack)

    def messages(self, *, auto_ack: bool = True, prefetch: int = 1) -> AsyncIterator[Message]:
        """Yields messages until the client is closed, holding at most `prefetch` at a time.

        With `auto_ack`, asking for the next message acknowledges the previous one. Otherwise the
        loop pauses while `prefetch` messages await `ack` or `retry`. Cancelling loses no message.
        """
        _at_least(1, prefetch=prefetch)
        return Messages(self._inbox, auto_ack, prefetch)

    async def handle(self, handler: Callable[[Message], Any]) -> None:
        """Calls `handler` for each message, until it completes the agent or the client is closed.

        When the handler returns, the message is acknowledged, and a question gets the returned
        value as its reply. If the handler raises, the error is logged and the message comes again.
        """
        await handle(self._inbox, handler)

    def lock(self, path: str | os.PathLike[str], *, timeout: float | None = None) -> Lock:
        """Locks a path, and everything below it, for the duration of a `with` block.

        Entering raises `TimeoutError` after `timeout` seconds. Leaving raises `LockLost` if the
        lock was lost meanwhile.
        """
        from .locks import Lock

        return Lock(self._leases, os.fspath(path), timeout)

    async def add_job(
        self, title: str, payload: Any = None, *, after: Iterable[str] = (), max_attempts: int = 3
    ) -> str:
        """Adds a job and returns its id. It is ready once the jobs in `after` have succeeded."""
        ids = [after] if isinstance(after, str) else list(after)
        params = {"title": title, "payload": payload, "after": ids, "maxAttempts": max_attempts}
        return str((await self.call("job.add", **params))["id"])

    async def list_jobs(self) -> list[JobInfo]:
        """Returns every job, in the order in which they were added."""
        from .records import JobInfo, from_wire

        return [from_wire(JobInfo, job) for job in await self._job_rows()]

    def jobs(self) -> AsyncIterator[Job]:
        """Claims and yields one job at a time, until every job has ended.

        Asking for the next job marks the previous one as succeeded. If you leave the loop in any
        other way, including `break`, an unfinished job is offered again.
        """
        from .jobs import Jobs

        return Jobs(self._leases)

    async def work(self, handler: Callable[[Job], Any]) -> None:
        """Calls `handler` for each job, until every job has ended.

        The handler's return value is the job's result. If the handler raises, the error is logged,
        the job is offered again, and the loop continues.
        """
        from .jobs import work

        await work(self._leases, handler)

    async def complete(
        self, status: str = "success", summary: str = "", result: Any = None
    ) -> None:
        """Records this agent's one result. Success also acknowledges the messages in hand."""
        await self.call("sandbox.complete", status=status, summary=summary, result=result)
        self._leases.end_all(None)
        self._failed = self._failed or status != "success"
        await self._inbox.complete(success=not self._failed)

    async def wait_for(self, name: str, timeout: float | None = None) -> Completion:
        """Returns how that agent ended. Raises `TimeoutError` if it still runs after `timeout`."""
        from .records import Completion, from_wire

        if end := await self._poll("sandbox.wait", "completion", Deadline(timeout), name=name):
            return from_wire(Completion, end)
        raise TimeoutError(f"{name!r} did not complete within {timeout} s")

    async def agents(self) -> list[AgentInfo]:
        """Returns the registered agents, in order, without the orchestrator."""
        from .records import AgentInfo, from_wire

        agents = (await self.call("session.agents"))["agents"]
        return [from_wire(AgentInfo, agent) for agent in agents]

    async def close(self) -> None:
        """Settles messages, locks and jobs, and disconnects. Calls under way get `ClientClosed`.

        If you call this while an exception is being handled, as in a `finally` block, the
        messages in hand are not acknowledged.
        """
        await self._close(sys.exc_info()[1])

    async def __aenter__(self) -> AsyncClient:
        return self

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        await self._close(error)

    def __enter__(self) -> NoReturn:
        raise TypeError(
            "connect() is for `async with`. Without asyncio, write `with Client() as agent:`"
        )

    def __exit__(self, *exc_info: object) -> None:
        """This never runs, but Python looks for it before it calls `__enter__`."""

    async def _close(self, error: object) -> None:
        if self._driver.has_lost_thread:  # After `fork`, what the client holds is the parent's.
            return
        try:
            await self._leases.close(error)
            await self._inbox.close(success=error is None and not self._failed)
            await self._driver.drain()
        finally:
            stopped = self._driver.stop()
        await self._driver.wait(stopped, None)

    async def _poll(self, method: str, field: str, deadline: Deadline, **params: Any) -> Any:
        """Polls until that field of the answer is set. Returns it, or None at the deadline."""
        with Polls(self._driver, deadline.left()) as polls:
            while True:
                wait, idle = milliseconds(polls.poll()), polls.idle()
                answer = await self.call(method, wait=wait, idle=idle, **params)
                if answer[field] or polls.passed():
                    return answer[field]

    async def _job_rows(self) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = []
        while page := (await self.call("job.list", after=rows[-1]["id"] if rows else None))["jobs"]:
            rows += page
        return rows


def _at_least(least: float, **arguments: float) -> None:
    for name, value in arguments.items():
        if not value >= least:
            raise ConfigError(f"{name} must be at least {least}, not {value!r}")

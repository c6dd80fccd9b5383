"""What code in a sandbox asks of the supervisor: to run a Task, or to move an artifact."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any, Literal

import msgspec

from sandbank_agent import SandbankError
from sandbank_agent.wire import REQUEST_CANCEL, REQUESTS, TASK_REQUEST

from ..artifacts import Artifacts
from ..errors import SupervisorError, TaskRefused
from ..policy import Approval, Policy
from ..sandboxes import SandboxError
from ..specs.task import TaskRequest, need_of_task
from ..waiting import cancel_and_wait
from .lifecycle import Lifecycle
from .link import Link

TASK_KEYS = ("prompt", "subagent_type", "description", "system_prompt", "tools", "key", "resume")

logger = logging.getLogger("sandbank.supervisor")


class ArtifactRequest(msgspec.Struct):
    action: Literal["put", "get"]
    name: str
    path: str
    wait: float = 0


class RequestServer:
    """Serves the requests, each of which arrives as a question to the orchestrator.

    It reads the relay's list of open questions, so the user's own mail stays in the inbox.
    """

    def __init__(
        self, link: Link, lifecycle_of: Callable[[str], Lifecycle | None], artifacts: Artifacts
    ) -> None:
        self._link, self._lifecycle_of, self._artifacts = link, lifecycle_of, artifacts
        self._last_id = "0"
        self._serving: dict[tuple[str, str], asyncio.Task[None]] = {}
        self._reading = asyncio.Lock()
        self._has_news = asyncio.Event()

    @property
    def is_moving_artifacts(self) -> bool:
        return any(task.get_name() != TASK_REQUEST for task in self._serving.values())

    def wake(self) -> None:
        self._has_news.set()

    async def serve(self) -> None:
        """Read the new requests after each `wake`, until cancelled."""
        while True:
            self._has_news.clear()
            await self.read_new()
            await self._has_news.wait()

    async def read_new(self) -> None:
        async with self._reading:
            async for question in self._link.questions(after=self._last_id):
                self._last_id = id = question["id"]
                sender, type, payload = question["from"], question["type"], question["payload"]
                if type == REQUEST_CANCEL:
                    if cancelled := self._serving.get((sender, str(payload))):
                        cancelled.cancel()
                    await self._link.reply(id, None)
                elif type in REQUESTS:
                    answering = asyncio.create_task(
                        self._answer(sender, id, type, payload), name=type
                    )
                    self._serving[sender, id] = answering
                    await self._link.acknowledge(id)

    async def refuse_all(self) -> None:
        """For a resumed run, in which the processes that made the open requests are gone."""
        async for question in self._link.questions(after=self._last_id):
            self._last_id = question["id"]
            if question["type"] in REQUESTS:
                await self._link.reply(question["id"], {"refused": "the supervisor died"})

    async def cancel_requests_of(self, name: str) -> None:
        """The agent's process is gone, so nobody waits for what it asked for."""
        await self.read_new()
        self.stop_answering(name)

    def stop_answering(self, name: str) -> None:
        for (sender, _), answering in self._serving.items():
            if sender == name:
                answering.cancel()

    async def close(self) -> None:
        await cancel_and_wait(*self._serving.values())

    async def _answer(self, sender: str, id: str, type: str, payload: Any) -> None:
        answer: dict[str, Any] = {"refused": "the request was cancelled"}
        try:
            if not (agent := self._lifecycle_of(sender)):
                raise SupervisorError(f"agent {sender!r} has ended, or has no sandbox of this run")
            if type == TASK_REQUEST:
                answer = await _run_task(agent, payload)
            else:
                answer = await _move_artifact(agent, payload, self._artifacts)
        except Exception as error:
            if not isinstance(error, SupervisorError):
                logger.exception("A request of agent %r failed unexpectedly", sender)
            answer = {"refused": str(error)}
        finally:
            try:
                await self._link.reply(id, answer)
            except SandbankError as error:
                logger.warning("A request of agent %r could not be answered: %s", sender, error)
            finally:
                del self._serving[sender, id]


async def _run_task(parent: Lifecycle, payload: Any) -> dict[str, Any]:
    if not isinstance(payload, dict) or "prompt" not in payload or payload.keys() - TASK_KEYS:
        raise TaskRefused(f"a Task has a prompt, and may have: {', '.join(TASK_KEYS[1:])}")
    request = TaskRequest(**payload)
    policy, need = parent.spec.policy or Policy(), need_of_task(request.subagent_type)
    objection = policy.objection(need, "/")
    if not objection and policy.asks("Task", [need]):
        objection = await parent.person.objection(Approval(parent.name, "Task", payload, [need]))
    if objection:
        raise TaskRefused(objection)
    async with parent.waits.waiting():
        return (await parent.task(request)).as_dict()


async def _move_artifact(agent: Lifecycle, payload: Any, artifacts: Artifacts) -> dict[str, Any]:
    """The bytes go between the sandbox and the run's folder, and never through the relay."""
    if not (sandbox := agent.sandbox.current):
        raise SupervisorError(f"agent {agent.name!r} has no sandbox now")
    try:
        request = msgspec.convert(payload, ArtifactRequest)
        if request.action == "put":
            return {"size": await artifacts.put(sandbox, request.path, request.name)}
        return {"size": await artifacts.get(sandbox, request.name, request.path, request.wait)}
    except (SandboxError, OSError, ValueError) as error:
        raise SupervisorError(str(error)) from error

"""Serves `agent.task`, which is a question to the orchestrator that no listener sees.

Requests are read from the relay's list of open questions, so the user's mail stays in the inbox.
"""

import asyncio
import logging
from typing import Any

from sandbank_agent import SandbankError
from sandbank_agent.wire import TASK_CANCEL, TASK_REQUEST

from ..errors import SupervisorError, TaskRefused
from ..policy import Approval, Policy
from ..specs.task import TaskRequest, need_of_task
from ..waiting import cancel_and_wait, keep_running
from .assignment import Surroundings
from .roster import Roster

_KEYS = ("prompt", "subagent_type", "description", "system_prompt", "tools")

logger = logging.getLogger("sandbank.supervisor")


class Desk:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._after = "0"
        self._serving: dict[tuple[str, str], asyncio.Task[None]] = {}
        self._waiting = asyncio.Event()

    def wake(self) -> None:
        self._waiting.set()

    async def open(self, around: Surroundings) -> None:
        """Refuse the requests that are there already: the processes that made them are gone."""
        async for question in around.link.questions(self._after):
            self._after = question["id"]
            if question["type"] in (TASK_REQUEST, TASK_CANCEL):
                await around.link.reply(question["id"], {"refused": "its supervisor died"})
        self._reading = asyncio.create_task(
            keep_running("Reading requests for Tasks", lambda: self._read(around))
        )

    async def close(self) -> None:
        await cancel_and_wait(self._reading, *self._serving.values())

    def take_in(self, event: dict[str, Any]) -> None:
        data = event["data"]
        if event["kind"] == "message.sent" and data["type"] in (TASK_REQUEST, TASK_CANCEL):
            self.wake()
        elif event["kind"] == "agent.restarted":  # Nobody waits for the old process's Tasks.
            for (sender, _), serving in self._serving.items():
                if sender == event["agent"]:
                    serving.cancel()

    async def _read(self, around: Surroundings) -> None:
        while True:
            self._waiting.clear()
            async for question in around.link.questions(self._after):
                self._after = id = question["id"]
                sender, payload = question["from"], question["payload"]
                if question["type"] == TASK_REQUEST:
                    task = asyncio.create_task(self._serve(around, id, sender, payload))
                    self._serving[sender, id] = task
                    await around.link.acknowledge(id)
                elif question["type"] == TASK_CANCEL:
                    if serving := self._serving.get((sender, str(payload))):
                        serving.cancel()
                    await around.link.reply(id, None)
            await self._waiting.wait()

    async def _serve(self, around: Surroundings, id: str, sender: str, payload: Any) -> None:
        answer = {"refused": "the Task was cancelled"}
        try:
            answer = await self._run(around, sender, payload)
        except SupervisorError as error:
            answer = {"refused": str(error)}
        finally:
            del self._serving[sender, id]
            try:
                await around.link.reply(id, answer)
            except SandbankError as error:
                logger.warning("A Task of agent %r could not be answered: %s", sender, error)

    async def _run(self, around: Surroundings, sender: str, payload: Any) -> dict[str, Any]:
        if not isinstance(payload, dict) or "prompt" not in payload or payload.keys() - _KEYS:
            raise TaskRefused(f"a Task has a prompt, and may have: {', '.join(_KEYS[1:])}")
        request = TaskRequest(**payload)
        assignment = self._roster[sender].assignment
        policy, need = assignment.spec.policy or Policy(), need_of_task(request.subagent_type)
        why = policy.objection(need, "/")
        if not why and policy.asks("Task", [need]):
            why = await around.person.objection(Approval(sender, "Task", payload, [need]))
        if why:
            raise TaskRefused(why)
        async with assignment.place.waiting():
            return (await assignment.task(request)).as_dict()

"""Serves `agent.task`, which is a question to the orchestrator that no listener sees.

Requests are read from the session's events, so the user's mail can stay in the inbox. The relay
stores a repeated `send` once, and a request that is seen twice here is known by its id.
"""

import asyncio
import logging
from typing import Any

from sandbank_agent import SandbankError
from sandbank_agent.wire import TASK_CANCEL, TASK_REQUEST

from ..errors import SupervisorError, TaskRefused
from ..policy import Approval, Policy
from ..specs.task import TaskRequest, need_of_task
from ..waiting import cancel_and_wait
from .assignment import Surroundings
from .roster import Roster

_KEYS = ("prompt", "subagent_type", "description", "system_prompt", "tools")

logger = logging.getLogger("sandbank.supervisor")


class Desk:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._seen: set[str] = set()
        self._serving: dict[tuple[str, str], asyncio.Task[None]] = {}
        self._around: Surroundings | None = None

    def open(self, around: Surroundings) -> None:
        self._around = around
        self._seen |= around.past.requests

    async def close(self) -> None:
        self._around = None
        await cancel_and_wait(*self._serving.values())

    def take_in(self, event: dict[str, Any]) -> None:
        data = event["data"]
        if event["kind"] == "message.sent" and data["to"] == "orchestrator":
            self.take(data["id"], data["from"], data["type"], data["payload"])
        elif event["kind"] == "agent.restarted":  # Nobody waits for the old process's Tasks.
            for (sender, _), serving in self._serving.items():
                if sender == event["agent"]:
                    serving.cancel()

    def take(self, id: str, sender: str, type: str, payload: Any) -> bool:
        """Act on the message if it is about a Task, and say whether it is."""
        if type not in (TASK_REQUEST, TASK_CANCEL):
            return False
        if self._around and id not in self._seen:
            self._seen.add(id)
            serving = asyncio.create_task(self._serve(self._around, id, sender, type, payload))
            self._serving[sender, id] = serving
            serving.add_done_callback(lambda _: self._serving.pop((sender, id)))
        return True

    async def _serve(
        self, around: Surroundings, id: str, sender: str, type: str, payload: Any
    ) -> None:
        try:
            await around.link.acknowledge(id)
            if type == TASK_CANCEL:
                if serving := self._serving.get((sender, str(payload))):
                    serving.cancel()
                return
            try:
                answer = await self._run(around, sender, payload)
            except SupervisorError as error:
                answer = {"refused": str(error)}
            except asyncio.CancelledError:
                await around.link.reply(id, {"refused": "the Task was cancelled"})
                raise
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

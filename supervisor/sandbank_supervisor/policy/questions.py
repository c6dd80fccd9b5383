"""The questions that wait on the relay for a person, as any front end reads and answers them.

docs/reference/policy.md has the payloads. `session.questions` is the side that asks.
"""

import asyncio
import logging
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, Self

from sandbank_agent import AsyncClient, Conflict, SandbankError
from sandbank_agent.wire import APPROVAL_REQUEST, ASK_REQUEST, REQUESTS

from ..escaping import escaped
from ..redaction import Redactor
from ..waiting import cancel_and_wait, settled
from .person import PLAN_TOOL, Approval, Decision, NobodyThere, Person, Question
from .rules import Need

Kind = Literal["approval", "plan", "ask", "message"]

POLL = 0.5
"""Seconds between two checks of whether the questions being shown are still open."""

logger = logging.getLogger("sandbank.supervisor")


@dataclass(frozen=True)
class OpenQuestion:
    id: str
    kind: Kind
    """A question that an agent sent directly is a `message`, even if it imitates another kind."""
    agent: str
    type: str
    payload: Any
    timestamp: str

    @classmethod
    def from_row(cls, row: Mapping[str, Any], redactor: Redactor) -> Self:
        """Reads a row of `message.questions`."""
        kind: Kind = "message"
        agent, payload = row["from"], redactor.redact_texts(row["payload"])
        match row["from"], payload:
            case "orchestrator", {"agent": str(name), "tool": str(tool), "args": dict()}:
                if row["type"] == APPROVAL_REQUEST:
                    kind, agent = "plan" if tool == PLAN_TOOL else "approval", name
            case "orchestrator", {"agent": str(name), "questions": list()}:
                if row["type"] == ASK_REQUEST:
                    kind, agent = "ask", name
        return cls(row["id"], kind, agent, row["type"], payload, row["timestamp"])

    @property
    def approval(self) -> Approval:
        payload = self.payload
        needs = [Need.model_validate(need) for need in payload.get("needs", ())]
        return Approval(self.agent, payload["tool"], payload["args"], needs, payload.get("diff"))

    @property
    def questions(self) -> list[Question]:
        return [Question.model_validate(each) for each in self.payload["questions"]]


def waits_for_person(row: Mapping[str, Any]) -> bool:
    """Whether a row of `message.questions` is for a person, and its asker still waits."""
    return not row["abandoned"] and row["type"] not in REQUESTS


def as_reply(decision: Decision) -> dict[str, Any]:
    more = {"always": decision.always} if decision.approved else {"reason": decision.reason}
    return {"approved": decision.approved, **{key: value for key, value in more.items() if value}}


def as_decision(reply: Any) -> Decision:
    """Anything but a clear yes is a no."""
    if not isinstance(reply, dict):
        return Decision(False, reply if isinstance(reply, str) else None)
    reason = str(reply.get("reason") or "").strip() or None
    return Decision(reply.get("approved") is True, reason, reply.get("always") is True)


def too_late(id: str, refusal: Conflict) -> str:
    """The message for someone whose answer came too late. It says which answer counts."""
    if refusal.data.get("state") != "answered":
        return f"Question {id} is no longer open: {refusal}."
    match refusal.data.get("answer"):
        case {"approved": True}:
            outcome = "approved"
        case {"approved": False, "reason": reason}:
            outcome = f"refused ({reason})"
        case {"approved": False}:
            outcome = "refused"
        case _:
            outcome = "answered"
    return f"Question {id} was already {outcome}, and the first answer stands."


class Attendant:
    """Puts each open question to a `Person` once, and sends the answer to the relay.

    The person's callback is cancelled if the question is answered elsewhere, or withdrawn.
    """

    def __init__(
        self,
        client: AsyncClient,
        person: Person,
        redactor: Redactor,
        *,
        poll: float | None = None,
        on_nobody: Callable[[OpenQuestion], object] = lambda question: None,
    ) -> None:
        """Looks for new questions every `poll` seconds, and whenever `wake` is called."""
        self._client, self._person, self._poll = client, person, poll
        self._on_nobody, self._redactor = on_nobody, redactor
        self._asking: dict[str, asyncio.Task[None]] = {}
        self._replying: set[str] = set()
        self._has_news = asyncio.Event()

    @property
    def is_busy(self) -> bool:
        """Whether the person has a question in front of them."""
        return not all(task.done() for task in self._asking.values())

    def wake(self) -> None:
        self._has_news.set()

    async def serve(self) -> None:
        try:
            while True:
                self._has_news.clear()
                try:
                    await self._look()
                    is_busy = self.is_busy
                except SandbankError as error:
                    logger.debug("The open questions could not be read: %s", error)
                    is_busy = True
                with suppress(TimeoutError):
                    async with asyncio.timeout(POLL if is_busy else self._poll):
                        await self._has_news.wait()
        finally:
            await cancel_and_wait(*self._asking.values())
            self._asking.clear()

    async def _look(self) -> None:
        still_open, after = dict[str, Any](), None
        while rows := (await self._client.call("message.questions", after=after))["questions"]:
            after = rows[-1]["id"]
            still_open |= {row["id"]: row for row in rows if waits_for_person(row)}
        for id in self._asking.keys() - still_open.keys() - self._replying:
            self._asking.pop(id).cancel()
        for id, row in still_open.items():
            if id not in self._asking:
                question = OpenQuestion.from_row(row, self._redactor)
                self._asking[id] = asyncio.create_task(self._attend(question))

    async def _attend(self, question: OpenQuestion) -> None:
        try:
            reply = await self._reply_to(question)
        except NobodyThere:
            await settled(self._on_nobody(question))
            return
        self._replying.add(id := question.id)
        try:
            key = secrets.token_hex()
            await self._client.call(
                "message.reply", id=id, payload=reply, strict=True, idempotencyKey=key
            )
        except Conflict as refusal:
            logger.warning("%s", escaped(too_late(id, refusal)))
        except SandbankError as error:
            logger.warning("The answer to question %s could not be sent: %s", id, error)
            await settled(self._on_nobody(question))
        finally:
            self._replying.remove(id)

    async def _reply_to(self, question: OpenQuestion) -> Any:
        if question.kind == "message":
            return await self._person.answer(question.agent, question.type, question.payload)
        if question.kind == "ask":
            return {"answers": await self._person.ask(question.agent, question.questions)}
        return as_reply(await self._person.decide(question.approval))

"""Asks a person on an agent's behalf: for approvals, plans and AskUser.

Each request is a question on the relay, so the terminal, the console, the commands and the
session's own `Person` can all answer it, and the relay decides who was first. The supervisor asks
as the orchestrator and obeys only the replies to its own questions, so an agent can forge nothing.
"""

import asyncio
import contextlib
import difflib
import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any

from sandbank_agent import AsyncClient, SandbankError
from sandbank_agent.wire import APPROVAL_REQUEST, ASK_REQUEST, PERSON_REQUESTS
from sandbank_relay.settings import CENTURY_SECONDS

from ..escaping import escaped
from ..events import timestamp
from ..policy.person import Answers, Approval, Decision, NobodyThere, Person, Question
from ..policy.questions import Attendant, OpenQuestion, as_decision
from ..redaction import Redactor
from ..specs.session import SessionOptions
from ..waiting import uninterrupted
from .link import Link

MAX_DIFF = 500_000
"""Characters. In place of a longer diff, the person is shown the call's arguments."""
HOW_TO_WAIT = 'To wait for a person, set approvals = "wait"'

logger = logging.getLogger("sandbank.supervisor")


@dataclass
class _Waiting:
    """A question of this supervisor that is still open."""

    tool: str | None
    has_news: asyncio.Event = field(default_factory=asyncio.Event)
    own_reply: dict[str, Any] | None = None
    """What the supervisor will answer itself, unless a person answers first."""

    def settle(self, reply: dict[str, Any]) -> None:
        self.own_reply = self.own_reply or reply
        self.has_news.set()


class Questions:
    def __init__(
        self,
        link: Link,
        client: AsyncClient,
        run_id: str,
        options: SessionOptions,
        redactor: Redactor,
        waiting: Callable[[str], AbstractAsyncContextManager[None]],
    ) -> None:
        """`waiting` marks an agent as waiting, so that another may work in its place."""
        self._link, self._run_id, self._redactor, self._waiting = link, run_id, redactor, waiting
        self._timeout = options.approval_timeout if options.approvals == "wait" else None
        self._open: dict[str, _Waiting] = {}
        self._has_said_how_to_wait = False
        self.person = Person(self._approve, self._ask)
        """The `Person` that agents ask. It stands for whoever answers first."""
        self._own_person = options.person or Person()
        self._attendant = Attendant(client, self._own_person, redactor, on_nobody=self._note_nobody)

    @property
    def is_attended(self) -> bool:
        """Whether a person is looking at a question, or the user has asked to wait for a person."""
        return self._attendant.is_busy or self._timeout is not None

    async def serve(self) -> None:
        """Put the open questions to the session's own `Person`, until cancelled."""
        await self._attendant.serve()

    def note_question(self, sender: str) -> None:
        if sender == "orchestrator" or self._own_person.all_questions:
            self._attendant.wake()

    def note_reply(self, id: str) -> None:
        if waiting := self._open.get(id):
            waiting.has_news.set()

    def look_again(self) -> None:
        """Events were missed, so any question may be new or have its answer."""
        self._attendant.wake()
        for id in self._open:
            self.note_reply(id)

    async def withdraw_earlier(self) -> None:
        """For a resumed run. An agent that still needs an answer will ask again."""
        async for row in self._link.questions(after="0"):
            if row["from"] == "orchestrator" and row["type"] in PERSON_REQUESTS:
                await self._link.abandon(row["id"])

    async def _approve(self, approval: Approval) -> Decision:
        diff = approval.diff or _diff_of_arguments(approval)
        payload = {
            "args": dict(approval.args),
            "needs": [need.model_dump() for need in approval.needs],
            "diff": diff if diff and len(diff) <= MAX_DIFF else None,
        }
        reply = await self._reply(approval.agent, APPROVAL_REQUEST, payload, approval.tool)
        decision = as_decision(reply)
        if decision.covers_later_calls(approval.tool):
            for waiting in self._open.values():
                if waiting.tool == approval.tool:
                    waiting.settle({"approved": True})
        return decision

    async def _ask(self, agent: str, questions: Sequence[Question]) -> Answers:
        payload = {"questions": [question.model_dump() for question in questions]}
        ids = {question.id: self._redactor.redact(question.id) for question in questions}
        match reply := await self._reply(agent, ASK_REQUEST, payload):
            case {"answers": dict(answers)} if answers.keys() >= set(ids.values()):
                return {id: answers[shown] for id, shown in ids.items()}
            case str():
                return dict.fromkeys(ids, reply)
        reason = as_decision(reply).reason
        raise NobodyThere(f"the person gave no answer{f': {reason}' if reason else ''}")

    async def _reply(
        self, agent: str, type: str, payload: dict[str, Any], tool: str | None = None
    ) -> Any:
        """Ask, and return the first answer. Cancelling withdraws the question."""
        shown = self._redactor.redact_texts({**({"tool": tool} if tool else {}), **payload})
        shown = {"agent": agent, **shown, "expiresAt": self._expiry()}
        try:
            async with self._waiting(agent):
                reply = await self._ask_relay(agent, type, shown, _Waiting(tool))
        except SandbankError as error:
            raise NobodyThere(f"no person could be asked: {error}") from error
        if isinstance(reply, dict) and reply.get("unanswered"):
            raise NobodyThere(reply.get("reason"))
        return reply

    async def _ask_relay(self, agent: str, type: str, payload: Any, waiting: _Waiting) -> Any:
        sending = asyncio.create_task(self._send(agent, type, payload, waiting))
        timer, reply = None, None
        if self._timeout:
            expired = _unanswered(f"nobody answered within {self._timeout:,g} s")
            timer = asyncio.get_running_loop().call_later(self._timeout, waiting.settle, expired)
        try:
            id = await asyncio.shield(sending)
            while True:
                waiting.has_news.clear()
                if waiting.own_reply:
                    await self._link.reply(id, waiting.own_reply)
                if reply := await self._link.reply_to(id):
                    return reply["payload"]
                await waiting.has_news.wait()
        finally:
            if timer:
                timer.cancel()
            await uninterrupted(self._forget(sending, is_answered=reply is not None))

    async def _send(self, agent: str, type: str, payload: Any, waiting: _Waiting) -> str:
        id = await self._link.ask_on_behalf_of(agent, type, payload)
        self._open[id] = waiting
        return id

    async def _forget(self, sending: asyncio.Task[str], *, is_answered: bool) -> None:
        with contextlib.suppress(SandbankError):
            del self._open[id := await sending]
            if not is_answered:
                await self._link.abandon(id)
        self._attendant.wake()

    async def _note_nobody(self, question: OpenQuestion) -> None:
        """The session's own `Person` will not answer this question."""
        if question.kind == "message":  # Any reply would pass for an answer, so it stays open.
            return
        what = "an answer" if question.kind == "ask" else f"approval of {question.payload['tool']}"
        if self._timeout:
            until = datetime.fromisoformat(question.payload["expiresAt"]).astimezone()
            wait = f"{question.agent} waits for {what} until {until:%Y-%m-%d %H:%M:%S}"
            logger.warning("%s. See `sandbank questions %s`.", escaped(wait), self._run_id)
            return
        if not self._has_said_how_to_wait:
            self._has_said_how_to_wait = True
            need = escaped(f"{question.agent} needs {what}")
            logger.warning("warning: %s, and nobody is there. %s.", need, HOW_TO_WAIT)
        verb = "answer" if question.kind == "ask" else "give it"
        with contextlib.suppress(SandbankError):  # The session is closing.
            reply = _unanswered(f"nobody is there to {verb}. {HOW_TO_WAIT}")
            await self._link.reply(question.id, reply)

    def _expiry(self) -> str | None:
        if not self._timeout:
            return None
        return timestamp(datetime.now(UTC) + timedelta(seconds=min(self._timeout, CENTURY_SECONDS)))


def _unanswered(reason: str) -> dict[str, Any]:
    return {"approved": False, "reason": reason, "unanswered": True}


def _diff_of_arguments(approval: Approval) -> str | None:
    """For an Edit whose file was not looked at, such as Claude Code's."""
    match approval.args:
        case {"old_string": str(old), "new_string": str(new)} if approval.tool == "Edit":
            old_lines, new_lines = old.split("\n"), new.split("\n")
            lines = difflib.unified_diff(old_lines, new_lines, n=len(old_lines), lineterm="")
            return "".join(f"{line}\n" for line in list(lines)[3:]) or None  # Without line numbers.
    return None

"""The person who answers an agent's questions and approves its tool calls."""

import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, Field

from ..errors import SupervisorError
from ..waiting import settled
from .rules import Need

logger = logging.getLogger("sandbank.supervisor")

Answers = Mapping[str, str | list[str]]
PLAN_TOOL = "ExitPlanMode"
"""A plan is approved as a call of this tool."""


class NobodyThere(SupervisorError):
    """Raised when a question gets no answer. The message, if there is one, says why."""


@dataclass(frozen=True)
class Approval:
    """A tool call that waits for a person's approval."""

    agent: str
    tool: str
    args: Mapping[str, Any]
    needs: Sequence[Need] = ()
    diff: str | None = None
    """For Edit and Write, what the call would change."""


@dataclass(frozen=True)
class Decision:
    """An answer to an `Approval` that says more than yes or no."""

    approved: bool
    reason: str | None = None
    """Why the call is refused. The agent reads it."""
    always: bool = False
    """Whether a yes also covers every later call of the tool, by any agent."""

    def covers_later_calls(self, tool: str) -> bool:
        return self.approved and self.always and tool != PLAN_TOOL


class Option(BaseModel):
    label: str
    description: str


class Question(BaseModel):
    id: str = Field(description="A short name, under which this question's answer is returned.")
    header: str = Field(description="A title of a few words.")
    question: str
    options: list[Option] = Field(min_length=2, max_length=3)
    multiSelect: bool | None = Field(None, description="Whether several options may be chosen.")

    def answer_from(self, typed: str) -> str | list[str]:
        """The labels of the options whose numbers were typed, or else the words themselves."""
        labels = {str(number): option.label for number, option in enumerate(self.options, 1)}
        if not self.multiSelect:
            return labels.get(typed, typed)
        picks = dict.fromkeys(typed.replace(",", " ").split())
        are_numbers = picks and picks.keys() <= labels.keys()
        return [labels[pick] for pick in picks] if are_numbers else [typed]


class Person:
    """Answers an agent through two callbacks, which can be plain functions or async.

    `approve` decides on tool calls and plans, and `ask` answers AskUser. A request is refused if
    its callback is missing.
    """

    all_questions = False
    """Whether `answer` takes the questions that agents send to the orchestrator themselves."""

    def __init__(
        self,
        approve: Callable[[Approval], bool | Decision | Awaitable[bool | Decision]] | None = None,
        ask: Callable[[str, Sequence[Question]], Answers | Awaitable[Answers]] | None = None,
    ) -> None:
        self._approve = approve
        self._ask = ask
        self._approved_tools: set[str] = set()

    async def decide(self, approval: Approval) -> Decision:
        """Calls `approve`, or raises NobodyThere. Only `True` or a `Decision` can be a yes."""
        if self._approve is None:
            raise NobodyThere
        try:
            answer = await settled(self._approve(approval))
        except NobodyThere:
            raise
        except Exception as error:
            logger.exception("The approval callback failed")
            return Decision(False, f"the approval callback raised {type(error).__name__}")
        return answer if isinstance(answer, Decision) else Decision(answer is True)

    async def objection(self, approval: Approval) -> str | None:
        """Returns None if the call may go ahead, or else why it is refused."""
        if approval.tool in self._approved_tools:
            return None
        try:
            decision = await self.decide(approval)
        except NobodyThere as error:
            return f"it needs approval, and {str(error) or 'nobody is there to give it'}"
        if decision.covers_later_calls(approval.tool):
            self._approved_tools.add(approval.tool)
        if decision.approved is True:
            return None
        return (
            f"approval was denied: {decision.reason}" if decision.reason else "approval was denied"
        )

    async def ask(self, agent: str, questions: Sequence[Question]) -> dict[str, str | list[str]]:
        """Returns the answers by question id, or raises NobodyThere."""
        try:
            if self._ask is None:
                raise NobodyThere
            answers: Answers = await settled(self._ask(agent, questions))
            return {question.id: answers[question.id] for question in questions}
        except Exception as error:
            why = str(error) if isinstance(error, NobodyThere) else ""
            if not isinstance(error, NobodyThere):
                logger.exception("The question callback failed, or left a question out")
            why = why[:1].upper() + why[1:] or "Nobody is there to answer"
            raise NobodyThere(
                f"{why}. Use your own judgement, and say what you assumed."
            ) from error

    async def answer(self, agent: str, type: str, payload: Any) -> Any:
        """Replies to a question that an agent sent to the orchestrator, or raises NobodyThere."""
        raise NobodyThere

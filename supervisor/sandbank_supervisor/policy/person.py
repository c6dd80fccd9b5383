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


class NobodyThere(SupervisorError):
    """Raised when no person is available to answer a question."""


@dataclass(frozen=True)
class Approval:
    """A tool call that waits for a person's approval."""

    agent: str
    tool: str
    args: Mapping[str, Any]
    needs: Sequence[Need] = ()


class Option(BaseModel):
    label: str
    description: str


class Question(BaseModel):
    id: str = Field(description="The key of this question's answer.")
    header: str = Field(description="A title of a few words.")
    question: str
    options: list[Option] = Field(min_length=2, max_length=3)
    multiSelect: bool | None = Field(None, description="Whether several options may be chosen.")


class Person:
    """Two callbacks, plain or async. Without a callback, its requests are refused."""

    def __init__(
        self,
        approve: Callable[[Approval], bool | Awaitable[bool]] | None = None,
        ask: Callable[[str, Sequence[Question]], Answers | Awaitable[Answers]] | None = None,
    ) -> None:
        self._approve = approve
        self._ask = ask
        self._open_questions = 0

    @property
    def is_being_asked(self) -> bool:
        return self._open_questions > 0

    async def objection(self, approval: Approval) -> str | None:
        """Returns None if the callback answered `True`, or else why the call is refused."""
        self._open_questions += 1
        try:
            if self._approve is None:
                raise NobodyThere
            return None if await settled(self._approve(approval)) is True else "approval was denied"
        except NobodyThere:
            return "it needs approval, and nobody is there to give it"
        except Exception as error:
            logger.exception("The approval callback failed")
            return f"the approval callback raised {type(error).__name__}"
        finally:
            self._open_questions -= 1

    async def ask(self, agent: str, questions: Sequence[Question]) -> dict[str, str | list[str]]:
        """Returns the answers by question id, or raises NobodyThere."""
        self._open_questions += 1
        try:
            if self._ask is None:
                raise NobodyThere
            answers: Answers = await settled(self._ask(agent, questions))
            return {question.id: answers[question.id] for question in questions}
        except Exception as error:
            if not isinstance(error, NobodyThere):
                logger.exception("The question callback failed, or left a question out")
            raise NobodyThere(
                "Nobody is there to answer. Use your own judgement, and say what you assumed."
            ) from error
        finally:
            self._open_questions -= 1

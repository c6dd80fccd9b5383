"""Asks for approvals and answers at the terminal."""

import asyncio
import contextlib
import os
import sys
import termios
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from sandbank_agent import AsyncClient
from sandbank_agent.wire import dumps

from ..escaping import escaped, escaped_lines
from ..redaction import Redactor
from ..waiting import keep_running, until_ready
from .person import PLAN_TOOL, Answers, Approval, Decision, NobodyThere, Person, Question
from .questions import POLL, Attendant

MAX_SHOWN = 20_000
"""Characters of one argument or question. The start and the end are shown."""
IN_THE_DIFF = ("old_string", "new_string", "content")

Pause = Callable[[], contextlib.AbstractContextManager[object]]


async def answer_at_terminal(client: AsyncClient, pause: Pause = contextlib.nullcontext) -> None:
    """Put a session's open questions to the person at the terminal, until cancelled.

    `client` is the orchestrator's, in any process. Without a terminal, this returns at once.
    """
    if sys.stdin and sys.stdin.isatty():
        person, redactor = TerminalPerson(pause, all_questions=True), Redactor.of_this_process()
        attendant = Attendant(client, person, redactor, poll=POLL)
        await keep_running("Asking at the terminal", attendant.serve)


class TerminalPerson(Person):
    """Asks at the terminal, one question at a time. In a background job, it asks nobody.

    `pause` returns a context manager that stops other output while a question is open. `device`
    is the terminal to use, if it is not the one on standard input. With `all_questions`, the person
    also gets the questions that agents send to the orchestrator.
    """

    def __init__(
        self,
        pause: Pause = contextlib.nullcontext,
        device: str | None = None,
        *,
        all_questions: bool = False,
    ) -> None:
        super().__init__(self._confirm, self._ask_questions)
        self._pause = pause
        self._device = device
        self.all_questions = all_questions
        self._in_use = asyncio.Lock()

    async def _confirm(self, approval: Approval) -> Decision:
        is_plan = approval.tool == PLAN_TOOL
        always = "" if is_plan else f", a to allow every call of {approval.tool} in this run"
        lines = [*approval_lines(approval), escaped(f"Type y{always}, or a reason to refuse.")]
        async with self._terminal() as fd:
            typed = await _prompt(fd, lines, "Allow? [y/N] ")
        if typed.lower() in ("y", "yes", "a", "always"):
            return Decision(True, always=typed.lower().startswith("a"))
        return Decision(False, None if typed.lower() in ("", "n", "no") else typed)

    async def _ask_questions(self, agent: str, questions: Sequence[Question]) -> Answers:
        async with self._terminal() as fd:
            return {question.id: await _answer(fd, agent, question) for question in questions}

    async def answer(self, agent: str, type: str, payload: Any) -> Any:
        if self.all_questions:
            async with self._terminal() as fd:
                lines = message_lines(agent, type, payload)
                if typed := await _prompt(fd, lines, "Your answer, or Enter to leave it open: "):
                    return typed
        raise NobodyThere

    @contextlib.asynccontextmanager
    async def _terminal(self) -> AsyncIterator[int]:
        if self._device is None and not (sys.stdin and sys.stdin.isatty()):
            raise NobodyThere
        async with self._in_use:
            try:
                # Open the terminal again: making stdin non-blocking would affect stdout too.
                fd = os.open(self._device or "/dev/tty", os.O_RDWR | os.O_NOCTTY | os.O_NONBLOCK)
                try:
                    if self._device is None and os.tcgetpgrp(fd) != os.getpgrp():
                        raise NobodyThere
                    with self._pause():
                        yield fd
                finally:
                    os.close(fd)
            except (OSError, termios.error) as error:
                raise NobodyThere from error


def approval_lines(approval: Approval, most: int = MAX_SHOWN) -> list[str]:
    wish = "go ahead with its plan" if approval.tool == PLAN_TOOL else f"call {approval.tool}"
    lines = [escaped(f"{approval.agent} wants to {wish}")]
    for name, value in approval.args.items():
        if value is not None and not (approval.diff and name in IN_THE_DIFF):
            lines += _quoted(f"{name}: {_as_text(value)}", most)
    return lines + (_quoted(approval.diff, most) if approval.diff else [])


def question_lines(agent: str, question: Question, most: int = MAX_SHOWN) -> list[str]:
    lines = [escaped(f"{agent} asks"), *_quoted(f"{question.header}: {question.question}", most)]
    for number, option in enumerate(question.options, 1):
        lines += _quoted(f"{number}. {option.label}: {option.description}", most)
    return lines


def message_lines(agent: str, type: str, payload: Any, most: int = MAX_SHOWN) -> list[str]:
    return [escaped(f"{agent} asks you"), *_quoted(f"{type}: {_as_text(payload)}", most)]


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else dumps(value).decode()


def _quoted(text: str, most: int) -> list[str]:
    """Puts a bar before each line, so that an agent's text cannot pass for Sandbank's."""
    if (cut := len(text) - most) > 0:
        gap = f"[{cut:,} characters not shown: `sandbank questions` shows them]"
        text = f"{text[: most // 2]}\n{gap}\n{text[-(most // 2) :]}"
    return [f"  | {line}" for line in escaped_lines(text)]


async def _answer(fd: int, agent: str, question: Question) -> str | list[str]:
    lines = question_lines(agent, question)
    ask = f"{'Numbers' if question.multiSelect else 'A number'}, or your own words: "
    while not (typed := await _prompt(fd, lines, ask)):
        lines = []
    return question.answer_from(typed)


async def _prompt(fd: int, lines: list[str], ask: str) -> str:
    termios.tcflush(fd, termios.TCIFLUSH)  # What was typed before a question does not answer it.
    unsent = "\n".join(["", *lines, ask]).encode()
    typed = b""
    try:
        while unsent:
            await until_ready(fd, to_write=True)
            with contextlib.suppress(BlockingIOError):
                unsent = unsent[os.write(fd, unsent) :]
        while not typed.endswith(b"\n"):
            await until_ready(fd)
            with contextlib.suppress(BlockingIOError):
                if not (chunk := os.read(fd, 4096)):
                    raise NobodyThere
                typed += chunk
    except asyncio.CancelledError:
        with contextlib.suppress(OSError):
            os.write(fd, b"\nThe question was answered elsewhere, or withdrawn.\n")
        raise
    return typed.decode(errors="replace").strip()

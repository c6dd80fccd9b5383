"""Asks for approvals and answers at the terminal."""

import asyncio
import contextlib
import json
import os
import sys
import termios
from collections.abc import AsyncIterator, Callable, Sequence

from ..harmless import harmless, harmless_lines
from .person import Answers, Approval, NobodyThere, Person, Question

MAX_SHOWN = 20_000
"""Characters of one argument or question. The start and the end are shown."""


class TerminalPerson(Person):
    """Asks at the terminal, one question at a time. A job in the background has nobody to ask.

    `pause` returns a context manager that stops other output while a question is open. `device`
    is the terminal to use, if it is not the one on standard input.
    """

    def __init__(
        self,
        pause: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
        device: str | None = None,
    ) -> None:
        super().__init__(self._confirm, self._ask_questions)
        self._pause = pause
        self._device = device
        self._in_use = asyncio.Lock()

    async def _confirm(self, approval: Approval) -> bool:
        lines = [harmless(f"{approval.agent} wants to call {approval.tool}")]
        for name, value in approval.args.items():
            if value is not None:
                text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
                lines += _quoted(f"{name}: {text}")
        async with self._terminal() as fd:
            return (await _prompt(fd, lines, "Allow? [y/N] ")).lower() in ("y", "yes")

    async def _ask_questions(self, agent: str, questions: Sequence[Question]) -> Answers:
        async with self._terminal() as fd:
            return {question.id: await _answer(fd, agent, question) for question in questions}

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


def _quoted(text: str) -> list[str]:
    """Puts a bar before each line, so that an agent's text cannot pass for Sandbank's."""
    if (cut := len(text) - MAX_SHOWN) > 0:
        half = MAX_SHOWN // 2
        text = f"{text[:half]}\n[{cut:,} characters not shown]\n{text[-half:]}"
    return [f"  | {line}" for line in harmless_lines(text)]


async def _answer(fd: int, agent: str, question: Question) -> str | list[str]:
    labels = {str(number): option.label for number, option in enumerate(question.options, 1)}
    lines = [harmless(f"{agent} asks"), *_quoted(f"{question.header}: {question.question}")]
    for number, option in zip(labels, question.options, strict=True):
        lines += _quoted(f"{number}. {option.label}: {option.description}")
    ask = f"{'Numbers' if question.multiSelect else 'A number'}, or your own words: "
    while not (typed := await _prompt(fd, lines, ask)):
        lines = []
    if not question.multiSelect:
        return labels.get(typed, typed)
    picks = dict.fromkeys(typed.replace(",", " ").split())
    return [labels[pick] for pick in picks] if picks and picks.keys() <= labels.keys() else [typed]


async def _prompt(fd: int, lines: list[str], ask: str) -> str:
    loop = asyncio.get_running_loop()
    termios.tcflush(fd, termios.TCIFLUSH)  # What was typed before a question does not answer it.
    unsent = "\n".join(["", *lines, ask]).encode()
    typed = b""
    try:
        while unsent:
            await _ready(fd, loop.add_writer, loop.remove_writer)
            with contextlib.suppress(BlockingIOError):
                unsent = unsent[os.write(fd, unsent) :]
        while not typed.endswith(b"\n"):
            await _ready(fd, loop.add_reader, loop.remove_reader)
            with contextlib.suppress(BlockingIOError):
                if not (chunk := os.read(fd, 4096)):
                    raise NobodyThere
                typed += chunk
    except asyncio.CancelledError:
        with contextlib.suppress(OSError):
            os.write(fd, b"\nThe question is withdrawn.\n")
        raise
    return typed.decode(errors="replace").strip()


async def _ready(fd: int, watch: Callable[..., object], unwatch: Callable[[int], object]) -> None:
    ready = asyncio.Event()
    watch(fd, ready.set)
    try:
        await ready.wait()
    finally:
        unwatch(fd)

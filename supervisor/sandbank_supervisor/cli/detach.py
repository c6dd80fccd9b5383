"""Letting a run go on without the terminal that started it."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import typer

LOG = "supervisor.log"


def fork(announce: Callable[[str], None]) -> "Detached":
    """Returns in a new process. This one ends once that has let go, or with its exit status.

    Until then the new process prints to the terminal, so a run that cannot start says why.
    """
    reading, writing = os.pipe()
    sys.stdout.flush()
    if pid := os.fork():
        os.close(writing)
        _wait_for_start(pid, reading, announce)
    os.close(reading)
    os.setsid()
    _redirect(os.devnull, os.O_RDONLY, sys.stdin.fileno())
    return Detached(writing)


class Detached:
    def __init__(self, pipe: int) -> None:
        self._pipe: int | None = pipe

    def let_go(self, session_id: str, folder: Path) -> None:
        """From now on, print to the run's folder. Later calls do nothing."""
        if self._pipe is not None:
            _redirect(folder / LOG, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 1, 2)
            pipe, self._pipe = self._pipe, None
            with suppress(BrokenPipeError), open(pipe, "w") as parent:
                print(session_id, file=parent)


def _wait_for_start(pid: int, pipe: int, announce: Callable[[str], None]) -> NoReturn:
    try:
        with open(pipe) as child:
            session_id = child.readline().strip()
    except KeyboardInterrupt:
        os.kill(pid, signal.SIGINT)
        session_id = ""
    if not session_id:
        raise typer.Exit(abs(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
    announce(session_id)
    raise typer.Exit


def _redirect(path: str | Path, flags: int, *streams: int) -> None:
    opened = os.open(path, flags, 0o600)
    for stream in streams:
        os.dup2(opened, stream)
    os.close(opened)

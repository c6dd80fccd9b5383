"""`sandbank run --detach`: a run that continues without the terminal that started it."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import typer

LOG = "supervisor.log"


class Background:
    """The forked process that runs the team.

    It prints to the terminal until the team has started, so that a run which cannot start says why.
    """

    def __init__(self, pipe_to_parent: int) -> None:
        self._pipe: int | None = pipe_to_parent

    def leave_terminal(self, session_id: str, run_folder: Path) -> None:
        """Sends further output to the run's folder, and lets the parent exit. Can be repeated."""
        if self._pipe is not None:
            _redirect(run_folder / LOG, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 1, 2)
            pipe, self._pipe = self._pipe, None
            with suppress(BrokenPipeError), open(pipe, "w") as parent:
                print(session_id, file=parent)


def fork(announce: Callable[[str], None]) -> Background:
    """Forks, and returns only in the child.

    When the child leaves the terminal, the parent calls `announce` with the session's id and exits.
    If the child ends before that, the parent exits with the child's status.
    """
    reading, writing = os.pipe()
    sys.stdout.flush()
    if pid := os.fork():
        os.close(writing)
        _wait_for_start(pid, reading, announce)
    os.close(reading)
    os.setsid()
    _redirect(os.devnull, os.O_RDONLY, sys.stdin.fileno())
    return Background(writing)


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

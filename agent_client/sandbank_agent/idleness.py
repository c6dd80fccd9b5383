"""Tells whether a program does nothing but wait, which the relay must know to recognise a stall.

A wait without a time limit is cut into polls. Before each poll but the first, the client looks at
the program's other tasks, threads and processes. If none of them can do anything until the relay
answers, the poll says so in its `idle` parameter. Whatever cannot be inspected counts as work, so
a stall may go unnoticed, but a working program is not called stalled.
"""

from __future__ import annotations

import math
import os
import sys
import threading
import time

from .waiting import Deadline, suspend, suspended

TYPE_CHECKING = False
if TYPE_CHECKING:
    from asyncio import Task
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

    from .transport.driver import Driver

#: Seconds. The first poll is short, so that a stall is noticed soon.
FIRST_POLL = 1.0
#: The relay lets one caller have this many waits.
_MAX_WAITS = 100

#: What Linux shows for a thread that waits for a child process, or for a pipe.
_PASSIVE_KERNEL_WAITS = ("do_wait", "pipe_read", "anon_pipe_read", "pipe_wait")
#: Where a Python thread waits for another thread: the module and the function.
_PASSIVE_FUNCTIONS = {
    ("threading", "wait"),
    ("threading", "join"),
    ("threading", "_wait_for_tstate_lock"),
    ("threading", "_shutdown"),
    ("concurrent.futures.thread", "_worker"),
}

_long_waits: set[Polls] = set()
_is_model_idle: Callable[[], bool] | None = None


def wait_for_a_model(is_model_idle: Callable[[], bool]) -> None:
    """Declares that this process only serves a model's calls, so that its own tasks are no work."""
    global _is_model_idle
    _is_model_idle = is_model_idle


class Polls(Deadline):
    """The polls of one wait at the relay. Use it in a `with` block around all of them."""

    def __init__(self, driver: Driver, timeout: float | None) -> None:
        super().__init__(timeout)
        self._driver = driver
        self._began = time.monotonic()
        self._may_be_idle = timeout in (None, math.inf) or _is_model_idle is not None
        self._thread = threading.get_ident()
        self._task: Task[Any] | None = None

    def __enter__(self) -> Polls:
        return self

    def __exit__(self, *_: object) -> None:
        _long_waits.discard(self)

    def poll(self) -> float:
        if not self._may_be_idle:
            return super().poll()
        return min(super().poll(), max(FIRST_POLL, 2 * (time.monotonic() - self._began)))

    def idle(self) -> int | None:
        """The next poll's `idle`: how many such waits the program has, if it does nothing else."""
        if not self._may_be_idle or time.monotonic() - self._began < FIRST_POLL / 2:
            return None
        if _is_model_idle:
            return 1 if _is_model_idle() and _are_processes_passive(ignore_parents=True) else None
        if self._driver.wait is suspend:
            import asyncio

            self._task = asyncio.current_task()
        _long_waits.add(self)
        waits = [wait for wait in _long_waits.copy() if wait._driver is self._driver]
        blocked_threads = {wait._thread for wait in waits if wait._task is None}
        is_idle = (
            len(waits) <= _MAX_WAITS
            and (self._task is None or _is_loop_passive({wait._task for wait in waits}))
            and _are_threads_passive({self._thread, *blocked_threads})
            and _are_processes_passive(ignore_parents=False)
            and not _has_alarm()
        )
        return len(waits) if is_idle else None


def _is_loop_passive(waiting: set[Task[Any] | None]) -> bool:
    """Whether only the tasks in `waiting` can set the running event loop going again."""
    import asyncio

    loop: Any = asyncio.get_running_loop()
    try:  # asyncio has no public way to ask this, and other event loops have none at all
        if any(not timer.cancelled() for timer in loop._scheduled):
            return False
        if len(loop._selector.get_map()) > 1:  # every loop watches one socket of its own
            return False
        others: list[Any] = [task for task in asyncio.all_tasks() if task not in waiting]
        awaited = [task._fut_waiter for task in others]
    except AttributeError:
        return False
    return all(future and not future.done() and future not in suspended for future in awaited)


def _are_threads_passive(waiting: set[int]) -> bool:
    own = {each.ident for each in threading.enumerate() if each.name.startswith("sandbank-agent")}
    return all(
        thread in waiting or thread in own or _waits_for_a_thread(frame)
        for thread, frame in sys._current_frames().items()
    )


def _waits_for_a_thread(frame: FrameType) -> bool:
    function = (frame.f_globals.get("__name__"), frame.f_code.co_name)
    return function in _PASSIVE_FUNCTIONS and frame.f_locals.get("timeout") in (None, -1)


def _has_alarm() -> bool:
    import signal

    return signal.getitimer(signal.ITIMER_REAL)[0] > 0


def _are_processes_passive(ignore_parents: bool) -> bool:
    """Whether the agent's other processes only wait for this one, as a shell does.

    The agent is this process's session, less the parents outside its process group, which
    started the agent.
    """
    if sys.platform != "linux" or _has_child():
        return False
    me, group, session = os.getpid(), os.getpgrp(), os.getsid(0)
    try:
        others = {pid for pid in map(int, filter(str.isdigit, os.listdir("/proc"))) if pid != me}
        others = {pid for pid in others if _session_of(pid) == session}
        parent = os.getppid()
        while parent in others:
            if ignore_parents or os.getpgid(parent) != group:
                others.remove(parent)
            parent = int(_status(parent)[1])
        return all(
            _read(f"/proc/{pid}/task/{thread}/wchan") in _PASSIVE_KERNEL_WAITS
            for pid in others
            if _status(pid)[0] != "Z"
            for thread in os.listdir(f"/proc/{pid}/task")
        )
    except OSError:  # a process of the agent has just ended
        return False


def _has_child() -> bool:
    """Whether this process has a child, even one that has left the session."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _session_of(pid: int) -> int | None:
    try:
        return os.getsid(pid)
    except OSError:
        return None


def _status(pid: int) -> list[str]:
    """The state of a process, its parent, and further fields."""
    return _read(f"/proc/{pid}/stat").rpartition(")")[2].split()


def _read(path: str) -> str:
    with open(path, encoding="ascii", errors="replace") as file:
        return file.read()

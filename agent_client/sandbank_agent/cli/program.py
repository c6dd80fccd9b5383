"""Running a program under a lock or a claim, for `sandbank-agent`."""

from __future__ import annotations

import glob
import os
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

from ..errors import ConfigError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import IO

GRACE = 2.0
_POLL_INTERVAL = 0.05
_PR_SET_CHILD_SUBREAPER = 36
_FROM_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
_STOPPING = (*_FROM_KEYBOARD, signal.SIGTERM, signal.SIGHUP)


def require_program(name: str) -> None:
    """Fails early, so that a mistyped command does not wait for a lock or use up job attempts."""
    if not shutil.which(name):
        raise ConfigError(f"cannot run {name!r}: there is no such program, or it is not executable")


class Program:
    """A user's command. It stays in this process group, so that it can use the terminal."""

    def __init__(self, words: list[str], **variables: str) -> None:
        self.name = words[0]
        self._words, self._env = words, {**os.environ, **variables}
        self._process: subprocess.Popen[bytes] | None = None
        self._unsent: list[int] = []
        #: The signal that asked us to stop, if one did.
        self.stopped_by: int | None = None

    def run(
        self,
        is_lost: Callable[[], bool],
        stdin: IO[bytes] | None = None,
        stdout: IO[bytes] | None = None,
    ) -> int:
        """Runs the command, and stops it once `is_lost()`. Returns its status as a shell would."""
        passed = (*_STOPPING, signal.SIGUSR1, signal.SIGUSR2)
        handled = [number for number in passed if signal.getsignal(number) != signal.SIG_IGN]
        before = {number: signal.signal(number, self._forward_signal) for number in handled}
        try:
            with _watchdog() as register:
                process = self._process = subprocess.Popen(
                    self._words,
                    env=self._env,
                    stdin=stdin,
                    stdout=stdout,
                    close_fds=False,
                    preexec_fn=register,  # This takes no lock, so it is safe despite threads.
                )
                for number in self._unsent:
                    process.send_signal(number)
                while process.poll() is None:
                    if is_lost():
                        _stop(process)
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(_POLL_INTERVAL)
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
        return process.returncode if process.returncode >= 0 else 128 - process.returncode

    def _forward_signal(self, number: int, frame: object) -> None:
        if number in _STOPPING:
            self.stopped_by = number
        if not self._process:
            self._unsent.append(number)
        elif not (number in _FROM_KEYBOARD and _in_foreground()):  # The terminal signals it too.
            self._process.send_signal(number)


def _in_foreground() -> bool:
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _with_descendants(roots: set[int]) -> set[int]:
    """The roots that still run, and their descendants. Without /proc, the set is empty."""
    parents = {}
    for path in glob.glob("/proc/[0-9]*/stat"):
        with suppress(OSError, ValueError), open(path, "rb") as file:
            state, parent = file.read().rpartition(b")")[2].split()[:2]
            if state != b"Z":
                parents[int(path.split("/")[2])] = int(parent)
    tree = roots & parents.keys()
    while children := {pid for pid, parent in parents.items() if parent in tree} - tree:
        tree |= children
    return tree


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Ends the command and its descendants, including those that it starts while it is ending."""
    ours = {os.getpid()}
    unrelated = _with_descendants(ours) - _with_descendants({process.pid}) - ours
    seen: set[int] = set()

    def descendants() -> set[int]:
        found = _with_descendants(ours | seen) - _with_descendants(unrelated) - {*ours, process.pid}
        seen.update(found)
        return found

    _adopt_orphans(True)
    for number in (signal.SIGTERM, signal.SIGKILL):
        running = descendants()
        process.send_signal(number)
        for pid in running:
            with suppress(OSError):
                os.kill(pid, number)
        deadline = time.monotonic() + GRACE
        while (process.poll() is None or descendants()) and time.monotonic() < deadline:
            time.sleep(_POLL_INTERVAL)
    _adopt_orphans(False)
    for pid in seen:  # Those that were adopted would otherwise remain as zombies.
        with suppress(ChildProcessError):
            os.waitpid(pid, os.WNOHANG)


def _adopt_orphans(enabled: bool) -> None:
    """While enabled, a descendant whose parent ends becomes our child, so it can still be found."""
    # This needs Linux, and a Python that has ctypes and can load libraries.
    with suppress(ImportError, OSError, AttributeError):
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, int(enabled), 0, 0, 0)


_SHELL = "/bin/sh"
# Each process is frozen before its children are looked up, so that it cannot start another.
_WATCHDOG_SCRIPT = r"""
end() {
  kill -STOP "$1" || return
  for child in $(grep -ls "^PPid:[[:space:]]*$1\$" /proc/[0-9]*/status); do
    child=${child#/proc/}
    end "${child%/status}"
  done
  kill -KILL "$1"
}
read -r pid && ! read -r _ && end "$pid"
"""


@contextmanager
def _watchdog() -> Iterator[Callable[[], object] | None]:
    """Yields a `preexec_fn` that makes the command end if this process is killed with SIGKILL.

    A shell waits on a pipe from this process, and kills the command if the pipe closes. The
    kernel's parent-death signal would not do, because it misses the command's own children.
    """
    if not os.path.exists(_SHELL):
        yield None
        return
    with subprocess.Popen(
        [_SHELL, "-c", _WATCHDOG_SCRIPT],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env={"PATH": os.environ.get("PATH", os.defpath)},
        start_new_session=True,  # Ctrl-C must not reach the shell.
    ) as watcher:
        assert watcher.stdin
        pipe = watcher.stdin.fileno()
        try:
            yield lambda: os.write(pipe, b"%d\n" % os.getpid())
        finally:
            watcher.kill()

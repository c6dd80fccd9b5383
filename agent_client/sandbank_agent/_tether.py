"""Ends a command if we are killed outright, since nobody would renew its lock or its claim.

The kernel's parent-death signal would reach the command alone, and leave what it had started.
"""

from __future__ import annotations

import os
import subprocess
from contextlib import contextmanager

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

_SHELL = "/bin/sh"
# Each process is frozen before its children are looked up, so that it cannot start another.
_WATCH = r"""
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
def tether() -> Iterator[Callable[[], object] | None]:
    """Gives the command's `preexec_fn`. A shell waits on a pipe, which our death would close."""
    if not os.path.exists(_SHELL):
        yield None
        return
    with subprocess.Popen(
        [_SHELL, "-c", _WATCH],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env={"PATH": os.environ.get("PATH", os.defpath)},
        start_new_session=True,  # out of the keyboard's reach
    ) as watcher:
        assert watcher.stdin
        pipe = watcher.stdin.fileno()
        try:
            yield lambda: os.write(pipe, b"%d\n" % os.getpid())
        finally:
            watcher.kill()

"""Destroys sandboxes that would otherwise outlive this process, even if it is killed.

Those are containers, which the engine keeps, and the sandboxes of services that have no expiry.

While a provider has such sandboxes, a shell waits beside this process. It gets a line with their
ids whenever they change. When its input ends, this process is gone, and the shell runs this module
with the ids from the last line. If the shell is killed, a thread starts another one at once.
"""

import asyncio
import contextlib
import os
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from .errors import SandboxError
from .registry import provider_named

WAIT_THEN_RUN = 'while read -r line; do ids=$line; done; sleep "$0"; exec "$@" $ids'
PAUSES = (0, 1, 4)
"""Seconds before each try. The service may still be creating a sandbox when its owner dies."""
RESTART_PAUSE = 0.5
"""Seconds between two replacements, so that a shell that cannot live causes no busy loop."""


class _Reaper:
    """The waiting shell and its ids. Hold `_lock` to use them."""

    def __init__(self, argv: tuple[str, ...], env: Mapping[str, str]) -> None:
        self.ids: set[str] = set()
        self._argv, self._env = argv, {**os.environ, **env}
        self._shell = self._start_shell()
        self._is_stopped = False
        threading.Thread(target=self._replace_killed_shells, name="reaper", daemon=True).start()

    def send_ids(self) -> None:
        assert self._shell.stdin
        with contextlib.suppress(BrokenPipeError):  # The shell's replacement will get the ids.
            self._shell.stdin.write(f"{' '.join(self.ids)}\n".encode())

    def close_input(self) -> None:
        assert self._shell.stdin
        self._shell.stdin.close()

    def stop(self) -> None:
        self._is_stopped = True
        with self._shell:
            self._shell.kill()

    def _start_shell(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            self._argv,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            env=self._env,
            cwd="/",
            start_new_session=True,
        )

    def _replace_killed_shells(self) -> None:
        while True:
            self._shell.wait()
            # The machine may be out of memory or processes for a while.
            with _lock, contextlib.suppress(OSError):
                if self._is_stopped:
                    return
                replacement = self._start_shell()
                self.close_input()
                self._shell = replacement
                self.send_ids()
            time.sleep(RESTART_PAUSE)


_reapers: dict[tuple[object, ...], _Reaper] = {}
_lock = threading.Lock()


def _leave_reapers_to_parent() -> None:
    """A forked process has none of its parent's threads, so it starts reapers of its own."""
    while _reapers:
        _reapers.popitem()[1].close_input()
    _lock.release()


os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_leave_reapers_to_parent
)


def destroy_at_exit(
    provider: str, home: Path, sandbox_id: str, *, delay: int = 0, env: Mapping[str, str] = {}
) -> None:
    """Destroy the sandbox `delay` seconds after this process ends. Call this before creating it.

    The provider gets this process's variables, with `env` on top of them.
    """
    command = sys.executable, "-m", __name__, provider, str(home)
    argv = "/bin/sh", "-c", WAIT_THEN_RUN, str(delay), *command
    with _lock:
        if (key := (argv, *env.items())) not in _reapers:
            _reapers[key] = _Reaper(argv, env)
        _reapers[key].ids.add(sandbox_id)
        _reapers[key].send_ids()


def forget(sandbox_id: str) -> None:
    """Undo `destroy_at_exit`, because the sandbox is gone."""
    with _lock:
        for key, reaper in list(_reapers.items()):
            if reaper.ids == {sandbox_id}:
                _reapers.pop(key).stop()
            elif sandbox_id in reaper.ids:
                reaper.ids.remove(sandbox_id)
                reaper.send_ids()


async def _destroy(provider_name: str, home: str, *sandbox_ids: str) -> None:
    provider, left = provider_named(provider_name, home=Path(home)), set(sandbox_ids)

    async def destroy(sandbox_id: str, exists: bool) -> None:
        with contextlib.suppress(SandboxError):
            await provider.destroy(sandbox_id)
            if exists:
                left.remove(sandbox_id)

    for pause in PAUSES:
        if not left:
            break
        await asyncio.sleep(pause)
        existing = set()
        with contextlib.suppress(SandboxError):
            existing = {sandbox.id for sandbox in await provider.list()}
        await asyncio.gather(*(destroy(each, each in existing) for each in left))
    await provider.close()


if __name__ == "__main__":
    asyncio.run(_destroy(*sys.argv[1:]))

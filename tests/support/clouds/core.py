"""What every stand-in shares: machines that run commands in a folder, and a loopback server."""

import asyncio
import base64
import contextlib
import os
import shutil
import signal
import socket
import tempfile
import threading
import time
from pathlib import Path
from secrets import token_hex

import uvicorn
from starlette.requests import ClientDisconnect

MARK = "STAND_IN_MACHINE"


class Machine:
    """One sandbox. Its home is a folder of its own, but nothing is isolated.

    Its PATH has only the system's programs, so it has no Sandbank but what is shipped to it.
    """

    search_path = "/usr/bin:/bin"

    def __init__(self, home, labels, lifetime, **facts):
        self.id = home.name
        self.home = home
        self.labels = dict(labels or {})
        self.facts = facts
        self.created = time.time()
        self.commands = []
        self.fed = {}
        """By id, the processes whose input is a stream of the service."""
        self.expires = None if lifetime is None else self.created + lifetime
        home.mkdir()

    def renew(self, seconds):
        self.expires = None if seconds is None else time.time() + seconds

    async def start(self, argv, env=None, cwd=None):
        """An asyncio process with three pipes, in a session of its own."""
        self.commands.append(list(argv))
        own = {"PATH": self.search_path, "HOME": str(self.home), MARK: self.id}
        pipe = asyncio.subprocess.PIPE
        return await asyncio.create_subprocess_exec(
            *argv,
            env={**own, **(env or {})},
            cwd=cwd or self.home,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            start_new_session=True,
        )

    async def run(self, argv, env=None, cwd=None, stdin=b""):
        """The exit code, stdout and stderr."""
        process = await self.start(argv, env, cwd)
        out, err = await process.communicate(stdin)
        return process.returncode if process.returncode >= 0 else 128 - process.returncode, out, err

    def path(self, path):
        """Where a file call may act: only below the machine's home."""
        found = Path(os.path.normpath(self.home / path))
        if not found.is_relative_to(self.home):
            raise PermissionError(path)
        return found

    def write(self, path, data):
        self.path(path).parent.mkdir(parents=True, exist_ok=True)
        self.path(path).write_bytes(data)

    def processes(self):
        """The ids of the processes that descend from this machine's commands."""
        mark, found = f"{MARK}={self.id}".encode(), []
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if mark in (entry / "environ").read_bytes().split(b"\0"):
                    found.append(int(entry.name))
        return found

    def halt(self):
        while pids := self.processes():
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        shutil.rmtree(self.home, ignore_errors=True)


async def feed(process, encoded, close):
    """Write base64 to a process, and say whether it took that."""
    if process.returncode is not None:
        return False
    try:
        process.stdin.write(base64.b64decode(encoded or ""))
        await process.stdin.drain()
    except ConnectionError:
        return False
    if close:
        process.stdin.close()
    return True


class StandIn:
    """Subclass it with `app()`, an ASGI application, and `env`, which points the SDK at `url`.

    `with Cloud() as cloud:` serves it from a thread. A machine is removed when it expires.
    """

    def __init__(self):
        self.machines = {}
        self.volumes = {}
        self.refuse_with = None
        """A status that every request to the control plane gets."""
        self.retry_after = "7"
        self.fail_next_create = False
        """The next machine is made, but its creator gets an error: see `create_fails`."""

    def app(self):
        raise NotImplementedError

    def create(self, labels=None, lifetime=None, **facts):
        machine = Machine(self._root / token_hex(10), labels, lifetime, **facts)
        self.machines[machine.id] = machine
        return machine

    def create_fails(self):
        fails, self.fail_next_create = self.fail_next_create, False
        return fails

    def remove(self, machine_id):
        """Whether there was such a machine."""
        if machine := self.machines.pop(machine_id, None):
            machine.halt()
        return machine is not None

    def __enter__(self):
        self._root = Path(tempfile.mkdtemp(prefix="cloud-")).resolve()
        listener = socket.create_server(("127.0.0.1", 0))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        app = self.app()

        async def tolerant(scope, receive, send):
            with contextlib.suppress(ClientDisconnect):  # Tests cancel calls on purpose.
                await app(scope, receive, send)

        config = uvicorn.Config(
            tolerant,
            log_config=None,
            lifespan="off",
            timeout_graceful_shutdown=1,
            timeout_keep_alive=3600,  # Closing an idle connection could cross a new request.
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve(listener)])
        self._thread.start()
        return self

    def __exit__(self, *_):
        for machine_id in list(self.machines):
            self.remove(machine_id)
        self._server.should_exit = True
        self._thread.join()
        shutil.rmtree(self._root, ignore_errors=True)

    async def _serve(self, listener):
        serving = asyncio.create_task(self._server.serve([listener]))
        while not (await asyncio.wait([serving], timeout=0.1))[0]:
            for machine in list(self.machines.values()):
                if machine.expires and machine.expires < time.time():
                    self.remove(machine.id)

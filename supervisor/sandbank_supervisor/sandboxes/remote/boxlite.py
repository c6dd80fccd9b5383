"""BoxLite's microVMs through `boxlite`: on the server at BOXLITE_REST_URL, or on this machine."""

import asyncio
import atexit
import contextlib
import math
import os
import sys
import time
from collections.abc import AsyncIterator
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import boxlite

from ..errors import ProviderError, RateLimited, SandboxError, SandboxNotFound, WrongState
from ..options import Options
from ..process import ExecResult
from ..sandbox import State
from .base import ALWAYS_HONOURED, RemoteProvider, size_of
from .channel import Channel
from .ownership import Ledger, Record, is_orphan

STATES: dict[str, State] = {
    "configured": "creating",
    "running": "running",
    "stopping": "stopped",
    "stopped": "stopped",
    "paused": "stopped",
}
FRAME = 1 << 16
# The size is checked, because input is silently lost if the connection breaks.
RECEIVE = 'umask 077; cat >"$1" && [ $(wc -c <"$1") -eq "$2" ]'


@atexit.register
def _let_the_sdk_finish() -> None:
    """Python aborts if it exits while the SDK's thread is still handing over an answer."""
    time.sleep(0.1)


class BoxChannel(Channel):
    """Replaces pydantic-ai's backend, which refuses a box on a server or in another folder.

    That backend also writes files through a command's arguments, which would expose secrets.
    """

    output_size = 1 << 18
    """A box drops output once 1 MiB of it is waiting."""

    def __init__(self, box: Any) -> None:
        self._box = box

    async def run(self, script: str) -> ExecResult:
        return await self._shell([script], b"")

    async def upload(self, path: str, data: bytes) -> None:
        result = await self._shell([RECEIVE, "sh", path, str(len(data))], data)
        if result.exit_code:
            raise ProviderError(f"{path!r} did not arrive whole. {result.stderr}".strip())

    async def _shell(self, arguments: list[str], data: bytes) -> ExecResult:
        execution = await self._box.exec("/bin/sh", ["-c", *arguments])
        stdin = execution.stdin()
        for start in range(0, len(data), FRAME):
            await stdin.send_input(data[start : start + FRAME])
        await stdin.close()
        out, err = await asyncio.gather(_read(execution.stdout()), _read(execution.stderr()))
        end = await execution.wait()
        if end.error_message:
            raise ProviderError(end.error_message)
        return ExecResult(out, err, end.exit_code)


async def _read(stream: AsyncIterator[str]) -> str:
    return "".join([piece async for piece in stream])


class BoxLiteProvider(RemoteProvider):
    name = "boxlite"
    isolation = "a microVM, with an open network and none of this machine's files"
    capabilities = frozenset()
    honours = ALWAYS_HONOURED | {"image", "resources", "user"}
    takes_allow_list = True

    def __init__(self, home: Path | None = None) -> None:
        super().__init__(home)
        server = os.environ.get("BOXLITE_REST_URL", "")
        self._on_server = bool(server)
        self._ledger = Ledger(self._home, self.name, server)
        """The SDK reads only the first page of a server's list."""
        self._folder = self._home / "boxlite"
        self._boxes: dict[str, Any] = {}
        """A box on this machine stops when its last handle goes."""
        if not self._on_server:
            self.lifetime = None

    async def why_unusable(self) -> str | None:
        if self._on_server or sys.platform == "darwin" or os.access("/dev/kvm", os.R_OK | os.W_OK):
            return None
        return "it cannot open /dev/kvm: join the group kvm, or set BOXLITE_REST_URL to a server"

    @cached_property
    def _runtime(self) -> Any:
        if self._on_server:
            return boxlite.Boxlite.rest(boxlite.BoxliteRestOptions.from_env())
        return boxlite.Boxlite(boxlite.Options(home_dir=str(self._folder)))

    async def _make(self, name: str, options: Options) -> str:
        size = size_of(options)
        ending: dict[str, int] = {"auto_delete": 1}
        if self.lifetime:
            idle = math.ceil(self.lifetime)
            ending = {"auto_stop": idle, "auto_delete": idle + 1, "auto_resume": False}
        outbound = boxlite.OutboundNetworkSpec(mode="enabled", allow_net=options.allowed_hosts)
        wanted = boxlite.BoxOptions(
            network=boxlite.NetworkSpec(outbound) if options.allowed_hosts else None,
            image=options.image or "python:slim",
            cpus=size.get("cpu"),
            memory_mib=size.get("memory_mb"),
            user=options.user,
            **ending,
        )
        self._ledger.add(name, name)
        box = self._boxes[name] = await self._runtime.create(wanted, name=name)
        await box.start()
        return name

    async def _records(self) -> list[Record]:
        if not (self._on_server or self._folder.exists()):
            return []
        found = {box.name: box for box in await self._runtime.list_info() if box.name}
        for name in {note.name for note in self._ledger.records()} - found.keys():
            found[name] = await self._runtime.get_info(name)
            if not found[name] and is_orphan(name, self._home):
                self._ledger.drop(name)
        return [
            Record(
                name,
                name,
                STATES.get(box.state.status, "error"),
                datetime.fromisoformat(box.created_at).timestamp(),
            )
            for name, box in found.items()
            if box
        ]

    async def _connect(self, sandbox_id: str) -> Channel:
        if box := self._boxes.get(sandbox_id) or await self._runtime.get(sandbox_id):
            return BoxChannel(box)
        raise SandboxNotFound("there is no such box")

    async def _renew(self, sandbox_id: str, seconds: int) -> None:
        """A server counts only calls as activity, and not the processes in the box."""
        await (await self._connect(sandbox_id)).run(":")

    async def _remove(self, sandbox_id: str) -> None:
        try:
            with contextlib.suppress(boxlite.NotFoundError):
                await self._runtime.remove(sandbox_id, force=True)
            self._ledger.drop(sandbox_id)
        finally:
            self._boxes.pop(sandbox_id, None)

    def _translate(self, error: Exception) -> SandboxError | None:
        if isinstance(error, boxlite.NotFoundError):
            return SandboxNotFound(str(error))
        if isinstance(error, boxlite.StoppedError | boxlite.InvalidStateError):
            return WrongState(str(error))
        if isinstance(error, boxlite.ResourceExhaustedError):
            return RateLimited(str(error))
        if self._on_server and isinstance(error, boxlite.ConfigError):
            return ProviderError(f"check BOXLITE_API_KEY and BOXLITE_REST_URL: {error}")
        return None

    async def close(self) -> None:
        await super().close()
        self._boxes.clear()
        vars(self).pop("_runtime", None)

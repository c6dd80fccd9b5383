"""E2B's microVMs. `image` names a template.

The SDK's own retries stay on, because only they see the service's `Retry-After`.
"""

import shlex
from secrets import token_hex

import e2b
from pydantic_ai_harness.e2b_sandbox import E2BSandboxBackend

from ..errors import ProviderError, RateLimited, SandboxError, SandboxNotFound
from ..options import Options
from .base import ALWAYS_HONOURED, LABELS, NAME_LABEL, ProviderWithVolumes, labels, size_of
from .channel import BackendChannel, Channel, Feed
from .ownership import Record

USER = "user"
"""The user that the backend runs commands as."""


class Input:
    def __init__(self, command: e2b.AsyncCommandHandle[str]) -> None:
        self._command = command

    async def send(self, data: bytes) -> None:
        await self._command.send_stdin(data)

    async def aclose(self) -> None:
        await self._command.close_stdin()


class E2BChannel(BackendChannel):
    def __init__(self, sandbox: e2b.AsyncSandbox) -> None:
        super().__init__(E2BSandboxBackend(sandbox=sandbox))
        self._commands = sandbox.commands

    async def feed(self, script: str) -> Feed:
        """Uses the SDK, since the backend cannot send input. The SDK's output is only text."""
        line = shlex.join(["exec", "/bin/sh", "-c", script])
        command = await self._commands.run(line, background=True, stdin=True, timeout=0, user=USER)
        await command.disconnect()
        return Input(command)


class E2BProvider(ProviderWithVolumes):
    name = "e2b"
    isolation = "a Firecracker microVM in E2B's cloud, with the internet unless it is switched off"
    capabilities = frozenset({"exec.stream", "volumes", "port.expose"})
    honours = ALWAYS_HONOURED | {"image", "network", "resources", "volumes"}
    takes_allow_list = True
    lifetime: float = 300

    async def _make(self, name: str, options: Options) -> str:
        sizes, hosts = size_of(options), options.allowed_hosts
        sandbox = await e2b.AsyncSandbox.create(
            template=options.image,
            timeout=int(self.lifetime),
            metadata=labels(name),
            allow_internet_access=options.network if isinstance(options.network, bool) else None,
            network={"allow_out": hosts, "deny_out": [e2b.ALL_TRAFFIC]} if hosts else None,
            lifecycle={"on_timeout": "kill"},
            cpu_count=sizes.get("cpu"),
            memory_mb=sizes.get("memory_mb"),
            volume_mounts={path: name for name, path in (options.volumes or {}).items()},
            idempotency_key=token_hex(16),  # The SDK also retries when an answer is lost.
        )
        return sandbox.sandbox_id

    async def _records(self) -> list[Record]:
        pages = e2b.AsyncSandbox.list(e2b.SandboxQuery(metadata=LABELS))
        records = []
        while pages.has_next:
            records += [
                Record(
                    info.sandbox_id,
                    info.metadata.get(NAME_LABEL, ""),
                    "running" if info.state == e2b.SandboxState.RUNNING else "stopped",
                    info.started_at.timestamp(),
                )
                for info in await pages.next_items()
            ]
        return records

    async def _attach(self, sandbox_id: str) -> e2b.AsyncSandbox:
        """The SDK's timeout is off, because it leaves a failed task behind a cancellation."""
        return await e2b.AsyncSandbox.connect(
            sandbox_id, timeout=int(self.lifetime), request_timeout=0
        )

    async def _connect(self, sandbox_id: str) -> Channel:
        return E2BChannel(await self._attach(sandbox_id))

    async def _remove(self, sandbox_id: str) -> None:
        await e2b.AsyncSandbox.kill(sandbox_id)

    async def _renew(self, sandbox_id: str, seconds: int) -> None:
        await e2b.AsyncSandbox.set_timeout(sandbox_id, seconds)

    async def _expose(self, sandbox_id: str, port: int) -> str:
        return f"https://{(await self._attach(sandbox_id)).get_host(port)}"

    async def _volumes(self) -> list[str]:
        return [volume.name for volume in await e2b.AsyncVolume.list()]

    async def _make_volume(self, name: str) -> None:
        await e2b.AsyncVolume.create(name)

    async def _remove_volume(self, name: str) -> None:
        for volume in await e2b.AsyncVolume.list():
            if volume.name == name:
                await e2b.AsyncVolume.destroy(volume.volume_id)

    def _translate(self, error: Exception) -> SandboxError | None:
        if isinstance(error, e2b.SandboxNotFoundException):
            return SandboxNotFound(str(error))
        if isinstance(error, e2b.RateLimitException):
            return RateLimited(str(error))
        if isinstance(error, e2b.AuthenticationException):
            return ProviderError(f"E2B refused the key in E2B_API_KEY: {error}")
        return None

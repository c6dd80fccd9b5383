"""E2B's microVMs. `image` names a template."""

import e2b
from pydantic_ai_harness.e2b_sandbox import E2BSandboxBackend

from ..errors import ProviderError, RateLimited, SandboxError, SandboxNotFound
from ..provider import Options
from .base import ALWAYS_HONOURED, LABELS, NAME_LABEL, Record, RemoteProvider, labels
from .channel import BackendChannel, Channel


class E2BProvider(RemoteProvider):
    name = "e2b"
    isolation = "A Firecracker microVM in E2B's cloud, with the internet unless it is switched off."
    capabilities = frozenset({"port.expose"})
    honours = ALWAYS_HONOURED | {"image", "network", "resources"}
    resources = ("cpu", "memory_mb")
    variables = ("E2B_API_KEY",)
    lifetime: float = 300

    async def _make(self, name: str, options: Options) -> str:
        sizes = {key: int(value) for key, value in (options.resources or {}).items()}
        sandbox = await e2b.AsyncSandbox.create(
            template=options.image,
            timeout=int(self.lifetime),
            metadata=labels(name),
            allow_internet_access=options.network,
            lifecycle={"on_timeout": "kill"},
            cpu_count=sizes.get("cpu"),
            memory_mb=sizes.get("memory_mb"),
            retries=0,
        )
        return sandbox.sandbox_id

    async def _records(self) -> list[Record]:
        pages = e2b.AsyncSandbox.list(e2b.SandboxQuery(metadata=LABELS), retries=0)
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
        return await e2b.AsyncSandbox.connect(sandbox_id, timeout=int(self.lifetime), retries=0)

    async def _connect(self, sandbox_id: str) -> Channel:
        return BackendChannel(E2BSandboxBackend(sandbox=await self._attach(sandbox_id)))

    async def _remove(self, sandbox_id: str) -> None:
        await e2b.AsyncSandbox.kill(sandbox_id, retries=0)

    async def _renew(self, sandbox_id: str, seconds: int) -> None:
        await e2b.AsyncSandbox.set_timeout(sandbox_id, seconds, retries=0)

    async def _expose(self, sandbox_id: str, port: int) -> str:
        return f"https://{(await self._attach(sandbox_id)).get_host(port)}"

    def _translate(self, error: Exception) -> SandboxError | None:
        if isinstance(error, e2b.SandboxNotFoundException):
            return SandboxNotFound(str(error))
        if isinstance(error, e2b.RateLimitException):
            return RateLimited(str(error))
        if isinstance(error, e2b.AuthenticationException):
            return ProviderError(f"E2B does not take the key in E2B_API_KEY: {error}")
        return None

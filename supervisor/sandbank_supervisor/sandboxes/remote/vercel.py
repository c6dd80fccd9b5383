"""Vercel's sandboxes, through `vercel-sandbox`."""

import math
import os
import time
from functools import cached_property
from subprocess import DEVNULL, PIPE

from vercel.sandbox import (
    NetworkPolicy,
    SandboxApiError,
    SandboxClient,
    SandboxQueryByName,
    SandboxResources,
    SandboxRuntimeSession,
    SandboxServiceOptions,
)

from ..errors import ProviderError, SandboxError, WrongState
from ..options import Options
from ..process import ExecResult
from ..sandbox import State
from .base import ALWAYS_HONOURED, ProviderWithClient, error_for_status, size_of
from .channel import Channel, Feed
from .ownership import PREFIX, Record

STATES: dict[str, State] = {
    "pending": "creating",
    "running": "running",
    "stopping": "stopped",
    "stopped": "stopped",
    "snapshotting": "stopped",
}


class VercelChannel(Channel):
    """Uses one session, because the SDK's sandbox object would restart a stopped sandbox."""

    def __init__(self, session: SandboxRuntimeSession) -> None:
        self._session = session

    async def run(self, script: str) -> ExecResult:
        done = await self._session.run_process("/bin/sh", ["-c", script], capture_output=True)
        return ExecResult(done.stdout or "", done.stderr or "", done.returncode)

    async def upload(self, path: str, data: bytes) -> None:
        await self._session.fs.write_bytes(path, data, mode=0o600)

    async def feed(self, script: str) -> Feed:
        process = await self._session.create_process(
            "/bin/sh", ["-c", script], stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL
        )
        assert process.stdin
        return process.stdin


class VercelProvider(ProviderWithClient):
    name = "vercel"
    isolation = "a microVM in Vercel's cloud, with an open network and none of this machine's files"
    capabilities = frozenset({"exec.stream", "port.expose"})
    honours = ALWAYS_HONOURED | {"image", "resources", "region"}
    takes_allow_list = True

    @cached_property
    def _client(self) -> SandboxClient:
        options = SandboxServiceOptions(base_url=os.environ.get("VERCEL_API_URL"))
        return SandboxClient.create(options=options)

    async def _make(self, name: str, options: Options) -> str:
        size, hosts = size_of(options), options.allowed_hosts
        resources = SandboxResources(vcpus=size.get("cpu"), memory=size.get("memory_mb"))
        await self._client.create_sandbox(
            name=name,
            image=options.image,
            region=options.region,
            resources=resources if size else None,
            network_policy=NetworkPolicy.custom(dict.fromkeys(hosts, ())) if hosts else None,
            execution_time_limit=self.lifetime,
            persistent=False,  # Otherwise a snapshot, which is billed, outlives it.
        )
        return name

    async def _records(self) -> list[Record]:
        ours = SandboxQueryByName(name_prefix=PREFIX)
        return [
            Record(s.name, s.name, STATES.get(s.status or "", "error"), (s.created_at or 0) / 1000)
            async for s in self._client.query_sandboxes(query=ours, page_size=50)
        ]

    async def _session(self, sandbox_id: str) -> SandboxRuntimeSession:
        session = (await self._client.get_sandbox(name=sandbox_id)).current_session
        if not session or session.status != "running":
            raise WrongState("the sandbox has stopped")
        return session

    async def _connect(self, sandbox_id: str) -> Channel:
        return VercelChannel(await self._session(sandbox_id))

    async def _renew(self, sandbox_id: str, seconds: int) -> None:
        """The service adds to the limit, so ask only for what is missing."""
        session = await self._session(sandbox_id)
        limit = session.execution_time_limit.total_seconds() if session.execution_time_limit else 0
        began = session.started_at or session.requested_at
        left = began / 1000 + limit - time.time() if began else 0
        if (missing := min(math.ceil(seconds - left), seconds)) > 0:
            await session.extend_execution_time_limit(missing)

    async def _expose(self, sandbox_id: str, port: int) -> str:
        sandbox = await self._client.get_sandbox(name=sandbox_id)
        if port not in (ports := [route.port for route in sandbox.routes]):
            await sandbox.update(ports=[*ports, port])
        return {route.port: route.url for route in sandbox.routes}[port]

    async def _remove(self, sandbox_id: str) -> None:
        await (await self._client.get_sandbox(name=sandbox_id)).destroy()

    def _translate(self, error: Exception) -> SandboxError | None:
        refusal = getattr(error, "cause", error)  # A failed write wraps it.
        if not isinstance(refusal, SandboxApiError):
            return None
        if refusal.status_code in (401, 403):
            return ProviderError(
                f"Vercel refused access. Check {', '.join(self.variables)}: {refusal}"
            )
        return error_for_status(refusal.status_code, str(refusal), refusal.response.headers)

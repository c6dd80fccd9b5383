"""Daytona's containers. `image` names a snapshot, which also decides their size."""

import asyncio
import math
import shlex
from datetime import datetime
from functools import cached_property

import daytona

from ..errors import ProviderError, SandboxError
from ..options import Options
from ..process import ExecResult
from ..sandbox import State
from .base import (
    ALWAYS_HONOURED,
    LABELS,
    NAME_LABEL,
    ProviderWithClient,
    ProviderWithVolumes,
    error_for_status,
    labels,
)
from .channel import Channel
from .ownership import Record

SCRIPT_TIMEOUT = 60
VOLUME_GONE = ("pending_delete", "deleting", "deleted")
STATES: dict[str, State] = {
    **dict.fromkeys(("started", "resizing", "snapshotting", "forking"), "running"),
    **dict.fromkeys(("stopping", "stopped", "pausing", "paused"), "stopped"),
    **dict.fromkeys(("archiving", "archived"), "stopped"),
    **dict.fromkeys(("destroying", "destroyed"), "terminated"),
    **dict.fromkeys(("error", "build_failed", "unknown"), "error"),
}


class Toolbox(Channel):
    """Replaces pydantic-ai's backend, which kills all that a command has started when it ends.

    Sandbank's jobs must keep running. That backend also makes seven or more requests per script.
    """

    def __init__(self, sandbox: daytona.AsyncSandbox) -> None:
        self._sandbox = sandbox

    async def run(self, script: str) -> ExecResult:
        line = shlex.join(["/bin/sh", "-c", script])
        answer = await self._sandbox.process.exec(line, timeout=SCRIPT_TIMEOUT)
        return ExecResult(answer.result, "", answer.exit_code)

    async def upload(self, path: str, data: bytes) -> None:
        await self._sandbox.fs.upload_file(data, path)


class DaytonaProvider(ProviderWithClient, ProviderWithVolumes):
    name = "daytona"
    isolation = "a container in Daytona's cloud, with the network that your plan there allows"
    capabilities = frozenset({"volumes", "port.expose"})
    honours = ALWAYS_HONOURED | {"image", "network", "region", "volumes"}
    takes_allow_list = True
    lifetime: float = 300
    network_advice = (
        "On Daytona's tiers 1 and 2, a sandbox reaches only the hosts that Daytona lists, whatever "
        "`network` says. There, use model agents without `setup`, which need no relay inside."
    )

    @cached_property
    def _client(self) -> daytona.AsyncDaytona:
        return daytona.AsyncDaytona()

    async def _close_client(self, client: daytona.AsyncDaytona) -> None:
        await client.close()  # type: ignore[no-untyped-call]

    async def _make(self, name: str, options: Options) -> str:
        wanted = daytona.CreateSandboxFromSnapshotParams(
            name=name,
            labels=labels(name),
            snapshot=options.image,
            target=options.region,
            network_block_all=options.network is False,
            domain_allow_list=",".join(options.allowed_hosts) or None,
            volumes=[
                daytona.VolumeMount(volume_id=volume, mount_path=path)
                for volume, path in (options.volumes or {}).items()
            ],
            ttl_minutes=math.ceil(self.lifetime / 60),
            auto_stop_interval=0,  # A detached command does not count as activity.
        )
        return (await self._client.create(wanted, timeout=0)).id

    async def _records(self) -> list[Record]:
        return [
            Record(
                found.id,
                found.labels.get(NAME_LABEL, ""),
                STATES.get(found.state.value if found.state else "unknown", "creating"),
                datetime.fromisoformat(found.created_at).timestamp() if found.created_at else 0,
            )
            async for found in self._client.list(daytona.ListSandboxesQuery(labels=LABELS))
        ]

    async def _connect(self, sandbox_id: str) -> Channel:
        return Toolbox(await self._client.get(sandbox_id))

    async def _remove(self, sandbox_id: str) -> None:
        sandbox = await self._client.get(sandbox_id)
        if not sandbox.state or STATES.get(sandbox.state.value) != "terminated":
            await sandbox.delete(wait=True)

    async def _renew(self, sandbox_id: str, seconds: int) -> None:
        await (await self._client.get(sandbox_id)).set_ttl(math.ceil(seconds / 60))

    async def _expose(self, sandbox_id: str, port: int) -> str:
        sandbox = await self._client.get(sandbox_id)
        return (await sandbox.create_signed_preview_url(port, expires_in_seconds=3600)).url

    async def _volumes(self) -> list[str]:
        return [v.name for v in await self._client.volume.list() if v.state not in VOLUME_GONE]

    async def _make_volume(self, name: str) -> None:
        volume = await self._client.volume.create(name)
        while volume.state in ("pending_create", "creating"):
            await asyncio.sleep(0.25)
            volume = await self._client.volume.get(name)
        if volume.state != "ready":
            raise ProviderError(f"the volume {name} was not created: {volume.error_reason}")

    async def _remove_volume(self, name: str) -> None:
        await self._client.volume.delete(await self._client.volume.get(name))

    def _translate(self, error: Exception) -> SandboxError | None:
        if isinstance(error, daytona.DaytonaAuthenticationError):
            return ProviderError(f"Daytona refused the key in DAYTONA_API_KEY: {error}")
        if isinstance(error, daytona.DaytonaError) and error.status_code:
            return error_for_status(error.status_code, str(error), error.headers)
        return None

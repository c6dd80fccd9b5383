"""Cloudflare's sandboxes, through the bridge Worker of `@cloudflare/sandbox` 0.12.

The bridge cannot list containers, and starts a new one for any id that it does not know. So the
ledger records which sandboxes exist, and no other id is ever sent.
"""

import base64
import json
import os
import re
import shlex
from pathlib import Path
from secrets import token_hex
from typing import Any

import httpx2

from ..errors import ProviderError, RateLimited, SandboxError, SandboxNotFound
from ..options import Options
from ..process import ExecResult
from .channel import Channel
from .ownership import Record
from .rest import RestProvider


class BridgeChannel(Channel):
    def __init__(self, provider: "CloudflareProvider", sandbox_id: str) -> None:
        self._call, self._id = provider._call_if_alive, sandbox_id

    async def run(self, script: str) -> ExecResult:
        command = {"argv": ["/bin/sh", "-c", script], "cwd": "/workspace", "timeout_ms": 60_000}
        return _outcome((await self._call("POST", self._id, "exec", json=command)).text)

    async def upload(self, path: str, data: bytes) -> None:
        """The bridge writes only below /workspace."""
        staged = f".sandbank-{token_hex(8)}"
        await self._call("PUT", self._id, "file", "workspace", staged, content=data)
        moved = await self.run(f"mv {staged} {shlex.quote(path)}")
        if moved.exit_code:
            raise ProviderError(moved.stderr.strip())


def _outcome(events: str) -> ExecResult:
    """Read a command's server-sent events."""
    streams = {"stdout": bytearray(), "stderr": bytearray()}
    for kind, data in re.findall(r"^event: (\w+)\ndata: (.*)\n\n", events, re.MULTILINE):
        if kind in streams:
            streams[kind] += base64.b64decode(data)
        elif kind == "error":
            raise ProviderError(json.loads(data)["error"])
        elif kind == "exit":
            out, err = (stream.decode(errors="replace") for stream in streams.values())
            return ExecResult(out, err, json.loads(data)["exit_code"])
    raise ProviderError("the bridge's answer ended before the command did")


class CloudflareProvider(RestProvider):
    name = "cloudflare"
    isolation = (
        "a container in its own VM at Cloudflare, with an open network and none of this "
        "machine's files"
    )
    capabilities = frozenset()
    collection = "/v1/sandbox"
    lifetime = 600

    def __init__(self, home: Path | None = None) -> None:
        super().__init__(home)
        self._ending: set[str] = set()

    @property
    def _url(self) -> str:
        return os.environ["CLOUDFLARE_SANDBOX_URL"]

    async def _call_if_alive(
        self, method: str, sandbox_id: str, *parts: str, **request: Any
    ) -> httpx2.Response:
        if sandbox_id in self._ending or sandbox_id not in self._ledger:
            raise SandboxNotFound("the sandbox is terminated")
        return await self._call(method, sandbox_id, *parts, **request)

    def _error_for(self, response: httpx2.Response) -> SandboxError:
        if response.status_code == 503 and "capacity_exceeded" in response.text:
            return RateLimited(
                "all of the bridge's containers are in use. For more at a time, raise "
                "max_instances and WARM_POOL_MAX_INSTANCES in its wrangler.jsonc and deploy it"
            )
        return super()._error_for(response)

    async def _make(self, name: str, options: Options) -> str:
        """This only gets an id. The first command starts the container."""
        sandbox_id: str = (await self._call("POST")).json()["id"]
        self._ledger.add(sandbox_id, name)
        return sandbox_id

    async def _records(self) -> list[Record]:
        return self._ledger.records()

    async def _connect(self, sandbox_id: str) -> Channel:
        return BridgeChannel(self, sandbox_id)

    async def _renew(self, sandbox_id: str, seconds: int) -> None:
        await BridgeChannel(self, sandbox_id).run(":")

    async def _remove(self, sandbox_id: str) -> None:
        if sandbox_id not in self._ledger:
            return
        self._ending.add(sandbox_id)
        try:
            await super()._remove(sandbox_id)
        finally:
            self._ending.discard(sandbox_id)

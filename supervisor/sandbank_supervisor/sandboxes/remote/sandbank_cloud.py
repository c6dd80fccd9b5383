"""Sandbank Cloud, through the REST API that `@sandbank.dev/cloud` uses."""

import io
import os
import posixpath
import tarfile
import time
from dataclasses import replace
from pathlib import Path

from ..errors import UnsupportedOption
from ..options import Options
from ..process import ExecResult
from ..sandbox import State
from .base import ALWAYS_HONOURED, size_of
from .channel import Channel
from .ownership import Record
from .rest import RestProvider

STATES: dict[str, State] = {"running": "running", "stopped": "stopped", "terminated": "stopped"}
LARGEST = {"cpu": 2, "memory_mb": 1024}
"""The service silently reduces a larger request to this size."""


class SandbankCloudChannel(Channel):
    def __init__(self, provider: "SandbankCloudProvider", box: str) -> None:
        self._call, self._box = provider._call, box

    async def run(self, script: str) -> ExecResult:
        command = {"cmd": ["/bin/sh", "-c", script], "timeout_seconds": 60}
        done = (await self._call("POST", self._box, "exec", json=command)).json()
        return ExecResult(done.get("stdout") or "", done.get("stderr") or "", done["exit_code"])

    async def upload(self, path: str, data: bytes) -> None:
        folder, name = posixpath.split(path)
        entry, archive = tarfile.TarInfo(name), io.BytesIO()
        entry.size = len(data)
        with tarfile.open(fileobj=archive, mode="w") as tar:
            tar.addfile(entry, io.BytesIO(data))
        await self._call(
            "PUT",
            self._box,
            "files",
            params={"path": folder},
            headers={"Content-Type": "application/x-tar"},
            content=archive.getvalue(),
        )


class SandbankCloudProvider(RestProvider):
    name = "sandbank-cloud"
    isolation = "a microVM in Sandbank Cloud, with an open network and none of this machine's files"
    capabilities = frozenset({"port.expose"})
    honours = ALWAYS_HONOURED | {"image", "resources"}
    collection = "/v1/boxes"
    lifetime = 600

    def __init__(self, home: Path | None = None) -> None:
        super().__init__(home)
        self._paid_until: dict[str, float] = {}

    @property
    def _url(self) -> str:
        return os.environ.get("SANDBANK_CLOUD_URL") or "https://cloud.sandbank.dev"

    def validate(self, options: Options) -> None:
        super().validate(options)
        for name, value in size_of(options).items():
            if value > LARGEST[name]:
                problem = f"`{name}` can be {LARGEST[name]} at most, not {value}"
                raise UnsupportedOption(problem, self.name)

    async def _make(self, name: str, options: Options) -> str:
        size = size_of(options)
        asked = time.time()
        made = await self._call("POST", json={"image": options.image or "codebox", **size})
        box: str = made.json()["id"]
        try:
            self._ledger.add(box, name)
        except OSError:
            await self._call("DELETE", box)
            raise
        self._paid_until[box] = asked + (self.lifetime or 0)
        return box

    async def _records(self) -> list[Record]:
        noted = self._ledger.records()
        statuses = {box["id"]: box["status"] for box in (await self._call("GET")).json()}
        # A box that has expired stays listed, so that `sandbank clean` removes its record.
        return [
            replace(record, state=STATES.get(statuses.get(record.id, "stopped"), "error"))
            for record in noted
        ]

    async def _connect(self, sandbox_id: str) -> Channel:
        return SandbankCloudChannel(self, sandbox_id)

    async def _renew(self, sandbox_id: str, seconds: int) -> None:
        """Each renewal adds a whole lifetime, so renew only when less than half is left."""
        if self._paid_until[sandbox_id] - time.time() < seconds / 2:
            await self._call("POST", sandbox_id, "keep")
            self._paid_until[sandbox_id] += seconds

    async def _expose(self, sandbox_id: str, port: int) -> str:
        return self._address(sandbox_id, "proxy", str(port), "")

    async def _remove(self, sandbox_id: str) -> None:
        self._paid_until.pop(sandbox_id, None)
        await super()._remove(sandbox_id)

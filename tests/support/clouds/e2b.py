"""E2B, as the source of the SDK e2b 2.68 has it.

The control plane follows its generated OpenAPI client (`e2b/api/client`). The daemon in a sandbox
follows `e2b/envd`: Connect's JSON protocol for processes, and plain HTTP for files.
"""

import asyncio
import base64
import email
import gzip
import json
import math
import shutil
import struct
import time
from datetime import UTC, datetime
from secrets import token_hex
from urllib.parse import parse_qsl

from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from .core import StandIn, feed

KEY = "e2b_" + "0123456789" * 4
PAGE = 2


def refusal(status, message):
    return JSONResponse({"code": status, "message": message}, status)


def frame(message, flags=0):
    data = json.dumps(message).encode()
    return struct.pack(">BI", flags, len(data)) + data


def describe(machine):
    return {
        "sandboxID": machine.id,
        "templateID": machine.facts["templateID"],
        "clientID": "client",
        "envdVersion": "0.5.2",
        "domain": "e2b.invalid",
        "startedAt": datetime.fromtimestamp(machine.created, UTC).isoformat(),
        "endAt": datetime.fromtimestamp(machine.expires, UTC).isoformat(),
        "cpuCount": 2,
        "memoryMB": 512,
        "diskSizeMB": 1024,
        "state": "running",
        "pausedRetentionSeconds": None,
        "expiresAt": None,
        "metadata": machine.labels,
    }


class E2B(StandIn):
    hitches = 0
    """How many of the next commands get a 500."""
    seconds_between_creations = 0
    """It is 1 on E2B's smallest plan."""
    _next_creation = 0

    @property
    def env(self):
        return {"E2B_API_KEY": KEY, "E2B_API_URL": self.url, "E2B_SANDBOX_URL": self.url}

    def app(self):
        def control(path, method, handler):
            async def endpoint(request):
                if request.headers.get("x-api-key") != KEY:
                    return refusal(401, f"Invalid API key {request.headers.get('x-api-key')}")
                if self.refuse_with:
                    return refusal(self.refuse_with, "refused")
                if "id" not in request.path_params:
                    return await handler(request)
                machine = self.machines.get(request.path_params["id"])
                return await handler(request, machine) if machine else refusal(404, "not found")

            return Route(path, endpoint, methods=[method])

        def daemon(path, method, handler):
            async def endpoint(request):
                machine = self.machines.get(request.headers["e2b-sandbox-id"])
                if not machine:
                    return refusal(502, "The sandbox was not found")
                return await handler(request, machine)

            return Route(path, endpoint, methods=[method])

        return Starlette(
            routes=[
                control("/v2/sandboxes", "POST", self._create),
                control("/v2/sandboxes", "GET", self._list),
                control("/v2/sandboxes/{id}/connect", "POST", self._connect),
                control("/sandboxes/{id}/timeout", "POST", self._renew),
                control("/sandboxes/{id}", "DELETE", self._kill),
                control("/volumes", "GET", self._volumes),
                control("/volumes", "POST", self._make_volume),
                control("/volumes/{volume}", "DELETE", self._delete_volume),
                daemon("/process.Process/SendInput", "POST", self._input),
                daemon("/process.Process/CloseStdin", "POST", self._input),
                daemon("/health", "GET", self._health),
                daemon("/files", "POST", self._upload),
                daemon("/process.Process/Start", "POST", self._start),
                daemon("/filesystem.Filesystem/Remove", "POST", self._remove),
            ]
        )

    async def _create(self, request):
        body = await request.json()
        if self.seconds_between_creations:
            if (wait := self._next_creation - time.monotonic()) > 0:
                refused = refusal(429, "Rate limit exceeded")
                refused.headers["Retry-After"] = str(math.ceil(wait))
                return refused
            self._next_creation = time.monotonic() + self.seconds_between_creations
        machine = self.create(body.pop("metadata"), body["timeout"], **body)
        if self.create_fails():
            return refusal(500, "the answer was lost")
        return JSONResponse(describe(machine), 201)

    async def _list(self, request):
        wanted = dict(parse_qsl(request.query_params.get("metadata", ""))).items()
        found = [describe(m) for m in list(self.machines.values()) if wanted <= m.labels.items()]
        start = int(request.query_params.get("nextToken", 0))
        more = {"x-next-token": str(start + PAGE)} if start + PAGE < len(found) else {}
        return JSONResponse(found[start : start + PAGE], headers=more)

    async def _connect(self, request, machine):
        return JSONResponse(describe(machine))

    async def _renew(self, request, machine):
        machine.renew((await request.json())["timeout"])
        return Response(status_code=204)

    async def _kill(self, request, machine):
        self.remove(machine.id)
        return Response(status_code=204)

    async def _volumes(self, request):
        return JSONResponse(list(self.volumes.values()))

    async def _make_volume(self, request):
        volume = {"volumeID": token_hex(4), "name": (await request.json())["name"], "token": "t"}
        self.volumes[volume["volumeID"]] = volume
        return JSONResponse(volume, 201)

    async def _delete_volume(self, request):
        del self.volumes[request.path_params["volume"]]
        return Response(status_code=204)

    async def _input(self, request, machine):
        body = await request.json()
        process = machine.fed[body["process"]["pid"]]
        if not await feed(process, body.get("input", {}).get("stdin"), close="input" not in body):
            return JSONResponse({"code": "not_found", "message": "no such process"}, 404)
        return JSONResponse({})

    async def _health(self, request, machine):
        return Response(status_code=204)

    async def _upload(self, request, machine):
        path, data = request.query_params["path"], await request.body()
        if request.headers.get("content-encoding") == "gzip":
            data = gzip.decompress(data)
        if (kind := request.headers["content-type"]).startswith("multipart/"):
            boundary = email.message_from_string(f"content-type: {kind}").get_boundary().encode()
            data = data.partition(b"\r\n\r\n")[2].rpartition(b"\r\n--" + boundary)[0]
        machine.write(path, data)
        return JSONResponse([{"name": path.rpartition("/")[2], "type": "file", "path": path}])

    async def _remove(self, request, machine):
        shutil.rmtree(machine.path(self._inside(machine, (await request.json())["path"])), True)
        return JSONResponse({})

    def _inside(self, machine, text):
        """pydantic-ai's backend keeps a folder in /tmp for each command."""
        return text.replace("/tmp/pydantic-e2b-", f"{machine.home}/.pydantic-e2b-")

    async def _start(self, request, machine):
        body = json.loads((await request.body())[5:])
        wanted = body["process"]
        if self.hitches:
            self.hitches -= 1
            return refusal(500, "a hitch")
        # A login shell would read this host's profile.
        args = [self._inside(machine, arg) for arg in wanted["args"] if arg != "-l"]
        process = await machine.start([wanted["cmd"], *args], wanted.get("envs"), wanted.get("cwd"))
        if body.get("stdin"):
            machine.fed[process.pid] = process
        else:
            process.stdin.close()
        ending = asyncio.gather(process.stdout.read(), process.stderr.read(), process.wait())

        async def events():
            yield frame({"event": {"start": {"pid": process.pid}}})
            for name, data in zip(("stdout", "stderr"), await asyncio.shield(ending), strict=False):
                for start in range(0, len(data), 32 << 10):
                    piece = base64.b64encode(data[start : start + (32 << 10)]).decode()
                    yield frame({"event": {"data": {name: piece}}})
            if machine.id in self.machines:
                yield frame({"event": {"end": {"exitCode": process.returncode, "exited": True}}})
                yield frame({}, flags=2)
            else:
                yield frame({"error": {"code": "unavailable", "message": "killed"}}, flags=2)

        return StreamingResponse(events(), media_type="application/connect+json")

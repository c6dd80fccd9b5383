"""Follows the bridge of @cloudflare/sandbox 0.12.10 (dist/bridge/index.js) and its reference."""

import base64
import json
import os

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from .service import TOKEN, Service

WORKSPACE = "bridge-workspace"
"""The folder of a machine that stands for /workspace."""


class Cloudflare(Service):
    lifetime = 600
    max_instances = 3
    """As in the bridge's template."""

    @property
    def env(self):
        return {"CLOUDFLARE_SANDBOX_URL": self.url, "CLOUDFLARE_SANDBOX_KEY": TOKEN}

    def refusal(self, status, message):
        return {
            "error": message,
            "code": "capacity_exceeded" if status == 503 else "invalid_request",
        }

    def routes(self):
        return [
            Route("/v1/sandbox", self.draw, methods=["POST"]),
            Route("/v1/sandbox/{id}", self.delete, methods=["DELETE"]),
            Route("/v1/sandbox/{id}/exec", self.exec, methods=["POST"]),
            Route("/v1/sandbox/{id}/file/workspace/{name}", self.write, methods=["PUT"]),
        ]

    def container(self, request):
        """Any use of an id starts its container, and keeps it awake."""
        try:
            machine = self.find(request)
        except HTTPException:
            if len(self.machines) >= self.max_instances:
                raise HTTPException(503, "Cannot start container: instance limit reached") from None
            machine = self.create(name=request.path_params["id"])
            machine.path(WORKSPACE).mkdir()
        machine.renew(self.lifetime)
        return machine

    async def draw(self, request):
        return JSONResponse({"id": base64.b32encode(os.urandom(16)).decode().lower()[:26]})

    async def delete(self, request):
        for machine in list(self.machines.values()):
            if machine.facts["name"] == request.path_params["id"]:
                self.remove(machine.id)
        return Response(status_code=204)

    async def exec(self, request):
        body, machine = await request.json(), self.container(request)
        events = [("error", json.dumps({"error": "it broke", "code": "exec_error"}))]
        if not self.create_fails():
            code, out, err = await machine.run(body["argv"], cwd=machine.path(WORKSPACE))
            events = [
                (stream, base64.b64encode(line + b"\n").decode())
                for stream, data in (("stdout", out), ("stderr", err))
                for line in data.splitlines()
            ]
            events.append(("exit", json.dumps({"exit_code": code})))
        text = "".join(f"event: {kind}\ndata: {data}\n\n" for kind, data in events)
        return Response(text, media_type="text/event-stream")

    async def write(self, request):
        if len(data := await request.body()) > 32 << 20:
            raise HTTPException(413)
        self.container(request).write(f"{WORKSPACE}/{request.path_params['name']}", data)
        return JSONResponse({"ok": True})

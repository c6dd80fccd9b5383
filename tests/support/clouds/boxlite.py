"""Follows the REST client of boxlite 0.10: src/boxlite/src/rest/{types,litebox}.rs."""

import json
from secrets import token_hex

from starlette.responses import JSONResponse, Response
from starlette.routing import Route, WebSocketRoute

from .service import TOKEN, Service, born

CODES = {401: "unauthenticated", 404: "not_found", 429: "resource_exhausted"}
BUFFER = 1 << 20
PAGE = 2


class BoxLite(Service):
    def __init__(self):
        super().__init__()
        self._executions = {}

    @property
    def env(self):
        prefix = {"BOXLITE_REST_PATH_PREFIX": ""}
        return {"BOXLITE_REST_URL": self.url, "BOXLITE_API_KEY": TOKEN, **prefix}

    def refusal(self, status, message):
        return {"error": {"message": message, "type": "E", "code": CODES.get(status, "internal")}}

    def routes(self):
        return [
            Route("/v1/boxes", self.make, methods=["POST"]),
            Route("/v1/boxes", self.list),
            Route("/v1/boxes/{id}", self.get),
            Route("/v1/boxes/{id}", self.delete, methods=["DELETE"]),
            Route("/v1/boxes/{id}/start", self.boot, methods=["POST"]),
            Route("/v1/boxes/{id}/exec", self.exec, methods=["POST"]),
            WebSocketRoute("/v1/boxes/{id}/executions/{execution}/attach", self.attach),
        ]

    def describe(self, machine):
        times = {"created_at": born(machine), "updated_at": born(machine)}
        return {"box_id": machine.id, "cpus": 1, "memory_mib": 512, **times, **machine.facts}

    async def make(self, request):
        body = await request.json()
        body["requested_network"] = body.pop("network", None)  # A box describes it otherwise.
        machine = self.create(lifetime=body["auto_stop"], status="configured", **body)
        return JSONResponse(self.describe(machine), 201)

    async def boot(self, request):
        self.fail_if_asked()
        self.find(request).facts["status"] = "running"
        return await self.get(request)

    async def list(self, request):
        """The SDK never asks for a later page."""
        boxes = [self.describe(machine) for machine in self.machines.values()]
        more = "2" if boxes[PAGE:] else None
        return JSONResponse({"boxes": boxes[:PAGE], "next_page_token": more})

    async def get(self, request):
        return JSONResponse(self.describe(self.find(request)))

    async def delete(self, request):
        self.remove(self.find(request).id)
        return Response(status_code=204)

    async def exec(self, request):
        machine, body, execution = self.find(request), await request.json(), token_hex(8)
        machine.renew(machine.facts["auto_stop"])
        self._executions[execution] = machine, [body["command"], *body["args"]]
        return JSONResponse({"execution_id": execution}, 201)

    async def attach(self, socket):
        machine, argv = self._executions.pop(socket.path_params["execution"])
        await socket.accept()
        stdin = bytearray()
        while data := (message := await socket.receive()).get("bytes"):
            stdin += data
        if json.loads(message.get("text") or "{}").get("type") != "stdin_eof":
            return
        code, out, err = 137, b"", b""
        if machine.id in self.machines:
            code, out, err = await machine.run(argv, stdin=bytes(stdin))
        frames = [b"\1" + out[-BUFFER:], b"\2" + err, {"type": "exit", "exit_code": code}]
        await self.send_frames(socket, frames)

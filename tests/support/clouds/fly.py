"""Follows sprites-py 0.7.2: async_client.py, websocket.py and async_filesystem.py."""

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, WebSocketRoute

from .service import TOKEN, Service, born

STDOUT, STDERR, EXIT, STDIN_EOF = b"\1", b"\2", b"\3", b"\4"
PAGE = 2


class Fly(Service):
    @property
    def env(self):
        return {"SPRITE_TOKEN": TOKEN, "SPRITES_API_URL": self.url, "SPRITES_CLIENT_SIGNALS": "0"}

    def refusal(self, status, message):
        return {"error": message}

    def routes(self):
        return [
            Route("/v1/sprites", self.make, methods=["POST"]),
            Route("/v1/sprites", self.list),
            Route("/v1/sprites/{id}", self.get),
            Route("/v1/sprites/{id}", self.delete, methods=["DELETE"]),
            Route("/v1/sprites/{id}/policy/network", self.set_policy, methods=["POST"]),
            Route("/v1/sprites/{id}/fs/write", self.write, methods=["PUT"]),
            WebSocketRoute("/v1/sprites/{id}/exec", self.exec),
        ]

    def describe(self, machine):
        name = machine.facts["name"]
        return {"id": machine.id, "name": name, "status": "warm", "created_at": born(machine)}

    async def make(self, request):
        machine = self.create(**await request.json())
        self.fail_if_asked()
        return JSONResponse(self.describe(machine), 201)

    async def list(self, request):
        query = request.query_params
        found = [self.describe(machine) for machine in self.machines.values()]
        found = [s for s in found if s["name"].startswith(query.get("prefix", ""))]
        end = int(query.get("continuation_token", 0)) + PAGE
        more = {"has_more": end < len(found), "next_continuation_token": str(end)}
        return JSONResponse({"sprites": found[end - PAGE : end], **more})

    async def get(self, request):
        return JSONResponse(self.describe(self.find(request)))

    async def delete(self, request):
        self.remove(self.find(request).id)
        return Response(status_code=204)

    async def set_policy(self, request):
        self.find(request).facts |= (policy := await request.json())
        return JSONResponse(policy)

    async def write(self, request):
        self.find(request).write(request.query_params["path"], await request.body())
        return JSONResponse({})

    async def exec(self, socket):
        try:
            machine = self.find(socket)
        except HTTPException:
            await socket.send_denial_response(JSONResponse({"error": "not found"}, 404))
            return
        await socket.accept()
        if (await socket.receive()).get("bytes") != STDIN_EOF:
            return
        query = socket.query_params
        code, out, err = await machine.run(query.getlist("cmd"), cwd=query.get("dir"))
        await self.send_frames(socket, [STDOUT + out, STDERR + err, EXIT + bytes([code])])

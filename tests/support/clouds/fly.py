"""Follows sprites-py 0.7.2: async_client.py, websocket.py and async_filesystem.py.

Idleness and tasks follow docs.sprites.dev: "Lifecycle" and "Keeping a Sprite Running".
"""

import json
import os
import signal
import time
from contextlib import suppress

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, WebSocketRoute

from .service import TOKEN, Service, born

STDOUT, STDERR, EXIT, STDIN_EOF = b"\1", b"\2", b"\3", b"\4"
PAGE = 2
SPRITE_ENV = """#!/bin/sh
case "$*" in "curl -s -X PUT /v1/tasks/"*" -d "*) printf %s "$7" >~/.new && mv ~/.new ~/.task;;
*) exit 2;; esac
"""


class Fly(Service):
    policies_to_refuse = 0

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

    def stay_idle(self, seconds):
        """Act as if no call came for so long. A sprite without a task pauses, and goes cold."""
        for machine in list(self.machines.values()):
            held_until = 0
            if (task := machine.path(".task")).exists():
                held_until = task.stat().st_mtime + json.loads(task.read_text())["expire"]
            if time.time() + seconds > max(held_until, time.time() + 30):
                for pid in machine.processes():
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)

    async def make(self, request):
        machine = self.create(name=(await request.json())["name"])  # It ignores size and region.
        machine.write("bin/sprite-env", SPRITE_ENV.encode())
        machine.path("bin/sprite-env").chmod(0o755)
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
        if self.policies_to_refuse:
            self.policies_to_refuse -= 1
            raise HTTPException(429)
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
        env = {"PATH": f"/usr/bin:/bin:{machine.home}/bin"}
        code, out, err = await machine.run(query.getlist("cmd"), env, cwd=query.get("dir"))
        await self.send_frames(socket, [STDOUT + out, STDERR + err, EXIT + bytes([code])])

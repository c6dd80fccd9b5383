"""Follows vercel-sandbox 0.10.0: vercel/sandbox/_internal/api_client.py."""

import base64
import io
import json
import tarfile

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from .core import feed
from .service import TOKEN, Service

PAGE = 2


class Vercel(Service):
    @property
    def env(self):
        return {
            "VERCEL_API_URL": self.url,
            "VERCEL_TOKEN": TOKEN,
            "VERCEL_TEAM_ID": "team_made_up",
            "VERCEL_PROJECT_ID": "prj_made_up",
            "VERCEL_OIDC_TOKEN": "",
            "VERCEL_TELEMETRY_DISABLED": "1",
        }

    def refusal(self, status, message):
        return {"error": {"code": "refused", "message": message}}

    def routes(self):
        session = "/v2/sandboxes/sessions/{id}"
        return [
            Route("/v3/sandboxes", self.make, methods=["POST"]),
            Route("/v2/sandboxes", self.list),
            Route("/v2/sandboxes/{id}", self.one, methods=["GET", "PATCH", "DELETE"]),
            Route(f"{session}/cmd", self.command, methods=["POST"]),
            Route(f"{session}/cmd/{{pid}}/stdin", self.stdin, methods=["POST"]),
            Route(f"{session}/fs/write", self.write, methods=["POST"]),
            Route(f"{session}/extend-timeout", self.extend, methods=["POST"]),
        ]

    def describe(self, machine):
        began = int(machine.created * 1000)
        both = {"status": "running", "cwd": str(machine.home), "timeout": machine.facts["timeout"]}
        names = {"name": machine.facts["name"], "currentSessionId": machine.id}
        return {
            "sandbox": {**both, **names, "createdAt": began},
            "session": {**both, "id": machine.id, "startedAt": began},
            "routes": [
                {"port": port, "subdomain": f"p{port}", "url": f"https://p{port}.invalid"}
                for port in machine.facts.get("ports", [])
            ],
        }

    async def make(self, request):
        body = await request.json()
        machine = self.create(lifetime=body["timeout"] / 1000, **body)
        self.fail_if_asked()
        return JSONResponse(self.describe(machine))

    async def list(self, request):
        query = request.query_params
        found = [self.describe(machine)["sandbox"] for machine in self.machines.values()]
        found = [s for s in found if s["name"].startswith(query.get("namePrefix", ""))]
        end = int(query.get("cursor", 0)) + PAGE
        paging = {"count": len(found), "next": str(end) if end < len(found) else None}
        return JSONResponse({"sandboxes": found[end - PAGE : end], "pagination": paging})

    async def one(self, request):
        machine = self.find(request)
        if request.method == "PATCH":
            machine.facts.update(await request.json())
        if request.method == "DELETE":
            self.remove(machine.id)
        return JSONResponse(self.describe(machine))

    async def command(self, request):
        machine, body = self.find(request), await request.json()
        argv = [body["command"], *body["args"]]
        command = {"id": "c", "name": "sh", "args": [], "cwd": "/", "sessionId": machine.id}
        if body.get("attachStdin"):
            process = await machine.start(argv)
            process.written, machine.fed[str(process.pid)] = 0, process
            return JSONResponse({"command": {**command, "id": str(process.pid), "startedAt": 0}})
        code, out, err = await machine.run(argv)
        records = [
            {"command": {**command, "startedAt": 0}},
            {"stream": "stdout", "data": out.decode()},
            {"stream": "stderr", "data": err.decode()},
            {"command": {**command, "startedAt": 0, "exitCode": code}},
        ]
        return Response("".join(json.dumps(record) + "\n" for record in records))

    async def stdin(self, request):
        process, body = self.find(request).fed[request.path_params["pid"]], await request.json()
        assert body.get("offset", process.written) == process.written
        if not await feed(process, body.get("data"), body.get("close")):
            raise HTTPException(404)
        process.written += len(base64.b64decode(body.get("data", "")))
        return JSONResponse({"bytesWritten": process.written})

    async def write(self, request):
        machine = self.find(request)
        with tarfile.open(fileobj=io.BytesIO(await request.body()), mode="r:gz") as tar:
            for entry in tar:
                machine.write(request.headers["x-cwd"] + entry.name, tar.extractfile(entry).read())
        return JSONResponse({})

    async def extend(self, request):
        machine, duration = self.find(request), (await request.json())["duration"]
        if duration < 1000:
            raise HTTPException(400)
        machine.facts["timeout"] += duration
        machine.expires += duration / 1000
        return JSONResponse({"session": self.describe(machine)["session"]})

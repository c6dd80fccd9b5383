"""Daytona, as the generated OpenAPI clients of the SDK daytona 0.242 have it.

The control plane follows `daytona_api_client_async`, and the daemon in a sandbox
`daytona_toolbox_api_client_async`. There is no event stream, so the SDK falls back on polling.
"""

import email
import json
from datetime import UTC, datetime

from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from .core import StandIn

KEY = "dtn_made_up_for_tests"
PAGE = 2


def refusal(status, message, **headers):
    return JSONResponse({"statusCode": status, "message": message}, status, headers)


class Daytona(StandIn):
    @property
    def env(self):
        return {"DAYTONA_API_KEY": KEY, "DAYTONA_API_URL": self.url, "DAYTONA_OTEL_ENABLED": "no"}

    def app(self):
        def route(path, method, handler):
            async def endpoint(request):
                if request.headers.get("authorization") != f"Bearer {KEY}":
                    return refusal(401, "Invalid credentials")
                if self.refuse_with:
                    return refusal(self.refuse_with, "Refused", **{"Retry-After": self.retry_after})
                if "id" not in request.path_params:
                    return await handler(request)
                if machine := self.machines.get(request.path_params["id"]):
                    return JSONResponse(await handler(request, machine))
                return refusal(404, "Sandbox not found")

            return Route(path, endpoint, methods=[method])

        return Starlette(
            routes=[
                route("/sandbox", "POST", self._create),
                route("/sandbox", "GET", self._list),
                route("/sandbox/{id}", "GET", self._get),
                route("/sandbox/{id}", "DELETE", self._delete),
                route("/sandbox/{id}/ttl/{minutes:int}", "POST", self._renew),
                route("/sandbox/{id}/ports/{port:int}/signed-preview-url", "GET", self._preview),
                route("/volumes", "GET", self._volumes),
                route("/volumes", "POST", self._make_volume),
                route("/volumes/by-name/{volume}", "GET", self._volume),
                route("/volumes/{volume}", "DELETE", self._delete_volume),
                route("/toolbox/{id}/process/execute", "POST", self._execute),
                route("/toolbox/{id}/files/bulk-upload", "POST", self._upload),
            ]
        )

    def _describe(self, machine, state="started"):
        return {
            "id": machine.id,
            "name": machine.facts.get("name", machine.id),
            "state": state,
            "labels": machine.labels,
            "createdAt": datetime.fromtimestamp(machine.created, UTC).isoformat(),
            "toolboxProxyUrl": f"{self.url}/toolbox",
            "organizationId": "org",
            "user": "daytona",
            "target": "us",
            "env": {},
            "public": False,
            "networkBlockAll": False,
            "kvm": False,
            "cpu": 1,
            "gpu": 0,
            "memory": 1,
            "disk": 3,
        }

    async def _create(self, request):
        body = await request.json()
        machine = self.create(body.pop("labels"), 60 * body["ttlMinutes"], **body)
        if self.create_fails():
            return refusal(500, "the answer was lost")
        return JSONResponse(self._describe(machine))

    async def _list(self, request):
        wanted = json.loads(request.query_params.get("labels", "{}")).items()
        found = [m for m in list(self.machines.values()) if wanted <= m.labels.items()]
        start = int(request.query_params.get("cursor", 0))
        more = str(start + PAGE) if start + PAGE < len(found) else None
        items = [self._describe(machine) for machine in found[start : start + PAGE]]
        return JSONResponse({"items": items, "nextCursor": more})

    async def _get(self, request, machine):
        return self._describe(machine)

    async def _delete(self, request, machine):
        self.remove(machine.id)
        return self._describe(machine, "destroyed")

    async def _renew(self, request, machine):
        machine.renew(60 * request.path_params["minutes"])
        return self._describe(machine)

    async def _preview(self, request, machine):
        port = request.path_params["port"]
        url = f"https://{port}-token.daytona.invalid"
        return {"sandboxId": machine.id, "port": port, "token": "token", "url": url}

    async def _volumes(self, request):
        return JSONResponse(list(self.volumes.values()))

    async def _make_volume(self, request):
        name = (await request.json())["name"]
        blank = dict.fromkeys(["organizationId", "createdAt", "updatedAt", "errorReason"], "")
        self.volumes[name] = {"id": f"id-{name}", "name": name, "state": "ready", **blank}
        return JSONResponse({**self.volumes[name], "state": "pending_create"})

    async def _volume(self, request):
        return JSONResponse(self.volumes[request.path_params["volume"]])

    async def _delete_volume(self, request):
        self.volumes[request.path_params["volume"].removeprefix("id-")]["state"] = "pending_delete"
        return Response(status_code=204)

    async def _execute(self, request, machine):
        code, out, err = await machine.run(["/bin/sh", "-c", (await request.json())["command"]])
        return {"exitCode": code, "result": (out + err).decode(errors="replace")}

    async def _upload(self, request, machine):
        kind = email.message_from_string(f"content-type: {request.headers['content-type']}")
        parts = (b"\r\n" + await request.body()).split(b"\r\n--" + kind.get_boundary().encode())
        path, data = (part.partition(b"\r\n\r\n")[2] for part in parts[1:3])
        machine.write(path.decode(), data)
        return {}

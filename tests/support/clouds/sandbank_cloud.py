"""Follows packages/cloud/src in github.com/chekusu/sandbank, and sandbank.dev/cloud for `keep`."""

import io
import tarfile

from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from .service import TOKEN, Service, born


class SandbankCloud(Service):
    lifetime = 600

    @property
    def env(self):
        return {"SANDBANK_CLOUD_URL": self.url, "SANDBANK_CLOUD_TOKEN": TOKEN}

    def refusal(self, status, message):
        return {"error": message}

    def routes(self):
        return [
            Route("/v1/boxes", self.make, methods=["POST"]),
            Route("/v1/boxes", self.list),
            Route("/v1/boxes/{id}", self.delete, methods=["DELETE"]),
            Route("/v1/boxes/{id}/exec", self.exec, methods=["POST"]),
            Route("/v1/boxes/{id}/keep", self.keep, methods=["POST"]),
            Route("/v1/boxes/{id}/files", self.upload, methods=["PUT"]),
        ]

    def describe(self, machine):
        return {"id": machine.id, "name": None, "status": "running", "created_at": born(machine)}

    async def make(self, request):
        machine = self.create(lifetime=self.lifetime, **await request.json())
        return JSONResponse(self.describe(machine), 201)

    async def list(self, request):
        return JSONResponse([self.describe(machine) for machine in self.machines.values()])

    async def delete(self, request):
        self.remove(self.find(request).id)
        return Response(status_code=204)

    async def exec(self, request):
        self.fail_if_asked()
        code, out, err = await self.find(request).run((await request.json())["cmd"])
        return JSONResponse({"exit_code": code, "stdout": out.decode(), "stderr": err.decode()})

    async def keep(self, request):
        self.find(request).expires += self.lifetime
        return JSONResponse({})

    async def upload(self, request):
        machine, folder = self.find(request), request.query_params["path"]
        with tarfile.open(fileobj=io.BytesIO(await request.body()), mode="r:") as tar:
            for entry in tar:
                machine.write(f"{folder}/{entry.name}", tar.extractfile(entry).read())
        return Response(status_code=204)

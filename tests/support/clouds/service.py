"""A stand-in for an API with a bearer token, which can be told to refuse."""

import contextlib
from datetime import UTC, datetime

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.websockets import WebSocketDisconnect

from .core import StandIn

TOKEN = "made-up-token-123"


def born(machine):
    return datetime.fromtimestamp(machine.created, UTC).isoformat()


class Service(StandIn):
    """Subclass it with `routes()`, `env`, and `refusal(status, message)`, an error's JSON."""

    def app(self):
        app = Starlette(routes=self.routes(), exception_handlers={HTTPException: self._answer})

        async def guarded(scope, receive, send):
            known = Headers(scope=scope).get("authorization") == f"Bearer {TOKEN}"
            if status := self.refuse_with or (None if known else 401):
                await self._answer(None, HTTPException(status))(scope, receive, send)
            else:
                await app(scope, receive, send)

        return guarded

    def find(self, request):
        """The machine whose id or name is the path's `id`."""
        for machine in list(self.machines.values()):
            if request.path_params["id"] in (machine.id, machine.facts.get("name")):
                return machine
        raise HTTPException(404)

    def fail_if_asked(self):
        if self.create_fails():
            raise HTTPException(500)

    def _answer(self, _, error):
        body = self.refusal(error.status_code, error.detail)
        return JSONResponse(body, error.status_code, {"Retry-After": self.retry_after})

    async def send_frames(self, socket, frames):
        """A client that has given up is no error."""
        with contextlib.suppress(WebSocketDisconnect):
            for frame in frames:
                await (socket.send_bytes if isinstance(frame, bytes) else socket.send_json)(frame)
            await socket.close()

"""The HTTP routes, and `POST /rpc` in particular."""

import asyncio

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from ..methods.sessions import authenticate
from ..node.connection import Connection, Credentials, Exchange
from ..node.node import Node
from ..node.scope import Caller
from ..rpc import errors, frames
from ..rpc.errors import RpcError
from ..rpc.frames import restore_lone_surrogates
from ..rpc.table import METHODS, Access
from . import console
from .headers import Headers, check_origin, credentials_in
from .metrics import MetricsEndpoint

_LOGINS = 10_000


class _Disconnected(Exception):
    pass


class RpcEndpoint:
    """A bare ASGI application, which is twice as fast as Starlette's Request and Response."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._logins: dict[Credentials, Caller] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        frame = None
        try:
            headers = dict(scope["headers"])
            check_origin(headers, self._node.settings)
            frame = frames.parse(await self._read_body(headers, receive))
            status, body = _response(await self._serve(frame, credentials_in(headers), receive))
        except RpcError as error:
            self._node.metrics.note_rejection(error)
            request = frame.requests[0] if frame and not frame.is_batch else None
            id = (request and request.id) or frames.NULL
            status, body = error.status, frames.failure(id, error)
        except asyncio.CancelledError:  # uvicorn would send 500, which nobody retries
            stopping = errors.unavailable("The relay is stopping")
            status, body = stopping.status, frames.failure(frames.NULL, stopping)
        except _Disconnected:
            return
        body = restore_lone_surrogates(body)
        described = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await send(
            {"type": "http.response.start", "status": status, "headers": described if body else []}
        )
        await send({"type": "http.response.body", "body": body})

    async def _read_body(self, headers: Headers, receive: Receive) -> bytes:
        limit = self._node.settings.max_request_bytes
        if int(headers.get(b"content-length", 0)) > limit:
            raise errors.too_large(limit)
        body = bytearray()
        while True:
            event = await receive()
            if event["type"] == "http.disconnect":
                raise _Disconnected
            body += event["body"]
            if len(body) > limit:
                raise errors.too_large(limit)
            if not event["more_body"]:
                return bytes(body)

    async def _serve(
        self, frame: frames.Frame, credentials: Credentials, receive: Receive
    ) -> Exchange:
        """Runs a frame's calls. Logins are cached, since every step checks its caller anyway."""
        # A caller that hangs up without reading the response could otherwise queue without limit.
        if credentials.session and self._node.committer.is_overloaded(credentials.session):
            raise errors.unavailable("This session is making calls faster than they can be stored")
        if (caller := self._logins.get(credentials)) and not _registers_only(frame):
            exchange = await self._run(frame, credentials, caller, receive)
            if len(exchange.statuses) < len(frame.requests) or 403 not in exchange.statuses:
                return exchange
            self._logins.pop(credentials, None)
        caller = await self._identify(frame, credentials)
        return await self._run(frame, credentials, caller, receive)

    async def _run(
        self, frame: frames.Frame, credentials: Credentials, caller: Caller | None, receive: Receive
    ) -> Exchange:
        answered: asyncio.Future[Exchange] = asyncio.get_running_loop().create_future()
        watcher: asyncio.Task[None] | None = None

        async def close_on_disconnect() -> None:
            await receive()
            connection.close()

        def watch() -> None:
            nonlocal watcher
            watcher = watcher or asyncio.create_task(close_on_disconnect())

        connection = Connection(self._node, credentials, on_wait=watch)
        try:
            if caller:
                connection.admit(caller)
            connection.receive(frame, answered.set_result)
            return await answered
        finally:
            connection.close()
            if watcher:
                watcher.cancel()

    async def _identify(self, frame: frames.Frame, credentials: Credentials) -> Caller | None:
        """Authenticates the request. Returns None if the first call checks the token itself."""
        node = self._node
        name = frame.requests[0].method if frame.requests[0] else ""
        first = METHODS.get(name)
        optional = first is not None and first.access is Access.OWN
        if credentials.session is None:
            if optional:
                return None
            raise errors.no_session_id()
        if _registers_only(frame):
            credentials = credentials._replace(name=None)
        create = name == "session.register" and node.settings.admin_token is None
        try:
            caller = (await authenticate(node, credentials, create=create)).caller
        except RpcError as error:
            if optional and error.reason == "unauthorized":
                return None
            raise
        if caller.nonce:
            if len(self._logins) >= _LOGINS:
                self._logins.clear()
            self._logins[credentials] = caller
        return caller


def _registers_only(frame: frames.Frame) -> bool:
    """In such a request, the base protocol ignores the name in the headers."""
    return all(request and request.method == "session.register" for request in frame.requests)


def _response(exchange: Exchange) -> tuple[int, bytes]:
    """A batch has the status of an error only if all its calls failed with that status."""
    statuses, responses = exchange.statuses, exchange.responses
    alike = len(statuses) == len(exchange.frame.requests) and len(set(statuses)) == 1
    status = statuses[0] if alike else 200
    if not responses:
        return 204 if status == 200 else status, b""
    return status, frames.array(responses) if exchange.frame.is_batch else responses[0]


def create_app(node: Node) -> ASGIApp:
    """Everything but WebSockets, which the server hands to `Socket`."""

    async def health(request: Request) -> Response:
        if problems := await node.problems():
            return JSONResponse({"ok": False, "failing": problems}, 503)
        return JSONResponse({"ok": True})

    rpc = RpcEndpoint(node)
    routes = Starlette(routes=[Route("/rpc", rpc, methods=["POST"]), Route("/healthz", health)])
    routes.add_route("/metrics", MetricsEndpoint(node).get)
    routes.router.routes += console.ROUTES

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        is_call = scope["path"] == "/rpc" and scope["method"] == "POST"
        await (rpc if is_call else routes)(scope, receive, send)

    return app

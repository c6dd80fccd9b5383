"""The routes."""

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from ..node.node import Node
from . import console
from .http import RpcEndpoint
from .metrics import MetricsEndpoint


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

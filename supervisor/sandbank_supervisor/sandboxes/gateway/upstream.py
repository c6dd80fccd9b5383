"""A port that leads to one fixed HTTP server. Nothing that the sandbox sends can pick another.

The gateway makes the TLS connection and goes through the supervisor's proxy, so the sandbox needs
neither certificates nor proxy settings.
"""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial
from urllib.parse import urlsplit

import h11

from sandbank_agent.transport.route import Route

from .http import CONNECT_TIMEOUT, Client, Refused, http_handler, outgoing_headers, receive_response
from .key import Key
from .ports import Handler, Stream

PLAIN_SCHEMES = {"http": "http", "https": "http", "ws": "ws", "wss": "ws"}
MODEL_TIMEOUT = 900
"""Seconds for which a model's API may send nothing. An answer can take it ten minutes."""


@dataclass(frozen=True)
class Upstream:
    """The server behind a port."""

    authority: str
    tls: bool

    @classmethod
    def of(cls, url: str) -> "Upstream":
        parts = urlsplit(url)
        if parts.scheme not in PLAIN_SCHEMES or not parts.hostname:
            raise ValueError("expected a URL with a host, starting with http, https, ws or wss")
        tls = PLAIN_SCHEMES[parts.scheme] != parts.scheme
        return cls(parts.netloc.rpartition("@")[2], tls)

    @property
    def is_direct(self) -> bool:
        """Whether a sandbox with a network can reach it with no certificate and no proxy."""
        return not (self.tls or self._route().proxy)

    def handler(self, key: Key | None = None) -> Handler:
        """Serves the port. With a `key`, only the requests that the key is for pass."""
        route = self._route()
        return http_handler(
            partial(_forward_with_key, route, key) if key else partial(_forward, route)
        )

    def _route(self) -> Route:
        return Route(f"{'https' if self.tls else 'http'}://{self.authority}")


def url_inside(url: str, port: int) -> str:
    """The form of `url` that goes through the gateway's `port` on the sandbox's loopback."""
    parts = urlsplit(url)
    user, at, _ = parts.netloc.rpartition("@")
    netloc = f"{user}{at}127.0.0.1:{port}"
    return parts._replace(scheme=PLAIN_SCHEMES[parts.scheme], netloc=netloc).geturl()


async def _connect(route: Route) -> Stream:
    return await asyncio.open_connection(
        sock=await asyncio.to_thread(route.dial, CONNECT_TIMEOUT),
        ssl=route.tls,
        server_hostname=route.host if route.tls else None,
    )


async def _forward(route: Route, client: Client, request: h11.Request) -> None:
    # `Host` becomes the server's own name, because reverse proxies route by it.
    headers = outgoing_headers(request, route.headers["Host"])
    server = await client.connect(route, partial(_connect, route))
    await client.forward(
        h11.Request(method=request.method, target=request.target, headers=headers), server
    )


async def _forward_with_key(route: Route, key: Key, client: Client, request: h11.Request) -> None:
    headers = outgoing_headers(request, route.headers["Host"], (b"accept-encoding", b"upgrade"))
    headers = [*key.authorize(request, headers), (b"Accept-Encoding", b"identity")]
    try:
        async with key.meter() as read:
            server = await client.connect(route, partial(_connect, route))
            server.timeout = MODEL_TIMEOUT
            await server.send(h11.Request(method="POST", target=request.target, headers=headers))
            await server.send_body(client.body())
            response = await receive_response(server)

            async def body() -> AsyncIterator[bytes]:
                async for data in server.body():
                    await read(data)
                    yield data

            if b"event-stream" in dict(response.headers).get(b"content-type", b"").lower():
                # A client that hangs up stops the stream, and pays for what has come so far.
                await client.send(response)
                await client.send_body(body())
                return
            # Any other answer is already paid for, so it is read even if the client has gone.
            whole = b"".join([data async for data in body()])
    except PermissionError as error:
        raise Refused(str(error)) from error
    await client.send(response, h11.Data(whole), h11.EndOfMessage())

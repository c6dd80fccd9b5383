"""A port that leads to one fixed HTTP server. Nothing that the sandbox sends can pick another.

The gateway makes the TLS connection and goes through the supervisor's proxy, so the sandbox needs
neither certificates nor proxy settings.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from urllib.parse import unquote, urlsplit

import h11

from sandbank_agent.transport.route import Route

from ...redaction import Redactor
from .http import (
    CONNECT_TIMEOUT,
    Client,
    Headers,
    HttpError,
    Refusal,
    Refused,
    ReportRefusal,
    http_handler,
    outgoing_headers,
    receive_response,
)
from .key import Key
from .ports import Handler, Stream
from .requests import checked_headers

PLAIN_SCHEMES = {"http": "http", "https": "http", "ws": "ws", "wss": "ws"}
MODEL_TIMEOUT = 900
"""Seconds for which a model's API may send nothing. An answer can take it ten minutes."""
MAX_METERED_BODY = 64 << 20
"""Bytes of a request to a model, or of an answer that is no stream. Each is held in memory."""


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

    @property
    def address(self) -> tuple[str, int]:
        route = self._route()
        return route.host, route.port

    def handler(
        self, key: Key | None, requests: Sequence[str] | None, report: ReportRefusal
    ) -> Handler:
        """Serves the port. `Sandbox.reach` describes `key` and `requests`."""
        route = self._route()
        forward = (
            partial(_forward_with_key, route, key) if key else partial(_forward, route, requests)
        )

        async def answer(client: Client, request: h11.Request) -> None:
            try:
                await forward(client, request)
            except Refused as refused:
                await report(Refusal(route.host, route.port, refused.reason))
                raise

        return http_handler(answer)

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


async def _forward(
    route: Route, patterns: Sequence[str] | None, client: Client, request: h11.Request
) -> None:
    host = route.headers["Host"]  # The server's own name, because reverse proxies route by it.
    if patterns is None:
        headers = outgoing_headers(request, host)
    else:
        headers = checked_headers(request, patterns, host)
    server = await client.connect(route, partial(_connect, route))
    await client.forward(
        h11.Request(method=request.method, target=request.target, headers=headers), server
    )


async def _forward_with_key(route: Route, key: Key, client: Client, request: h11.Request) -> None:
    if not key.meter:
        target, headers = key.authorize(request, route.headers["Host"])
        server = await client.connect(route, partial(_connect, route))
        keyed = h11.Request(method=request.method, target=target, headers=headers)
        respond = partial(_respond_without_secret, client, key, request.method, headers)
        await client.forward(keyed, server, respond)
        return

    async with key.meter() as call:
        target, headers = key.authorize(request, route.headers["Host"])
        respond = partial(_respond_without_secret, client, key, request.method, headers)
        path = unquote(target.partition("?")[0])
        body = call.check_request(path, await client.whole_body(MAX_METERED_BODY))
        headers = [*_without_length(headers), (b"Content-Length", b"%d" % len(body))]
        keyed = h11.Request(method=request.method, target=target, headers=headers)
        server = await client.connect(route, partial(_connect, route))
        server.timeout = MODEL_TIMEOUT
        call.mark_sent()
        await server.send(keyed, h11.Data(body), h11.EndOfMessage())
        response = await receive_response(server)
        assert isinstance(response, h11.Response)  # No upgrade was asked for.
        content_type = dict(response.headers).get(b"content-type", b"").lower()
        if response.status_code == HTTPStatus.OK and b"event-stream" in content_type:
            stream = call.read_stream(server.body())
            try:
                await respond(response, stream)
            except OSError:
                # The client may have hung up, but only the stream's end reports hidden reasoning.
                async for _ in stream:
                    pass
                raise
            return
        if (answer := await server.whole_body(MAX_METERED_BODY)) is None:
            message = f"The model's answer has over {MAX_METERED_BODY >> 20} MiB"
            raise HttpError(HTTPStatus.BAD_GATEWAY, message)
        await call.read_response(response.status_code, answer)
    await respond(response, _in_one_piece(answer))


async def _respond_without_secret(
    client: Client,
    key: Key,
    method: bytes,
    sent: Headers,
    response: h11.Response,
    body: AsyncIterator[bytes],
) -> None:
    """Some services repeat the key, as in an error message. The sandbox must not learn it so."""
    redactor = Redactor()
    key.add_to(redactor, sent)

    def hide(data: bytes) -> bytes:
        return redactor.redact_chunk(data, last=True)[0]

    async def redacted() -> AsyncIterator[bytes]:
        held = b""
        async for data in body:
            safe, held = redactor.redact_chunk(held + data)
            yield safe
        yield hide(held)

    headers = response.headers.raw_items()
    if method != b"HEAD":
        headers = _without_length(headers)  # The body's length may change.
    headers = [(name, hide(value)) for name, value in headers]
    head = h11.Response(
        status_code=response.status_code, reason=hide(response.reason), headers=headers
    )
    await client.respond(head, redacted())


def _without_length(headers: Headers) -> Headers:
    return [h for h in headers if h[0].lower() not in (b"content-length", b"transfer-encoding")]


async def _in_one_piece(data: bytes) -> AsyncIterator[bytes]:
    yield data

"""The HTTP proxy through which a sandbox reaches the hosts on its allow-list.

The sandbox has no network and no DNS, so a program that ignores the proxy reaches nothing. HTTPS
passes through CONNECT and stays encrypted from the program to the server.
"""

import asyncio
import os
import re
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http import HTTPStatus
from pathlib import Path
from urllib.parse import urlsplit

import h11

from sandbank_agent import SandbankError
from sandbank_agent.transport.route import Proxy, proxy_for

from .allowlist import AllowList, Entry, as_address, entry_for, normalize_host
from .http import (
    CONNECT_TIMEOUT,
    Client,
    HttpError,
    Refusal,
    Refused,
    ReportRefusal,
    http_handler,
    outgoing_headers,
)
from .ports import Handler, Stream

PROXY_PORT = 31280
"""Fixed, because a sandbox gets its variables before any port can be opened in it."""
CA_BUNDLE = "/tmp/.sandbank/certificates.pem"
CA_VARIABLES = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "PIP_CERT"),
    *("GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS", "NPM_CONFIG_CAFILE"),
)
ADDRESS_TIMEOUT = 4
"""Seconds after which a host's next address is tried."""

_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[\w\s+/=]+-----END CERTIFICATE-----")
# These threads are the proxy's own, so that a slow name server cannot delay calls to the relay.
_threads = ThreadPoolExecutor(32, "sandbank-proxy")


def proxy_variables(allowed: AllowList) -> dict[str, str]:
    """The variables that send a sandbox's programs to the proxy, except for their own loopback."""
    url = f"http://127.0.0.1:{PROXY_PORT}"
    local = ["localhost", "127.0.0.1", "::1", *(host for host, _ in allowed.loopback_servers)]
    variables = {"HTTP_PROXY": url, "HTTPS_PROXY": url, "NO_PROXY": ",".join(dict.fromkeys(local))}
    lower = {name.lower(): value for name, value in variables.items()}
    return {**variables, **lower, "NODE_USE_ENV_PROXY": "1"}


def trusted_certificates() -> bytes:
    """The system's certificate authorities, and those that the supervisor's variables add."""
    system = ssl.get_default_verify_paths()
    named = [os.environ.get(name, "").strip() for name in ("SANDBANK_CA_FILE", *CA_VARIABLES)]
    files = [Path(name).expanduser() for name in (system.openssl_cafile, *named) if name]
    for folder in filter(None, os.environ.get("SSL_CERT_DIR", system.capath or "").split(":")):
        files += sorted(Path(folder).glob("????????.[0-9]"))  # OpenSSL finds them by such names.
    # Only the certificates are copied, because such a file may hold a private key too.
    found: dict[bytes, None] = {}
    for file in dict.fromkeys(files):
        if os.path.isfile(file) and os.access(file, os.R_OK):
            found |= dict.fromkeys(_CERTIFICATE.findall(file.read_bytes()))
    return b"\n".join([*found, b""])


def proxy_handler(allowed: AllowList, report: ReportRefusal) -> Handler:
    async def answer(client: Client, request: h11.Request) -> None:
        host, port = _destination(request)
        try:
            await _pass_on(client, request, allowed, host, port)
        except Refused as refused:
            await report(Refusal(host, port, refused.reason))
            raise

    return http_handler(answer)


async def _pass_on(
    client: Client, request: h11.Request, allowed: AllowList, host: str, port: int
) -> None:
    if reason := allowed.objection(host, port):
        raise Refused(reason)
    is_tunnel = request.method == b"CONNECT"
    try:
        proxy = proxy_for(host, port, secure=is_tunnel and port != 80)
    except SandbankError as error:
        raise HttpError(
            HTTPStatus.BAD_GATEWAY, f"The sandbox's gateway cannot use its proxy: {error}"
        ) from error
    addresses = await _resolve(allowed, host, port, has_proxy=proxy is not None)
    if addresses and all(Entry(address).is_loopback for address in addresses):
        proxy = None  # A proxy would connect to its own loopback.
    if proxy:
        target = str(Entry(host, port)) if is_tunnel else None
        connect = partial(_connect_to_proxy, proxy, target)
    else:
        connect = partial(_connect_to_any, addresses, port)
    server = await client.connect((host, port, is_tunnel), connect)

    if is_tunnel:
        await client.receive()  # The end of the request.
        await client.send(h11.Response(status_code=200, reason="Connected", headers=[]))
        await client.pipe(server)
        return
    authority = str(Entry(host, None if port == 80 else port))
    url = urlsplit(request.target.decode())
    target = (url.path or "/") + (f"?{url.query}" if url.query else "")
    headers = outgoing_headers(
        request, authority.encode(), (b"proxy-authorization", b"proxy-connection")
    )
    if proxy:
        target = f"http://{authority}{target}"
        headers += [(name.encode(), value) for name, value in proxy.headers.items()]
    await client.forward(h11.Request(method=request.method, target=target, headers=headers), server)


def _destination(request: h11.Request) -> tuple[str, int]:
    target, is_tunnel = request.target.decode(), request.method == b"CONNECT"
    try:
        url = urlsplit(f"//{target}" if is_tunnel else target)
        host, port = normalize_host(url.hostname or ""), url.port or (443 if is_tunnel else 80)
        if host and (is_tunnel or url.scheme == "http"):
            return host, port
    except ValueError:
        pass
    message = "The sandbox's gateway is a proxy: it expects CONNECT HOST:PORT, or an http:// URL"
    raise HttpError(HTTPStatus.BAD_REQUEST, message)


async def _resolve(allowed: AllowList, host: str, port: int, *, has_proxy: bool) -> list[str]:
    """The addresses of `host` that may be used. The name is not looked up a second time."""
    if as_address(host):
        return [host]
    look_up = partial(socket.getaddrinfo, host, port, type=socket.SOCK_STREAM)
    try:
        async with asyncio.timeout(CONNECT_TIMEOUT):
            answers = await asyncio.get_running_loop().run_in_executor(_threads, look_up)
    except OSError as error:
        if has_proxy:
            return []  # In many companies, only the proxy can resolve outside names.
        message = f"The sandbox's gateway could not resolve {host}: {error!r}"
        raise HttpError(HTTPStatus.BAD_GATEWAY, message) from error
    addresses = list(dict.fromkeys(str(normalize_host(str(each[4][0]))) for each in answers))
    usable = [address for address in addresses if allowed.allows_resolved(address, port)]
    # A proxy picks among the addresses by itself, so then every one of them must be allowed.
    if not usable or (has_proxy and usable != addresses):
        address = next(address for address in addresses if address not in usable)
        raise Refused(
            f"{host} resolves to {address}, which is not a public address. "
            f'To allow it, add "{entry_for(address, port)}" to `network` too'
        )
    return usable


async def _connect_to_any(addresses: list[str], port: int) -> Stream:
    for address in addresses[:-1]:
        try:
            return await asyncio.wait_for(asyncio.open_connection(address, port), ADDRESS_TIMEOUT)
        except OSError:
            continue
    return await asyncio.open_connection(addresses[-1], port)


async def _connect_to_proxy(proxy: Proxy, tunnel_to: str | None) -> Stream:
    def dial() -> socket.socket:
        with socket.create_connection((proxy.host, proxy.port), CONNECT_TIMEOUT) as connection:
            if tunnel_to:
                proxy.tunnel(connection, tunnel_to)
            return connection.dup()

    connection = await asyncio.get_running_loop().run_in_executor(_threads, dial)
    return await asyncio.open_connection(sock=connection)

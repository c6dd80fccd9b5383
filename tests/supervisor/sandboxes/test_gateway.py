"""Reaching one server from a sandbox, on the providers of this machine."""

import asyncio
import socket

import pytest
from websockets.asyncio.server import serve

from support.programs import require

only_bubblewrap = pytest.mark.parametrize("provider", ["bubblewrap"], indirect=True)

ECHO_CLIENT = """
import os, sys
from websockets.sync.client import connect
with connect(sys.argv[1], max_size=None) as ws:
    ws.send(data := os.urandom(3_000_000))
    print(ws.recv() == data)
"""


@pytest.fixture
async def port():
    """A server that echoes over WebSocket, and answers plain HTTP with the path asked for."""

    async def echo(ws):
        await ws.send(await ws.recv())

    def answer(connection, request):
        return None if "Upgrade" in request.headers else connection.respond(200, request.path)

    async with serve(echo, "127.0.0.1", 0, process_request=answer, max_size=None) as server:
        yield server.sockets[0].getsockname()[1]


async def test_curl_and_websocket_get_through(sandbox, port):
    require("curl")
    url = await sandbox.reach(f"http://127.0.0.1:{port}/rpc")
    assert (await sandbox.exec(f"curl -sS {url}")).stdout == "/rpc"
    ws_url = await sandbox.reach(f"ws://127.0.0.1:{port}")
    assert url == ws_url.replace("ws", "http") + "/rpc"
    process = await sandbox.start(["python3", "-c", ECHO_CLIENT, ws_url], merge_stderr=True)
    assert await process.stdout.read() == b"True\n"


async def test_it_serves_while_the_callers_loop_is_blocked(sandbox):
    require("curl")
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(30)
        url = await sandbox.reach(f"http://127.0.0.1:{server.getsockname()[1]}")
        await sandbox.start(["curl", "-s", url])
        with server.accept()[0] as connection:
            assert connection.recv(4) == b"GET "


async def test_the_server_sees_a_caller_die(sandbox):
    require("curl")
    callers = asyncio.Queue()
    async with await asyncio.start_server(lambda *ends: callers.put(ends), "127.0.0.1") as server:
        url = await sandbox.reach(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        process = await sandbox.start(["curl", "-s", url])
        reader, writer = await callers.get()
        await reader.readuntil(b"\r\n\r\n")
        await process.kill()
        assert await reader.read() == b""
        writer.close()


@only_bubblewrap
async def test_the_network_is_off_unless_asked_for(provider, sandbox, port):
    require("curl")
    direct = f"curl -sS http://127.0.0.1:{port}/direct"
    await sandbox.reach(f"http://127.0.0.1:{port}")
    assert (await sandbox.exec(direct)).exit_code == 7
    assert (await (await provider.create(network=True)).exec(direct)).stdout == "/direct"


@only_bubblewrap
async def test_it_leads_to_one_address_and_says_when_that_is_down(sandbox, port):
    require("curl")
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        url = await sandbox.reach(f"http://127.0.0.1:{silent.getsockname()[1]}")
        result = await sandbox.exec(f"curl -si --proxy {url} http://127.0.0.1:{port}/other")
    assert result.stdout.startswith("HTTP/1.1 502")


@only_bubblewrap
async def test_each_request_gets_the_servers_name_and_bodies_stay_as_they_are(sandbox):
    def requests(host, closing=""):
        body = "x\r\nHost: text\r\n\r\n"
        return (
            f"POST / HTTP/1.1\r\nhost: {host}\r\nContent-Length: {len(body)}\r\n\r\n{body}"
            f"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\nHost: {host}\r\n{closing}\r\n"
            f"{len(body):x}\r\n{body}\r\n0\r\n\r\n"
        )

    callers = asyncio.Queue()
    async with await asyncio.start_server(lambda *ends: callers.put(ends), "127.0.0.1") as server:
        host = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        port = (await sandbox.reach(f"http://{host}")).rpartition(":")[2]
        send = (
            f"import socket; socket.create_connection(('127.0.0.1', {port}))"
            f".sendall({requests('inside').encode()})"
        )
        await sandbox.start(["python3", "-c", send])
        reader, writer = await callers.get()
        assert (await reader.read()).decode() == requests(host, "Connection: close\r\n")
        writer.close()


async def test_a_url_needs_a_scheme(sandbox):
    with pytest.raises(ValueError, match="starting with http"):
        await sandbox.reach("127.0.0.1:4000")

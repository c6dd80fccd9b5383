"""Reaching one server from a sandbox, on the providers of this machine."""

import asyncio
import base64
import re
import socket

import pytest
from websockets.asyncio.server import serve

from sandbank_supervisor.sandboxes import ProviderError
from sandbank_supervisor.sandboxes.gateway import Key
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


@only_bubblewrap
async def test_each_list_of_requests_gets_a_port_of_its_own(sandbox, port):
    require("curl")
    lists = [None, ["GET /docs/**"], ["POST /docs/**"], []]
    urls = [await sandbox.reach(f"http://127.0.0.1:{port}/docs/a", requests=each) for each in lists]
    outputs = " ".join(f"-o /dev/null {url}" for url in urls)
    statuses = await sandbox.exec(f"curl -s -w '%{{http_code}} ' {outputs}")
    assert statuses.stdout.split() == ["200", "200", "403", "403"]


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
    def requests(host):
        body = "x\r\nHost: text\r\n\r\n"
        head = f"POST / HTTP/1.1\r\nHost: {host}\r\n"
        return [
            f"{head}Content-Length: {len(body)}\r\n\r\n{body}",
            f"{head}Transfer-Encoding: chunked\r\n\r\n{len(body):x}\r\n{body}\r\n0\r\n\r\n",
        ]

    callers = asyncio.Queue()
    async with await asyncio.start_server(lambda *ends: callers.put(ends), "127.0.0.1") as server:
        host = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        port = (await sandbox.reach(f"http://{host}")).rpartition(":")[2]
        _, client = await sandbox.connect(int(port))
        client.write("".join(requests("inside")).encode())
        reader, writer = await callers.get()
        for request in requests(host):
            assert (await reader.readexactly(len(request))).decode() == request
            writer.write(b"HTTP/1.1 204 No Content\r\n\r\n")
        writer.close()
        client.close()


@only_bubblewrap
async def test_a_login_that_the_server_repeats_is_hidden_in_every_part_of_the_response(sandbox):
    require("curl")
    logins = []

    async def repeat(reader, writer):
        logins.append(login := re.search(rb"Basic (\S+)", await reader.readuntil(b"\r\n\r\n"))[1])
        writer.write(b"HTTP/1.0 401 %s\r\nX-Got: %s\r\n\r\n%s" % (login, login, login.rstrip(b"=")))
        writer.close()

    key = Key("made-up-key")
    async with await asyncio.start_server(repeat, "127.0.0.1") as server:
        url = await sandbox.reach(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", key)
        response = (await sandbox.exec(f"curl -si -u me:{key.substitute} {url}")).stdout
    assert logins == [base64.b64encode(b"me:made-up-key")]
    assert response.count("[secret]") == 3


@only_bubblewrap
async def test_a_port_can_lead_into_another_sandbox(provider, sandbox):
    require("curl")
    other = await provider.create()
    await other.write_file("page", "from the other")
    server = await other.start(["python3", "-um", "http.server", "-b", "127.0.0.1", "8000"])
    await server.stdout.readline()
    await sandbox.open_port(5000, lambda: other.connect(8000))
    assert (await sandbox.exec("curl -sS 127.0.0.1:5000/page")).stdout == "from the other"
    with pytest.raises(ProviderError, match="cannot listen at port 5000: Address already in use"):
        await sandbox.open_port(5000, lambda: other.connect(8000))


async def test_a_url_needs_a_scheme(sandbox):
    with pytest.raises(ValueError, match="starting with http"):
        await sandbox.reach("127.0.0.1:4000")

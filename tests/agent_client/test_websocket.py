"""The client's WebSocket against a peer that the test plays, one step at a time."""

import select
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from websockets.server import ServerProtocol

from sandbank_agent.transport.config import Config
from sandbank_agent.transport.core import Call, Exchange
from sandbank_agent.transport.websocket import MAX_SILENCES, WebSocket
from sandbank_relay.web.framing import text_frame


def answer(id):
    return text_frame(b'{"jsonrpc":"2.0","id":%d,"result":{}}' % id)


@pytest.fixture
def link():
    """An open WebSocket, and the server's end of it."""
    server = ServerProtocol()

    def next_event():
        while not (events := server.events_received()):
            server.receive_data(peer.recv(65536))
        return events[0]

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        config = Config(f"http://127.0.0.1:{listener.getsockname()[1]}")
        opening = pool.submit(WebSocket, config)
        with listener.accept()[0] as peer:
            server.send_response(server.accept(next_event()))
            peer.sendall(b"".join(server.data_to_send()))
            peer.sendall(answer(config.loads(next_event().data.decode())["id"]))
            ws = opening.result()
            with ws.sock:
                yield ws, peer


def under_way(ws, since, **params):
    exchange = Exchange([Call("message.recv", params, since)], since)
    ws.send(exchange)
    return exchange


def read(ws):
    select.select([ws.sock], [], [])
    return ws.read()


def test_a_broken_frame_leaves_no_call_without_an_outcome(link):
    ws, peer = link
    exchange = under_way(ws, time.monotonic())
    peer.sendall(answer(exchange.first.id) + text_frame(b"<html>"))
    with pytest.raises(ConnectionError, match="not JSON"):
        read(ws)
    assert list(ws.exchanges.values()) == [exchange]


def test_a_long_answer_may_take_its_time_but_pongs_are_no_answer(link):
    ws, peer = link
    long_ago = time.monotonic() - MAX_SILENCES * Config("http://relay").silence - 1
    under_way(ws, long_ago)
    ws._last_progress = long_ago
    peer.sendall(b"\x8a\x00")
    read(ws)
    with pytest.raises(TimeoutError):
        ws.check(time.monotonic())
    peer.sendall(answer(1)[:10])
    read(ws)
    ws.check(time.monotonic())


def test_a_long_wait_is_not_taken_for_silence_but_an_unanswered_ping_is(link):
    ws, _ = link
    began = time.monotonic()
    under_way(ws, began, wait=300_000)
    ws.check(began + 200)
    with pytest.raises(TimeoutError):
        ws.check(began + 210)

"""The client against a scripted server that shares no code with the relay."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from jsonrpcserver import Error, Success, dispatch
from websockets.sync.server import serve

import sandbank_agent
from sandbank_agent import Client, connect, errors


@pytest.fixture
def server(transport):
    methods = {"session.ping": lambda: Success({"ok": True}), "session.auth": lambda **_: Success()}
    requests = []

    def answer(text):
        requests.append(json.loads(text))
        return dispatch(text, methods)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = answer(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    def talk(socket):
        for frame in socket:
            reply = answer(frame)
            assert socket.ping().wait(20)
            socket.send([reply[:9], reply[9:]])  # in fragments, as a proxy might

    with (
        ThreadPoolExecutor() as pool,
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http,
        serve(talk, "127.0.0.1", 0) as ws,
    ):
        pool.submit(http.serve_forever, 0.01)
        pool.submit(ws.serve_forever)
        options = {
            "url": f"http://127.0.0.1:{http.server_port}",
            "ws_url": f"ws://127.0.0.1:{ws.socket.getsockname()[1]}",
            "transport": transport,
        }
        yield SimpleNamespace(methods=methods, requests=requests, options=options)
        http.shutdown()
        ws.shutdown()


def test_a_message_goes_round(server, transport):
    inbox, acked = [], []

    def send(to, type, payload, priority, **_):
        fields = {"to": to, "type": type, "payload": payload, "priority": priority}
        inbox.append({"id": "m1", "from": "me", "timestamp": "", "attempt": 1, **fields})
        return Success({"ok": True, "id": "m1"})

    server.methods["message.send"] = send
    server.methods["message.recv"] = lambda **_: Success({"messages": inbox})
    server.methods["message.ack"] = lambda ids: Success(acked.extend(ids))
    with Client(**server.options) as agent:
        assert agent.send("me", "note", {"é": [1, None]}) == "m1"
        assert [m.payload for m in agent.recv(wait=1)] == [{"é": [1, None]}]
        assert agent.transport == transport
    assert acked == ["m1"]


@pytest.mark.parametrize("transport", ["auto"])
def test_a_socket_that_opens_but_carries_nothing_is_passed_over(server):
    with serve(lambda socket: socket.recv(), "127.0.0.1", 0) as mute, ThreadPoolExecutor() as pool:
        pool.submit(mute.serve_forever)
        server.options["ws_url"] = f"ws://127.0.0.1:{mute.socket.getsockname()[1]}"
        try:
            with Client(**server.options) as agent:
                assert (agent.call("session.ping"), agent.transport) == ({"ok": True}, "http")
        finally:
            mute.shutdown()


async def test_calls_made_together_share_requests_and_keep_their_order(server):
    seen = []
    server.methods["note"] = lambda n: Success(seen.append(n) or n)
    async with connect(**server.options) as agent:
        results = await asyncio.gather(*(agent.call("note", n=n) for n in range(100)))
    assert results == seen == list(range(100))
    assert len(server.requests) < 50


async def test_a_cancelled_call_that_was_not_sent_never_is(server):
    entered, release, seen = threading.Event(), threading.Event(), []
    server.methods["slow"] = lambda: Success(entered.set() or release.wait(20))
    server.methods["note"] = lambda n: Success(seen.append(n))
    async with connect(**server.options) as agent:
        slow = asyncio.create_task(agent.call("slow"))
        await asyncio.to_thread(entered.wait)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(agent.call("note", n=1), 0.01)
        release.set()
        await slow
        await agent.call("note", n=2)
    assert seen == [2]


def test_each_reason_has_its_class(server):
    server.methods["fail"] = lambda reason: Error(-32000, "no", {"reason": reason})
    kinds = {kind.reason: kind for kind in errors.RelayError.__subclasses__() if kind.reason}
    with Client(**server.options, retry_for=0) as agent:
        for reason, kind in {**kinds, "brand_new": errors.RelayError}.items():
            with pytest.raises(errors.RelayError) as raised:
                agent.call("fail", reason=reason)
            assert (type(raised.value), raised.value.reason) == (kind, reason)
            assert kind.__name__ in sandbank_agent.__all__
        with pytest.raises(errors.MethodNotFound):
            agent.call("nothing")
        with pytest.raises(errors.InvalidParams):
            agent.call("fail", wrong=1)


def test_unavailable_is_retried_under_one_key(server):
    keys = []

    def send(idempotencyKey, **_):
        keys.append(idempotencyKey)
        full = Error(-32000, "disk full", {"reason": "unavailable"})
        return full if len(keys) < 3 else Success({"id": "m1"})

    server.methods["message.send"] = send
    with Client(**server.options) as agent:
        agent.send("a", "b")
        agent.send("a", "b")
    assert keys[0] == keys[1] == keys[2] != keys[3]


def test_watch_works_out_the_deletions_that_the_server_forgot(server):
    def change(key, version):
        return {"key": key, "value": 0, "version": version, "changedBy": "x", "deleted": False}

    pages = {
        0: {"changes": [change("a", 1), change("b", 2)], "cursor": 2},
        2: {"changes": [change("b", 2), change("c", 9)], "cursor": 9, "reset": True},
    }
    server.methods["context.changes"] = lambda after, **_: Success(pages[after])
    server.methods["context.keys"] = lambda: Success({"keys": ["b", "c"]})
    with Client(**server.options) as agent:
        changes = agent.context.watch()
        seen = [(c.key, c.deleted) for c in (next(changes) for _ in range(4))]
    assert seen == [("a", False), ("b", False), ("a", True), ("c", False)]


def test_an_answer_of_the_wrong_shape_is_an_error_and_not_a_hang(server):
    server.methods["message.recv"] = lambda **_: Success({"messages": [{"type": "no id"}]})
    server.methods["odd"] = lambda: Error(-32000, "no", {"reason": ["a list"]})
    with Client(**server.options) as agent:
        with pytest.raises(errors.ProtocolError, match=r"message\.recv"):
            agent.recv(wait=1)
        with pytest.raises(errors.RelayError, match="no"):
            agent.call("odd")
        assert agent.call("session.ping") == {"ok": True}


@pytest.mark.parametrize("method", ["job.add", "job.claim"])
def test_every_call_that_a_retry_could_repeat_has_a_key(server, method):
    server.methods[method] = lambda idempotencyKey: Success(idempotencyKey)
    with Client(**server.options) as agent:
        assert agent.call(method) != agent.call(method)

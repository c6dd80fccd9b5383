"""The client against a relay that has only the base protocol, as Sandbank's TypeScript relay does.

The stand-in has that relay's limits: no batches, ids, versions or leases; a prefix and a wait of
the orchestrator are ignored; and a poll that has hung up still takes the next message. To run the
tests against the real one instead, start it and set BASE_RELAY_URL.
"""

import asyncio
import json
import os
import secrets
import subprocess
import sys
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from sandbank_agent import Client, MethodNotFound, Unauthorized, connect
from support.relay import clean_environment, until

TOKEN = "made-up-session-token"


class Session:
    def __init__(self):
        self.inboxes, self.context = {"orchestrator": []}, {}
        self.arrival = threading.Condition()

    def answer(self, caller, method, params):
        """The result, or None for an unknown method."""
        match method:
            case "session.register":
                self.inboxes[params["name"]] = []
            case "message.send":
                self.deliver(caller, params, [params["to"]])
            case "message.broadcast":
                self.deliver(caller, params, self.inboxes.keys() - {caller})
            case "message.recv":
                inbox, limit = self.inboxes[caller], params.get("limit", 100)
                if caller != "orchestrator":
                    self.arrival.wait_for(lambda: inbox, params.get("wait", 0) / 1000)
                taken, inbox[:] = inbox[:limit], inbox[limit:]
                return {"messages": taken}
            case "context.get":
                return {"value": self.context.get(params["key"])}
            case "context.set":
                self.context[params["key"]] = params.get("value")
            case "context.delete":
                self.context.pop(params["key"], None)
            case "context.keys":
                return {"keys": list(self.context)}
            case "sandbox.complete":
                pass
            case _:
                return None
        return {"ok": True}

    def deliver(self, caller, params, recipients):
        message = {key: params.get(key) for key in ("to", "type", "payload", "priority")}
        for name in recipients:
            inbox = self.inboxes.get(name, self.inboxes["orchestrator"])
            inbox.append({"from": caller, "timestamp": "2026-01-01T00:00:00.000Z", **message})
        self.arrival.notify_all()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        # That relay decodes each chunk by itself, which damages a character that lies across two.
        pieces = (body[at : at + 2**16] for at in range(0, len(body), 2**16))
        request = json.loads("".join(piece.decode(errors="replace") for piece in pieces))
        request = request if isinstance(request, dict) else {}
        session, method = self.server.sessions[self.headers["X-Session-Id"]], request.get("method")
        caller = self.headers.get("X-Sandbox-Name", "orchestrator")
        status, reply = 403, {"error": {"code": -32600, "message": "Invalid token"}}
        if self.headers["X-Auth-Token"] == TOKEN:
            with session.arrival:
                status, result = 200, session.answer(caller, method, request.get("params"))
            unknown = {"error": {"code": -32601, "message": f"Method not found: {method}"}}
            reply = {"result": result} if result else unknown
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps({"jsonrpc": "2.0", "id": request.get("id"), **reply}).encode())

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    unanswered = set()  # noqa: RUF012

    def verify_request(self, request, address):
        self.unanswered.add(request)
        return True

    def close_request(self, request):
        super().close_request(request)
        self.unanswered.remove(request)


@pytest.fixture(scope="module")
def url():
    with Server(("127.0.0.1", 0), Handler) as server:
        server.sessions = defaultdict(Session)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield os.environ.get("BASE_RELAY_URL") or f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def where(url):
    return {"url": url, "session_id": secrets.token_hex(6), "token": TOKEN}


@pytest.fixture(autouse=True)
def boss(where):
    with Client(**where) as boss:
        for name in ("ann", "bob"):
            boss.call("session.register", name=name, sandboxId=name)
        yield boss


@pytest.mark.parametrize("transport", ["auto", "http"])
async def test_the_base_methods_work(where, boss, transport):
    async with connect(**where, name="ann", transport=transport) as ann:
        await asyncio.gather(*(ann.send("bob", "count", n) for n in range(3)))
        assert await ann.broadcast("news", "€" * 100_000) == []
        for key in ("b/2", "a", "b/1", "b/gone"):
            await ann.context.set(key, 0)
        await ann.context.delete("b/gone")
        assert await ann.context.keys("b/") == ["b/1", "b/2"]
        assert (await ann.context.get("a", "none"), await ann.context.get("c", "none")) == (
            0,
            "none",
        )
        await ann.complete("success", "Sent")
    with Client(**where, name="bob", transport=transport) as bob:
        assert [(m.sender, m.payload) for m in bob.recv(limit=3)] == [("ann", n) for n in range(3)]
        assert next(bob.messages()).payload == "€" * 100_000
    assert [message.type for message in boss.recv(wait=5)] == ["news"]


def test_a_client_takes_no_mail_that_it_does_not_hand_out(where, boss):
    with Client(**where, name="bob") as bob:
        boss.send("bob", "first")
        boss.send("bob", "second")
        assert next(bob.messages(prefetch=10)).type == "first"
    with Client(**where, name="bob") as bob:
        assert [message.type for message in bob.recv()] == ["second"]


async def test_a_wait_that_was_given_up_takes_no_mail(where, boss, monkeypatch):
    monkeypatch.setattr("sandbank_agent.waiting.POLL", 300)
    async with connect(**where, name="bob") as bob:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(bob.messages()), 0.3)
    boss.context.keys()  # The server has now accepted every earlier request.
    until(lambda: not Server.unanswered)  # A long poll would stay unanswered.
    boss.send("bob", "later")
    with Client(**where, name="bob") as bob:
        assert [message.type for message in bob.recv()] == ["later"]


def test_the_orchestrator_can_wait_for_mail(where, boss):
    with Client(**where, name="ann") as ann:
        sending = threading.Timer(0.2, ann.send, ["orchestrator", "done"])
        sending.start()
        assert [message.type for message in boss.recv(wait=20)] == ["done"]
        sending.join()


def test_a_failed_message_comes_again_within_the_client(where, boss, caplog):
    seen = []

    def handler(message):
        seen.append((message.type, message.attempt))
        if message.type == "poison":
            raise ValueError
        bob.complete()

    boss.send("bob", "poison")
    boss.send("bob", "stop")
    with Client(**where, name="bob") as bob:
        bob.handle(handler)
    assert seen == [*(("poison", n) for n in range(1, 11)), ("stop", 1)]
    assert "'poison' message from 'orchestrator' is lost" in caplog.text


@pytest.mark.parametrize(
    ("call", "lack"),
    [
        (lambda ann: ann.ask("bob", "question"), "questions"),
        (lambda ann: ann.task("work"), "questions"),
        (lambda ann: ann.send("bob", "note", ttl=5), "ttl"),
        (lambda ann: ann.context.update("key", str), "versions"),
        (lambda ann: ann.complete(result=1), "results"),
        (lambda ann: ann.lock("src").__enter__(), "lock.acquire"),
        (lambda ann: next(ann.jobs()), "job.claim"),
        (lambda ann: ann.agents(), "session.agents"),
    ],
)
def test_other_calls_say_what_the_relay_lacks_and_change_nothing(where, boss, call, lack):
    with Client(**where, name="ann") as ann, Client(**where, name="bob") as bob:
        with pytest.raises(MethodNotFound, match=f"only the base protocol.*{lack}"):
            call(ann)
        assert (bob.recv(), boss.recv(), ann.context.keys()) == ([], [], [])


def test_mistakes_in_connecting_are_explained(where):
    with pytest.raises(Unauthorized), Client(**{**where, "token": "wrong"}) as stranger:
        stranger.send("bob", "note")
    with (
        pytest.raises(MethodNotFound, match="http"),
        Client(**where, transport="websocket") as boss,
    ):
        boss.send("bob", "note")


def test_the_command_line_works(where):
    env = clean_environment(
        SANDBANK_RELAY_URL=where["url"],
        SANDBANK_SESSION_ID=where["session_id"],
        SANDBANK_AUTH_TOKEN=TOKEN,
        SANDBANK_SANDBOX_NAME="ann",
    )

    def run(*words):
        return subprocess.check_output([sys.executable, "-m", "sandbank_agent", *words], env=env)

    assert run("send", "ann", "note", "hello") == b"OK\n"
    assert run("recv", "--wait", "5", "--raw") == b"hello\n"
    assert run("complete") == b"OK\n"

"""The protocol as it is on the wire, without our client's retries and defaults."""

import http.client
import json
import secrets
import socket
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from .relay import until

ADMIN, VIEWER = "admin-token-of-the-tests", "viewer-token-of-the-tests"
TOKENS = {"SANDBANK_ADMIN_TOKEN": ADMIN, "SANDBANK_VIEWER_TOKEN": VIEWER}
OK = {"ok": True}
PATIENCE = 20  # seconds; a wait of LONG that is not woken outlasts it, and fails its test
LONG = 60_000


class Refused(Exception):
    def __init__(self, error, status=None):
        super().__init__(error)
        self.code, self.message, self.status = error["code"], error["message"], status
        self.data = error.get("data", {})


def refusal(call, *arguments, **params):
    """The error that this call must end in."""
    with pytest.raises(Refused) as caught:
        call(*arguments, **params)
    return caught.value


def reason(call, *arguments, **params):
    return refusal(call, *arguments, **params).data["reason"]


def succeeds(call, *arguments, **params):
    """The result of a call that is repeated, as a client does, for as long as it is unavailable."""

    def attempt():
        try:
            return [call(*arguments, **params)]
        except Refused as refusal:
            assert refusal.data["reason"] == "unavailable"

    return until(attempt, 90)[0]  # A failover can take long on a busy machine.


def request(method, id=1, /, **params):
    return {"jsonrpc": "2.0", "id": id, "method": method, "params": params}


def result_of(response, status=None):
    if "error" in response:
        raise Refused(response["error"], status)
    return response["result"]


def payloads(messages):
    return [message["payload"] for message in messages]


class Calls:
    def send(self, to, payload=None, **params):
        return self("message.send", to=to, type="note", payload=payload, **params)

    def recv(self, **params):
        return self("message.recv", **params)["messages"]


class Caller(Calls):
    """Calling it makes one HTTP request."""

    def __init__(self, relay, session=None, token=None, name=None):
        self.relay, self.session, self.token, self.name = relay, session, token, name
        headers = {"X-Session-Id": session, "X-Auth-Token": token, "X-Sandbox-Name": name}
        self.headers = {key: value for key, value in headers.items() if value}

    def __call__(self, method, /, **params):
        status, body = self.post(request(method, **params))
        return result_of(json.loads(body), status)

    def post(self, body, **headers):
        """The status and body of the response."""
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        with closing(self.connection()) as connection:
            connection.request("POST", "/rpc", body, self.headers | headers)
            response = connection.getresponse()
            return response.status, response.read()

    def connection(self):
        return http.client.HTTPConnection("127.0.0.1", self.relay.port, timeout=PATIENCE)

    def batch(self, requests):
        """The results, in the order of the requests."""
        numbered = [item | {"id": id} for id, item in enumerate(requests)]
        responses = json.loads(self.post(numbered)[1])
        return [result_of(item) for item in sorted(responses, key=lambda item: item["id"])]

    @contextmanager
    def waiting(self, method, /, **params):
        """A future for the result of a long poll that is known to have begun waiting."""
        key = secrets.token_hex(8)
        calls = [request(method, wait=LONG, **params), request("context.set", key=key)]
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(lambda: self.batch(calls)[0])
            until(lambda: self("context.get", key=key)["version"])
            yield future

    @contextmanager
    def socket(self, **auth):
        with open_socket(self.relay) as opened:
            identity = {"sessionId": self.session, "token": self.token, "sandboxName": self.name}
            opened("session.auth", **identity, **auth)
            yield opened


class Socket(Calls):
    """Calling it makes one call. Until something is asked of it, it all but stops reading."""

    def __init__(self, websocket):
        self.websocket = websocket
        self.notifications = deque()
        self._responses = {}

    def __call__(self, method, /, **params):
        return self.finish(self.begin(method, **params))

    def begin(self, method, /, **params):
        id = secrets.token_hex(8)
        self.websocket.send(json.dumps(request(method, id, **params)))
        return id

    def finish(self, id):
        while id not in self._responses:
            self._read()
        return result_of(self._responses.pop(id))

    def notified(self, method="message"):
        """The parameters of the next notification, which must be of this method."""
        while not self.notifications:
            self._read()
        notification = self.notifications.popleft()
        assert notification["method"] == method
        return notification["params"]

    def close_code(self):
        try:
            while True:
                self._read()
        except ConnectionClosed as closed:
            return closed.rcvd and closed.rcvd.code

    def _read(self):
        frame = json.loads(self.websocket.recv(PATIENCE))
        for item in frame if isinstance(frame, list) else [frame]:
            if "method" in item:
                self.notifications.append(item)
            else:
                self._responses[item["id"]] = item


@contextmanager
def open_socket(relay, headers=None):
    sock = socket.create_connection(("127.0.0.1", relay.port))
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 256 * 1024)
    options = {"max_size": None, "max_queue": 2, "ping_interval": None, "close_timeout": 0.2}
    with connect(relay.ws_url, sock=sock, additional_headers=headers, **options) as websocket:
        yield Socket(websocket)


class Team:
    """A fresh session: `boss` is its orchestrator, and each name an attribute."""

    def __init__(self, relay, *names):
        self.relay, self.id = relay, secrets.token_hex(8)
        self.admin, self.viewer = Caller(relay, self.id, ADMIN), Caller(relay, self.id, VIEWER)
        self.boss = Caller(relay, self.id, self.admin("session.create")["token"])
        for name in names:
            setattr(self, name, self.add(name))

    def add(self, name, **params):
        token = secrets.token_hex(16)
        self.boss("session.register", name=name, sandboxId="box", token=token, **params)
        return Caller(self.relay, self.id, token)

    def agent(self, name):
        [row] = [row for row in self.boss("session.agents")["agents"] if row["name"] == name]
        return row

    def letters(self, **params):
        return self.admin("message.dead", **params)["letters"]

"""What client.py, scale.py and steady.py share: a fresh relay, its sessions and its meters."""

import json
import os
import signal
import socket
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from compare import TOKEN, Server
from sandbank_agent import Client

MIB = 1024 * 1024
_WHOLE_TEXT, _PING = b"\x81", 0x89  # the first byte of a frame

os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin"
signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # so scratch folders go


def new_session(relay: Server, session: str, agents: Iterable[str]) -> dict[str, Any]:
    """Creates one, and gives the arguments with which a client joins it."""
    where: dict[str, Any] = {"url": f"http://127.0.0.1:{relay.port}", "session_id": session}
    with Client(**where, token=TOKEN) as orchestrator:
        orchestrator.call("session.create", token=TOKEN)
        for name in agents:
            orchestrator.call("session.register", name=name, sandboxId=name)
    return {**where, "token": TOKEN}


def cpu_seconds(server: Server) -> float:
    """Of all its threads, to the nanosecond."""
    threads = Path(f"/proc/{server.group}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def memory_mib(server: Server, peak: bool = False) -> float:
    status = Path(f"/proc/{server.group}/status").read_text()
    return int(status.partition("VmHWM:" if peak else "VmRSS:")[2].split()[0]) / 1024


def disk_mib(relay: Server) -> float:
    files = Path(relay.env["SANDBANK_HOME"]).glob("relay.db*")
    return sum(file.stat().st_size for file in files) / MIB


def request(method: str, id: int | None = 1, **params: object) -> bytes:
    """Without an `id` it gets no answer."""
    call = {"jsonrpc": "2.0", "method": method, "params": params}
    return json.dumps(call if id is None else {**call, "id": id}).encode()


def batch(requests: list[bytes]) -> bytes:
    return b"[%b]" % b",".join(requests)


class Line:
    """A blocking WebSocket, light enough for one process to hold 10,000."""

    def __init__(self, relay: Server, session: str, name: str | None = None) -> None:
        self.socket = socket.create_connection(("127.0.0.1", relay.port), timeout=60)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._input = self.socket.makefile("rb")
        self.socket.sendall(
            b"GET /rpc HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
            b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
        )
        while self._input.readline().strip():
            pass
        self.call("session.auth", sessionId=session, token=TOKEN, sandboxName=name, push=False)

    @staticmethod
    def framed(data: bytes) -> bytes:
        """Masked with zeros, which leaves the data as it is."""
        if len(data) < 126:
            length = bytes([0x80 | len(data)])
        elif len(data) < 2**16:
            length = b"\xfe" + len(data).to_bytes(2)
        else:
            length = b"\xff" + len(data).to_bytes(8)
        return _WHOLE_TEXT + length + bytes(4) + data

    def send(self, data: bytes) -> None:
        self.socket.sendall(self.framed(data))

    def pong(self) -> None:
        """Shows that it lives. The relay drops a socket that is silent for 40 s."""
        self.socket.sendall(b"\x8a\x80" + bytes(4))

    def read(self) -> Any:
        first, length = self._input.read(2)
        if length >= 126:
            length = int.from_bytes(self._input.read(2 if length == 126 else 8))
        data = self._input.read(length)
        return self.read() if first == _PING else json.loads(data)

    def ask(self, data: bytes) -> Any:
        """Sends a request or a batch, and ends the program unless all of it succeeds."""
        self.send(data)
        answer = self.read()
        for response in answer if isinstance(answer, list) else [answer]:
            if "result" not in response:
                sys.exit(f"the relay answered {response}")
        return answer

    def call(self, method: str, **params: Any) -> Any:
        return self.ask(request(method, **params))["result"]

"""A loopback TCP proxy that misbehaves on request."""

import socket
import threading
from collections import deque
from contextlib import suppress
from urllib.parse import urlsplit


class FaultProxy:
    """Stands before servers, which take turns. Use it as a context manager, and call `self.url`."""

    def __init__(self, *urls):
        self._targets = deque(("127.0.0.1", urlsplit(url).port) for url in urls)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        #: While set, every HTTP request gets this status and a page of HTML.
        self.status = None
        self.refuse_upgrades = False
        #: How many requests and answers were turned away or swallowed.
        self.faults = 0
        self._links = set()
        self._silent = set()
        self._lose = None
        self._lock = threading.Lock()
        self._closed = False

    def __enter__(self):
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()
        return self

    def __exit__(self, *_):
        self._closed = True
        socket.create_connection(self._listener.getsockname()).close()
        self._acceptor.join()
        self._listener.close()
        self.cut()

    def cut(self):
        """Ends every open connection."""
        for link in self._links.copy():
            _end(link)

    def point_at(self, url):
        """New connections go to this server, as after a change in DNS. Open ones stay."""
        self._targets = deque([("127.0.0.1", urlsplit(url).port)])

    def go_silent(self):
        """The open connections stay open and carry nothing more. New ones work."""
        self._silent |= self._links.copy()

    def lose_answer(self, containing, then=lambda: None):
        """In place of passing on the next answer that holds these bytes, calls `then` and cuts."""
        self._lose = (containing, then)

    def _accept(self):
        while True:
            client, _ = self._listener.accept()
            if self._closed:
                client.close()
                return
            threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _dial(self):
        self._targets.rotate()
        *others, last = self._targets.copy()
        for target in others:
            with suppress(ConnectionRefusedError):
                return socket.create_connection(target)
        return socket.create_connection(last)

    def _serve(self, client):
        with suppress(OSError), client, self._dial() as server:
            link = (client, server)
            for sock in link:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._links.add(link)
            back = threading.Thread(
                target=self._pump, args=(link, server, client, self._pass_answer), daemon=True
            )
            back.start()
            self._pump(link, client, server, self._pass_request)
            back.join()
            self._links.discard(link)

    def _pump(self, link, source, sink, passes):
        with suppress(OSError):
            while data := source.recv(65536):
                if link in self._silent:
                    self.faults += 1
                elif passes(data, link[0]):
                    sink.sendall(data)
                else:
                    self.faults += 1
                    break
        _end(link)

    def _pass_request(self, data, client):
        upgrade = data.startswith(b"GET ") and b"upgrade: websocket" in data.lower()
        status = 400 if upgrade and self.refuse_upgrades else self.status
        if not status or not data.startswith((b"GET ", b"POST ")):
            return True
        client.sendall(b"HTTP/1.1 %d No\r\nContent-Length: 9\r\n\r\n<p>No</p>" % status)
        return False

    def _pass_answer(self, data, client):
        with self._lock:
            if self._lose is None or self._lose[0] not in data:
                return True
            (_, then), self._lose = self._lose, None
            then()
        return False


def _end(link):
    for sock in link:
        with suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)

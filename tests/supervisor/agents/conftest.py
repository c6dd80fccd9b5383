import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest


class Parallel(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append((self.path, self.headers["x-api-key"], body))
        status, answer = self.server.answer
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


@pytest.fixture
def parallel():
    with HTTPServer(("127.0.0.1", 0), Parallel) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()

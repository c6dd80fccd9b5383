"""An HTTP server on loopback that gives fixed answers."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextlib.contextmanager
def canned(pages, content_type="application/json"):
    """Yields the URL and the list of request bodies. A path that `pages` lacks is a 404."""
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            bodies.append(self.rfile.read(int(self.headers.get("Content-Length", 0))))
            page = pages.get(self.path, b"")
            self.send_response(200 if self.path in pages else 404)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(page)))
            self.end_headers()
            self.wfile.write(page)

        do_POST = do_GET

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", bodies
        finally:
            server.shutdown()

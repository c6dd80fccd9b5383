"""A scripted model on loopback, which the real OpenAI and Anthropic clients talk to.

It serves Messages, Responses and Chat Completions, whole or streamed. A script is a function from
a `Request` to a reply: a text, a `Call`, a list of these, or a `Failure`. It runs on the request's
own thread, so it may block.
"""

import itertools
import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from . import model_formats

KEY = "sk-made-up-0123456789abcdef"
MODELS = {
    "anthropic": "anthropic:claude-sonnet-4-6",
    "openai": "openai:gpt-4.1",
    "openai-chat": "openai-chat:gpt-4.1",
}
_ids = itertools.count(1)


class Call:
    """A tool call. `raw` is sent in place of its arguments."""

    def __init__(self, tool, raw=None, /, **args):
        self.id, self.tool = f"call_{next(_ids)}", tool
        self.args = args if raw is None else raw


@dataclass
class Failure:
    status: int
    message: str = "scripted failure"
    headers: dict = field(default_factory=lambda: {"retry-after": "0"})


@dataclass
class Request:
    """A request in any of the formats."""

    body: dict
    system: str
    tools: list
    items: list
    """(role, text) in order, where the role is user, assistant or tool."""

    def _texts(self, role):
        return [text for who, text in self.items if who == role]

    @property
    def prompt(self):
        return self._texts("user")[0]

    @property
    def said(self):
        """What reached the model as the user's words, after the prompt."""
        return "\n".join(self._texts("user")[1:])

    @property
    def results(self):
        """Each tool result so far, parsed if it is JSON."""
        return [model_formats.parsed(text) for text in self._texts("tool")]


def turns(conversations):
    """A script from {part of a prompt: [reply, ...]}. A reply may be a function of the request."""
    left = {key: list(replies) for key, replies in conversations.items()}

    def script(request):
        [key] = [key for key in left if key in request.prompt]
        assert left[key], f"no reply is left for {key!r}, after {request.items[-1]}"
        reply = left[key].pop(0)
        return reply(request) if callable(reply) else reply

    return script


class ModelServer:
    """Leaving its `with` block raises what a script raised."""

    def __init__(self, script=None):
        self.script, self.requests, self._errors = script, [], []
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.answer = self._answer
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        self.env = {
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_API_KEY": KEY,
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "OPENAI_API_KEY": KEY,
        }

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()
        if self._errors:
            raise self._errors[0]

    def last(self, prompt=""):
        """The latest request of the conversation whose prompt has these words."""
        return [request for request in self.requests if prompt in request.prompt][-1]

    def _answer(self, path, headers, body):
        """A `Failure`, a JSON answer, or a list of (event, data) to stream."""
        if KEY not in (headers["x-api-key"], headers.get("authorization", "")[len("Bearer ") :]):
            return Failure(401, "that key is not known")
        if not (dialect := model_formats.BY_PATH.get(path.partition("?")[0])):
            return Failure(404, f"{path} is not served")
        try:
            self.requests.append(request := Request(body, *dialect.read(body)))
            reply = self.script(request)
        except Exception as error:
            self._errors.append(error)
            return Failure(400, f"the script raised {error!r}")
        if isinstance(reply, Failure):
            return reply
        parts = reply if isinstance(reply, list) else [reply]
        answer = dialect.answer(f"answer_{next(_ids)}", body["model"], parts)
        return list(dialect.stream(answer)) if body.get("stream") else answer


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        answer = self.server.answer(self.path, self.headers, body)
        if isinstance(answer, Failure):
            error = {"type": "error", "error": {"type": "api_error", "message": answer.message}}
            self._send(answer.status, "application/json", json.dumps(error), answer.headers)
        elif isinstance(answer, list):
            self._send(200, "text/event-stream", "".join(_event(*event) for event in answer), {})
        else:
            self._send(200, "application/json", json.dumps(answer), {})

    def _send(self, status, kind, text, headers):
        data = text.encode()
        self.send_response(status)
        for header in {"content-type": kind, "content-length": len(data), **headers}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(data)

    def handle(self):
        try:
            super().handle()
        except ConnectionError:  # The agent was cancelled.
            self.close_connection = True

    def log_message(self, *_):
        pass


def _event(name, data):
    text = data if isinstance(data, str) else json.dumps(data)
    return f"event: {name}\ndata: {text}\n\n" if name else f"data: {text}\n\n"

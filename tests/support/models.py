"""A scripted model on loopback, which the real OpenAI, Anthropic and Google clients talk to.

It serves Messages, Responses, Chat Completions and Gemini's generateContent, whole or streamed. It
refuses what the providers refuse: see `model_rules`. A script is a function from a `Request` to a
reply: a text, a `Call`, a list of these, a `Failure` or a `Broken`. It runs on the request's own
thread, so it may block.
"""

import itertools
import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from . import model_formats
from .model_rules import Invalid

KEY = "sk-made-up-0123456789abcdef"
MODELS = {
    "anthropic": "anthropic:claude-sonnet-4-6",
    "openai": "openai:gpt-4.1",
    "openai-chat": "openai-chat:gpt-4.1",
}
GEMINI = "google:gemini-3.5-flash"
_ids = itertools.count(1)


class Call:
    """A tool call. `raw` is sent in place of its arguments."""

    def __init__(self, tool, raw=None, /, **args):
        self.id, self.tool = f"call_{next(_ids)}", tool
        self.args = args if raw is None else raw


@dataclass
class Failure:
    """An error in the provider's format. Some proxies send such a body with the status 200."""

    status: int
    message: str = "scripted failure"
    headers: dict = field(default_factory=lambda: {"retry-after": "0"})
    code: str | None = None
    param: str | None = None
    """These two are fields of OpenAI's errors."""


@dataclass
class Broken:
    """A stream that has all of `reply`, but ends without the events that say it is complete."""

    reply: object
    error: Failure | None = None
    """Sent as the stream's last event."""
    hangs_up: bool = False
    """Whether the connection drops before the end of the HTTP response."""


@dataclass
class Request:
    """A request in any of the formats."""

    body: dict
    system: str
    tools: list
    items: list
    """(role, text) in order, where the role is user, assistant or tool."""
    headers: object = None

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


def in_turn(*replies):
    """A script for one conversation. A reply may be a function of the request."""
    return turns({"": replies})


class ModelServer:
    """Leaving its `with` block raises the first of `errors`: a broken rule, or a script's error."""

    def __init__(self, script=None):
        self.script, self.requests, self.errors = script, [], []
        self.tokens = model_formats.Tokens()
        """What each answer is billed for."""
        self.window = None
        """If set, the server counts each request's input, and refuses more tokens than these."""
        self.overflows = []
        """The size of each request that was refused as too long."""
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.answer = self._answer
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        self.env = {
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_API_KEY": KEY,
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "OPENAI_API_KEY": KEY,
            "GOOGLE_GEMINI_BASE_URL": self.url,
            "GEMINI_API_KEY": KEY,
        }

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()
        if self.errors:
            raise self.errors[0]

    def last(self, prompt=""):
        """The latest request of the conversation whose prompt has these words."""
        return [request for request in self.requests if prompt in request.prompt][-1]

    def _answer(self, path, headers, body):
        """The status, the body and further headers. A body that is a list is a stream of events."""
        dialect, model, is_streamed = model_formats.route(path, body)
        reply = self._reply(dialect, path, headers, body)
        if isinstance(reply, Failure):
            errors = dialect or model_formats.Messages
            error = errors.error(
                502 if reply.status == 200 else reply.status,
                reply.message,
                code=reply.code,
                param=reply.param,
            )
            return reply.status, error, reply.headers
        broken = reply if isinstance(reply, Broken) else None
        reply = broken.reply if broken else reply
        parts = reply if isinstance(reply, list) else [reply]
        tokens = self.tokens._replace(input=input_tokens(body)) if self.window else self.tokens
        answer = dialect.answer(f"answer_{next(_ids)}", model, parts, tokens)
        if not is_streamed:
            return 200, answer, {}
        events = list(dialect.stream(answer))
        if broken:
            del events[-dialect.ENDING :]
            if error := broken.error:
                events.append(dialect.error_event(dialect.error(error.status, error.message)))
            if broken.hangs_up:
                return 200, events, {"content-length": 1 << 30, "connection": "close"}
        return 200, events, {}

    def _reply(self, dialect, path, headers, body):
        bearer = headers.get("authorization", "").removeprefix("Bearer ")
        if KEY not in (headers["x-api-key"], headers["x-goog-api-key"], bearer):
            return Failure(401, "that key is not known")
        if not dialect:
            return Failure(404, f"{path} is not served")
        if self.window and (tokens := input_tokens(body)) > self.window:
            self.overflows.append(tokens)
            return Failure(
                400, dialect.too_long(tokens, self.window), {}, "context_length_exceeded"
            )
        try:
            dialect.check(body)
            self.requests.append(request := Request(body, *dialect.read(body), headers))
            return self.script(request)
        except Invalid as error:
            self.errors.append(error)
            return Failure(400, error.message, {}, error.code)
        except Exception as error:
            self.errors.append(error)
            return Failure(400, f"the script raised {error!r}")


def input_tokens(body):
    """The server's count. It is higher than the usual estimate of four characters for a token."""
    return round(len(json.dumps(body, ensure_ascii=False)) / 3.7)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        status, answer, headers = self.server.answer(self.path, self.headers, body)
        if isinstance(answer, list):
            events = "".join(_event(*event) for event in answer)
            self._send(status, "text/event-stream", events, headers)
        else:
            self._send(status, "application/json", json.dumps(answer), headers)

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

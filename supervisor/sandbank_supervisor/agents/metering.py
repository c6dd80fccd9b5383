"""Charges the model calls that programs in a sandbox make through the gateway.

Each API reports usage in its own format. Where a response reports none, or breaks off, the usage
is estimated from the length of the request and of the text that came back.

The meter also notes whether a call failed, because some coding agents hide that from their client.
"""

import asyncio
import contextlib
import json
import math
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from ..errors import BudgetExhausted, SupervisorError
from ..sandboxes.gateway import Refused
from ..sandboxes.gateway.requests import matches
from ..sandboxes.gateway.upstream import MAX_METERED_BODY
from ..specs.budget import Budget, Usage

AT_ONCE = 8
"""Requests that one sandbox may have in progress, which is how many can overdraw the budget."""
CHARACTERS_IN_TOKEN = 4
ATTACHMENT_TOKENS = 1500
"""What an image or a file in a request is estimated at, however long its base64 text is."""
KEY_REFUSALS = 3
"""Refusals in a row after which an agent is stopped. Some would retry a wrong key for minutes."""
KEY_REFUSED = "the model's service refuses the key (401)"
NO_ANSWER = "the model's service gave no answer, or its answer broke off"

Json = dict[str, Any]

_TOOLS = re.compile(rb'"tools"\s*:\s*\[\s*\{')
"""A list of tools that is not empty, at any depth of a request."""
_ATTACHMENT = re.compile(rb"(?<![\w+/])[\w+/]{%d,}" % (ATTACHMENT_TOKENS * CHARACTERS_IN_TOKEN))
_TEXT_FIELDS = frozenset(
    {"text", "thinking", "partial_json", "content", "reasoning", "reasoning_content", "refusal"}
    | {"arguments", "args", "input", "delta"}
)
_CUT_OFF = {"max_tokens", "model_context_window_exceeded", "refusal", "length", "content_filter"}
"""The stop reasons with which Anthropic and OpenAI's chat completions end an answer early."""


class Tally:
    """Adds up what one response has used. A subclass reads the events of one API.

    A response that is not streamed counts as a single event.
    """

    provider: str
    flavor = "default"
    """The name that `genai-prices` has for this format of usage."""
    usage_field = "usage"
    output_field = "output_tokens"

    def __init__(self) -> None:
        self.model = self.requested_model = ""
        self.has_ended = False
        """Whether the stream has had its last event, so that the usage is final."""
        self.has_stopped = False
        """Whether the model has stopped writing. The usage may still follow."""
        self.cut_off_by: str | None = None
        """The service's reason, if it ended the answer before the model had finished."""
        self.estimated_input = 0
        self._reported: Json = {}
        self._uncounted = 0  # The characters of output since the last report that counted output.

    def check_request(self, path: str, request: Json) -> Json | None:
        """Return a request to send in place of this one, or None. May raise Refused."""
        self.requested_model = str(request.get("model") or "")
        return None

    def add(self, event: Json) -> None:
        raise NotImplementedError

    def is_for_client(self, event: Json) -> bool:
        return True

    def usage(self) -> Usage:
        # Imported here, because most runs need no prices and the list is slow to load.
        import genai_prices
        from genai_prices.data_snapshot import get_snapshot

        from ..pricing import price

        counts = genai_prices.Usage()
        with contextlib.suppress(ValueError, TypeError):
            # An API's extractor insists on its main counts, which a broken stream may lack.
            required = ("input_tokens", "output_tokens", "prompt_tokens", "completion_tokens")
            reported = {self.usage_field: dict.fromkeys(required, 0) | self._reported}
            provider = get_snapshot().find_provider(None, self.provider, None)
            _, counts = provider.extract_usage(reported, api_flavor=self.flavor)
        counts.input_tokens = counts.reported_value("input_tokens") or self.estimated_input
        uncounted = math.ceil(self._uncounted / CHARACTERS_IN_TOKEN)
        counts.output_tokens = counts.reported_value("output_tokens") + uncounted
        return price(self.provider, self.model, counts, requested_model=self.requested_model)

    def _note_stop(self, reason: str, *, is_cut_off: bool) -> None:
        self.has_stopped, self.cut_off_by = True, reason if is_cut_off else None

    def _add_output(self, value: object) -> None:
        self._uncounted += _text_length(value)

    def _add_report(self, message: Json, model_field: str = "model") -> None:
        """Reports are cumulative, so a later count replaces an earlier one."""
        self.model = str(message.get(model_field) or self.model)
        if isinstance(usage := message.get(self.usage_field), dict):
            self._reported |= {name: count for name, count in usage.items() if count}
            if isinstance(count := usage.get(self.output_field), int) and count > 0:
                self._uncounted = 0


class AnthropicMessages(Tally):
    provider = "anthropic"

    def add(self, event: Json) -> None:
        match event:
            case {"type": "message_start", "message": dict(message)}:
                self._add_report(message)
            case {"type": "message_stop"}:
                self.has_ended = True
            case _:
                self._add_output([event.get("delta"), event.get("content")])
                self._add_report(event)
        match event:
            case {"delta": {"stop_reason": str(reason)}} | {"stop_reason": str(reason)}:
                self._note_stop(reason, is_cut_off=reason in _CUT_OFF)


class OpenAIChat(Tally):
    provider, flavor, output_field = "openai", "chat", "completion_tokens"
    _usage_is_ours = False

    def check_request(self, path: str, request: Json) -> Json | None:
        """A stream reports usage only when asked, and no estimate can see reasoning tokens."""
        super().check_request(path, request)
        options = request.get("stream_options") or {}
        if request.get("stream") and isinstance(options, dict) and not options.get("include_usage"):
            self._usage_is_ours = True
            return request | {"stream_options": options | {"include_usage": True}}
        return None

    def add(self, event: Json) -> None:
        self._add_output(event.get("choices"))
        self._add_report(event)
        match event:
            case {"choices": [{"finish_reason": str(reason)}, *_]} if reason:
                self._note_stop(reason, is_cut_off=reason in _CUT_OFF)

    def is_for_client(self, event: Json) -> bool:
        """A client that did not ask for usage expects every chunk to have a choice."""
        return not (self._usage_is_ours and event.get("usage") and not event.get("choices"))


class OpenAIResponses(Tally):
    provider, flavor = "openai", "responses"

    def check_request(self, path: str, request: Json) -> Json | None:
        if request.get("background"):
            raise Refused("a response in the background cannot be metered: leave out `background`")
        return super().check_request(path, request)

    def add(self, event: Json) -> None:
        match event:
            case {"type": str(kind), "response": dict(response)}:
                self._add_report(response)
                self.has_ended = kind.endswith((".completed", ".incomplete", ".failed"))
            case {"type": str(), "delta": str()}:
                self._add_output(event)
            case {"output": output}:
                self._add_output(output)
                self._add_report(event)
            case _:
                self._add_report(event)
        match event.get("response", event):
            case {"incomplete_details": {"reason": str(reason)}}:
                self._note_stop(reason, is_cut_off=True)


class OpenAIEmbeddings(Tally):
    provider, flavor = "openai", "embeddings"

    def add(self, event: Json) -> None:
        self._add_report(event)


class GeminiContent(Tally):
    provider, usage_field, output_field = "google", "usageMetadata", "candidatesTokenCount"

    def check_request(self, path: str, request: Json) -> Json | None:
        self.requested_model = path.rpartition("/")[2].partition(":")[0]
        return None

    def add(self, event: Json) -> None:
        self._add_output(event.get("candidates"))
        self._add_report(event, "modelVersion")
        match event:
            case {"candidates": [{"finishReason": str(reason)}, *_]} | {
                "promptFeedback": {"blockReason": str(reason)}
            }:
                self._note_stop(reason, is_cut_off=reason != "STOP")


PATHS: dict[str, dict[str, type[Tally] | None]] = {
    "anthropic": {"/v1/messages": AnthropicMessages, "/v1/messages/count_tokens": None},
    "openai": {
        "/chat/completions": OpenAIChat,
        "/responses": OpenAIResponses,
        "/responses/compact": OpenAIResponses,
        "/responses/input_tokens": None,
        "/embeddings": OpenAIEmbeddings,
    },
    "google": {
        "/v1*/models/*:generateContent": GeminiContent,
        "/v1*/models/*:streamGenerateContent": GeminiContent,
        "/v1*/models/*:countTokens": None,
    },
}
"""For each provider, the paths below its base URL that take a POST. Counting tokens is free."""


async def load_prices() -> None:
    """Load the price list in a thread, so that the first charge does not block the event loop."""
    await asyncio.to_thread(AnthropicMessages().usage)


def _text_length(value: object) -> int:
    """The characters that the model wrote, without ids, types and signatures."""
    length, waiting = 0, [("", value)]
    while waiting:
        name, value = waiting.pop()
        if isinstance(value, str):
            length += len(value) if name in _TEXT_FIELDS else 0
        elif isinstance(value, list):
            waiting += [(name, item) for item in value]
        elif isinstance(value, dict):  # The arguments of a tool call have names of their own.
            is_call = name in ("args", "input")
            waiting += [(name if is_call else key, item) for key, item in value.items()]
    return length


def _parse(text: bytes | bytearray) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _error_in(event: object) -> str | None:
    """The message of an error, whether it is a whole response or an event of a stream."""
    match event:
        case {"error": {"message": message}} | {"response": {"error": {"message": message}}}:
            return str(message)
        case {"error": str(message)} | {"type": "error", "message": str(message)}:
            return message
    return None


@dataclass(eq=False)
class Call:
    """One request through the gateway. It implements the gateway's `MeteredCall`."""

    meter: "Meter"
    paths: dict[str, type[Tally] | None]
    tally: Tally | None = None
    is_payable: bool = False
    is_answered: bool = False
    """Whether the service's answer has arrived up to its end."""
    failure: str | None = None
    is_main: bool = False
    """False for a side request: one to another path, or one without tools, as for a title."""

    def check_request(self, path: str, body: bytes | None) -> bytes:
        self.meter.check_budget()
        if body is None:
            self.is_main = True
            raise Refused(f"a request to a model has at most {MAX_METERED_BODY >> 20} MiB")
        kind = next(kind for each, kind in self.paths.items() if matches(f"* {each}", "", path))
        if not kind:
            return body
        request = _parse(body)
        self.is_main = not isinstance(request, dict) or bool(_TOOLS.search(body))
        self.meter.note_call(self)
        if not isinstance(request, dict):
            raise Refused("only a request whose body is an uncompressed JSON object can be metered")
        self.tally = kind()
        text, attachments = _ATTACHMENT.subn(b"", body)
        self.tally.estimated_input = (
            math.ceil(len(text) / CHARACTERS_IN_TOKEN) + attachments * ATTACHMENT_TOKENS
        )
        changed = self.tally.check_request(path, request)
        self.meter.check_price(self.tally)
        return body if changed is None else json.dumps(changed).encode()

    def mark_sent(self) -> None:
        self.is_payable = True

    async def read_response(self, status: int, body: bytes) -> None:
        self.meter.note_status(status)
        answer = _parse(body)
        if status >= 300:
            self.is_payable = False  # Providers do not charge for errors.
            message = _error_in(answer) or body.decode(errors="replace").strip()
            error = f"the model's service answered with an error ({status})"
            self.failure = f"{KEY_REFUSED if status == 401 else error}: {message}"
        elif answer is None:  # This may be a stream that lacks its content type.
            for line in body.splitlines():
                self._read_line(line)
        else:
            for event in answer if isinstance(answer, list) else [answer]:
                self._read_event(event)
            self.is_answered = True
        await self.end()

    async def read_stream(self, body: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        """The call is charged before the client sees its end, and so before the next request."""
        self.meter.note_status(200)
        unread = bytearray()
        async for data in body:
            end = len(unread) + data.rfind(b"\n") + 1 if b"\n" in data else 0
            unread += data
            lines = bytes(unread[:end]).splitlines(keepends=True)
            del unread[:end]
            if len(unread) > MAX_METERED_BODY:
                raise ConnectionError(f"a streamed event has over {MAX_METERED_BODY >> 20} MiB")
            passed = b"".join(line for line in lines if self._read_line(line))
            if self.tally and self.tally.has_ended:
                await self.end()
            yield passed
        self._read_line(bytes(unread))
        await self.end()
        yield bytes(unread)

    def _read_line(self, line: bytes) -> bool:
        """Read one line of a stream, and return whether to pass it on to the client."""
        if not (self.tally and line.startswith(b"data:")):
            return True
        data = line.removeprefix(b"data:").strip()
        self.tally.has_ended |= data == b"[DONE]"
        self._read_event(event := _parse(data))
        self.is_answered = self.tally.has_stopped or self.tally.has_ended
        return not isinstance(event, dict) or self.tally.is_for_client(event)

    def _read_event(self, event: object) -> None:
        if not (self.tally and isinstance(event, dict)):
            return
        self.tally.add(event)
        if message := _error_in(event):
            self.failure = f"the model's service answered with an error: {message}"
        elif reason := self.tally.cut_off_by:
            self.failure = f"the model's answer was cut off, with the stop reason {reason!r}"

    async def end(self) -> None:
        """Take note that no more of the answer will come, and charge the call."""
        if not (self.is_answered or self.failure):
            self.failure = NO_ANSWER
        await self.charge()

    async def charge(self) -> None:
        """Charge what the call has used so far. A call is charged only once."""
        if self.tally and self.is_payable:
            self.is_payable = False
            await self.meter.charge(self.tally.usage())


class Meter:
    """Meters all of one sandbox's model calls. It runs on the event loop that owns the budget."""

    def __init__(self, budget: Budget, charge: Callable[[Usage], Awaitable[None]]) -> None:
        self.exhausted: BudgetExhausted | None = None
        """Set once a request has been refused because the budget was spent."""
        self.is_hopeless = asyncio.Event()
        """Set once retrying is pointless: the budget is spent, or the key keeps being refused."""
        self.before_request: Callable[[], None] = budget.check
        """Raises BudgetExhausted to have the request refused."""
        self._budget, self._charge = budget, charge
        self._turns = asyncio.Semaphore(AT_ONCE)
        self._calls: set[Call] = set()
        self._charging: set[asyncio.Future[None]] = set()
        self._latest: Call | None = None
        self._key_refusals = 0

    @property
    def failure(self) -> str | None:
        """Why the latest request failed, if it did. See `note_call` for which requests count."""
        if self._key_refusals >= KEY_REFUSALS:
            return KEY_REFUSED
        return self._latest.failure if self._latest else None

    @property
    def awaits_answer(self) -> bool:
        """Whether the latest request is still without a whole answer."""
        return bool(self._latest and not self._latest.is_answered)

    @contextlib.asynccontextmanager
    async def request(self, provider: str, base_path: str) -> AsyncIterator[Call]:
        call = Call(self, {base_path + path: kind for path, kind in PATHS[provider].items()})
        async with self._turns:
            self._calls.add(call)
            try:
                yield call
            except Refused as refused:
                call.failure = f"the gateway refused a request to the model: {refused.reason}"
                self.note_call(call)
                raise
            finally:
                self._calls.remove(call)
                await call.end()

    def check_budget(self) -> None:
        try:
            self.before_request()
        except BudgetExhausted as error:
            self.exhausted = error
            self.is_hopeless.set()
            raise Refused(str(error)) from None

    def check_price(self, tally: Tally) -> None:
        from ..pricing import require_price  # `load_prices` has already imported this.

        try:
            require_price(self._budget, tally.provider, tally.requested_model)
        except SupervisorError as error:
            raise Refused(str(error)) from None

    def note_call(self, call: Call) -> None:
        """Make this the latest call. Side requests count only until the first main request."""
        if call.is_main or not (self._latest and self._latest.is_main):
            self._latest = call

    def note_status(self, status: int) -> None:
        self._key_refusals = self._key_refusals + 1 if status == 401 else 0
        if self._key_refusals >= KEY_REFUSALS:
            self.is_hopeless.set()

    async def charge(self, usage: Usage) -> None:
        """The charge is completed even if the end of the sandbox cancels the request."""
        self._charging.add(charging := asyncio.ensure_future(self._charge(usage)))
        charging.add_done_callback(self._charging.discard)
        await asyncio.shield(charging)

    async def flush(self) -> None:
        """Charge what the unfinished calls have used so far."""
        for call in list(self._calls):
            await call.charge()
        await asyncio.gather(*self._charging)

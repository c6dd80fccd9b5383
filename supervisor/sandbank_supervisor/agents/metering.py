"""Charges the model calls that programs in a sandbox make through the gateway.

Each API reports usage in its own format. Where a response reports none, or breaks off, the usage
is estimated from the length of the request and of the text that came back.
"""

import asyncio
import contextlib
import json
import math
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from ..errors import BudgetExhausted
from ..sandboxes.gateway import Refused
from ..sandboxes.gateway.requests import matches
from ..specs.budget import Budget, Usage

AT_ONCE = 8
"""Requests of one sandbox. More wait their turn, so only this many can overdraw the budget."""
MAX_EVENT = 64 << 20
"""Bytes in one line of a stream."""
CHARACTERS_IN_TOKEN = 4
ATTACHMENT_TOKENS = 1500
"""What an image or a file in a request is estimated at, however long its base64 text is."""
NO_ANSWER = 502
"""The status that stands for a service that could not be reached, or whose answer broke off."""

Json = dict[str, Any]

_ATTACHMENT = re.compile(rb"(?<![\w+/])[\w+/]{%d,}" % (ATTACHMENT_TOKENS * CHARACTERS_IN_TOKEN))
_TEXT_FIELDS = frozenset(
    {"text", "thinking", "partial_json", "content", "reasoning", "reasoning_content", "refusal"}
    | {"arguments", "args", "input", "delta"}
)


class Tally:
    """Adds up what one response has used. A subclass reads the events of one API.

    A response that is no stream counts as a single event.
    """

    provider: str
    flavor = "default"
    """The name that `genai-prices` has for this format of usage."""
    usage_field = "usage"
    output_field = "output_tokens"

    def __init__(self) -> None:
        self.model = ""
        self.has_ended = False
        self.estimated_input = 0
        self._reported: Json = {}
        self._uncounted = 0  # The characters of output since the last report that counted output.

    def check_request(self, path: str, request: Json) -> Json | None:
        """Return a request to send in place of this one, if there is need. May raise Refused."""
        self.model = str(request.get("model") or "")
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
        return price(self.provider, self.model, counts)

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


class OpenAIEmbeddings(Tally):
    provider, flavor = "openai", "embeddings"

    def add(self, event: Json) -> None:
        self._add_report(event)


class GeminiContent(Tally):
    provider, usage_field, output_field = "google", "usageMetadata", "candidatesTokenCount"

    def check_request(self, path: str, request: Json) -> Json | None:
        self.model = path.rpartition("/")[2].partition(":")[0]
        return None

    def add(self, event: Json) -> None:
        self._add_output(event.get("candidates"))
        self._add_report(event, "modelVersion")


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


@dataclass(eq=False)
class Call:
    """One request through the gateway. It implements the gateway's `MeteredCall`."""

    meter: "Meter"
    paths: dict[str, type[Tally] | None]
    tally: Tally | None = None
    is_payable: bool = False
    has_tools: bool = False
    awaits_service: bool = False
    """While this is set, an error is the service's and not the client's."""

    def check_request(self, path: str, body: bytes) -> bytes:
        self.meter.check_budget()
        kind = next(kind for each, kind in self.paths.items() if matches(f"* {each}", "", path))
        if not kind:
            return body
        if not isinstance(request := _parse(body), dict):
            raise Refused("only a request whose body is an uncompressed JSON object can be metered")
        self.tally, self.has_tools = kind(), b'"tools"' in body
        text, attachments = _ATTACHMENT.subn(b"", body)
        self.tally.estimated_input = (
            math.ceil(len(text) / CHARACTERS_IN_TOKEN) + attachments * ATTACHMENT_TOKENS
        )
        changed = self.tally.check_request(path, request)
        self.awaits_service = True
        return body if changed is None else json.dumps(changed).encode()

    def mark_sent(self) -> None:
        self.is_payable = True

    async def read_response(self, status: int, body: bytes) -> None:
        self.awaits_service = False
        self.meter.after_response(status, self.has_tools)
        if status >= 300:
            self.is_payable = False  # Providers do not charge for errors.
        elif (answer := _parse(body)) is None:  # A stream without its content type, perhaps.
            for line in body.splitlines():
                self._read_line(line)
        elif self.tally:
            for event in answer if isinstance(answer, list) else [answer]:
                if isinstance(event, dict):
                    self.tally.add(event)
        await self.charge()

    async def read_stream(self, body: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        """The charge is made before the client sees the end, so its next request meets it."""
        self.meter.after_response(200, self.has_tools)
        unread = bytearray()
        async for data in body:
            end = len(unread) + data.rfind(b"\n") + 1 if b"\n" in data else 0
            unread += data
            lines = bytes(unread[:end]).splitlines(keepends=True)
            del unread[:end]
            if len(unread) > MAX_EVENT:
                raise ConnectionError(f"an event of the model has over {MAX_EVENT >> 20} MiB")
            passed = b"".join(line for line in lines if self._read_line(line))
            if self.tally and self.tally.has_ended:
                self.meter.after_response(200, self.has_tools)
                await self.charge()
            self.awaits_service = False
            yield passed
            self.awaits_service = bool(self.tally and not self.tally.has_ended)
        self.awaits_service = False
        self._read_line(bytes(unread))
        self.meter.after_response(200, self.has_tools)
        await self.charge()
        yield bytes(unread)

    def _read_line(self, line: bytes) -> bool:
        """Returns whether the client is to get this line of a stream."""
        if not (self.tally and line.startswith(b"data:")):
            return True
        data = line.removeprefix(b"data:").strip()
        self.tally.has_ended |= data == b"[DONE]"
        if not isinstance(event := _parse(data), dict):
            return True
        self.tally.add(event)
        return self.tally.is_for_client(event)

    async def charge(self) -> None:
        """Charge what the call has used so far. Only the first call of this does anything."""
        if self.tally and self.is_payable:
            self.is_payable = False
            await self.meter.charge(self.tally.usage())


class Meter:
    """Meters all of one sandbox's model calls. It runs on the event loop that owns the budget."""

    def __init__(self, budget: Budget, charge: Callable[[Usage], Awaitable[None]]) -> None:
        self.exhausted: BudgetExhausted | None = None
        """Set once a request has been refused because the budget was spent."""
        self.before_request: Callable[[], None] = budget.check
        """Raises BudgetExhausted to have the request refused."""
        self.after_response: Callable[[int, bool], None] = lambda status, has_tools: None
        """Gets each response's status, and whether its request offered the model tools.

        For a stream it is called at the start, and again at the end. A request that gets no
        whole answer has the status `NO_ANSWER`.
        """
        self._charge = charge
        self._turns = asyncio.Semaphore(AT_ONCE)
        self._calls: set[Call] = set()
        self._charging: set[asyncio.Future[None]] = set()

    @contextlib.asynccontextmanager
    async def request(self, provider: str, base_path: str) -> AsyncIterator[Call]:
        call = Call(self, {base_path + path: kind for path, kind in PATHS[provider].items()})
        async with self._turns:
            self._calls.add(call)
            try:
                yield call
            except Exception:
                if call.awaits_service:
                    self.after_response(NO_ANSWER, call.has_tools)
                raise
            finally:
                self._calls.remove(call)
                await call.charge()

    def check_budget(self) -> None:
        try:
            self.before_request()
        except BudgetExhausted as error:
            self.exhausted = error
            raise Refused(str(error)) from None

    async def charge(self, usage: Usage) -> None:
        """The charge is completed even if the end of the sandbox cancels the request."""
        self._charging.add(charging := asyncio.ensure_future(self._charge(usage)))
        charging.add_done_callback(self._charging.discard)
        await asyncio.shield(charging)

    async def flush(self) -> None:
        """Charge the calls that are under way, as far as they have come."""
        for call in list(self._calls):
            await call.charge()
        await asyncio.gather(*self._charging)

"""`secrets` at the gateway: what passes, and what it is charged. The service is a bare socket."""

import asyncio
import base64
import json
import os
from contextlib import closing, suppress

import httpx2
import pytest

from sandbank_supervisor import SupervisorError
from sandbank_supervisor.agents.access import Access
from sandbank_supervisor.agents.metering import AT_ONCE
from sandbank_supervisor.redaction import Redactor
from sandbank_supervisor.sandboxes import provider_named
from sandbank_supervisor.specs.budget import Budget, Limits
from sandbank_supervisor.specs.secrets import MODEL_KEYS, ApiSecret
from support.models import KEY
from support.waiting import eventually

ANTHROPIC, OPENAI, GEMINI = "ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY"
MESSAGE = {
    "type": "message",
    "model": "claude-opus-99",
    "usage": {"input_tokens": 100, "output_tokens": 1},
}
STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n"
TEXT = "x" * 400
GENERATE = "/v1beta/models/gemini-2.5-flash:generateContent"
GENERATE_STREAM = "/v1beta/models/gemini-2.5-flash:streamGenerateContent"


class Rig:
    """A sandbox's gateway, in front of a service that leaves each answer to the test."""

    def __init__(self, sandbox, client):
        self.budget, self.events, self.calls = Budget(Limits()), [], asyncio.Queue()
        self.redactor, self._sandbox, self._client = Redactor(), sandbox, client
        self.access = Access(
            sandbox,
            None,
            budget=self.budget,
            charge=self._charge,
            emit=self._emit,
            redactor=self.redactor,
        )

    async def _charge(self, usage):
        self.budget.charge(usage)

    async def _emit(self, report):
        self.events.append(report)

    async def use(self, secret):
        self.substitute, self.base = (await self.access.add_secret(secret)).values()

    def request(self, path, method="POST", **options):
        options.setdefault("headers", {"authorization": f"Bearer {self.substitute}"})
        if "content" not in options:
            options.setdefault("json", {"model": "gpt-4.1"})
        url = httpx2.URL(self.base)
        target = {"target": (url.raw_path.rstrip(b"/") + path.encode())}
        return asyncio.create_task(self._client.request(method, url, extensions=target, **options))

    async def next_call(self):
        reader, writer = await self.calls.get()
        head = (await reader.readuntil(b"\r\n\r\n")).decode()
        length = head.lower().partition("content-length: ")[2].partition("\r")[0]
        return head, await reader.readexactly(int(length or 0)), writer

    async def exchange(self, path, answer, **options):
        """Returns the head and the body that the service got, and the client's response."""
        asking = self.request(path, **options)
        head, body, writer = await self.next_call()
        with closing(writer):
            for start in range(0, len(answer), 97):  # Torn at arbitrary places.
                writer.write(answer[start : start + 97])
                await asyncio.sleep(0)
        return head, body, await asking


@pytest.fixture
async def rig(tmp_path, monkeypatch):
    sandbox = await provider_named("local", home=tmp_path).create()
    async with httpx2.AsyncClient(trust_env=False, timeout=60) as client:
        rig = Rig(sandbox, client)
        async with await asyncio.start_server(lambda *c: rig.calls.put(c), "127.0.0.1") as service:
            rig.url = f"http://127.0.0.1:{service.sockets[0].getsockname()[1]}/base"
            for name, known in MODEL_KEYS.items():
                monkeypatch.setenv(name, KEY)
                monkeypatch.setenv(known.url_variable, rig.url)
            yield rig
            await sandbox.destroy()


def whole(data, status=200):
    body = json.dumps(data, indent=1)
    head = f"HTTP/1.1 {status} Any\r\nConnection: close\r\nContent-Length: {len(body)}"
    return f"{head}\r\n\r\n{body}".encode()


def events(*data):
    texts = (each if isinstance(each, str) else json.dumps(each) for each in data)
    return "".join(f"data: {text}\r\n\r\n" for text in texts).encode()


def stream(*data):
    return STREAM_HEAD + events(*data)


def gemini(**usage):
    parts = {"candidates": [{"content": {"parts": [{"text": TEXT}], "role": "model"}}]}
    return parts | ({"usageMetadata": usage} if usage else {})


CHAT_USAGE = {"prompt_tokens": 70, "completion_tokens": 9}
CHAT_CHUNK = {"choices": [{"index": 0, "delta": {"role": "assistant", "content": TEXT}}]}
USAGE = {"input_tokens": 70, "output_tokens": 9}
OUTPUT = [{"type": "message", "content": [{"type": "output_text", "text": TEXT}]}]
DELTA = {"type": "response.output_text.delta", "delta": TEXT}
GEMINI_END = gemini(promptTokenCount=70, candidatesTokenCount=4, thoughtsTokenCount=5)
CACHED = {"input_tokens": 10, "cache_read_input_tokens": 60, "output_tokens": 1}
REPORTED = {
    "messages": (ANTHROPIC, "/v1/messages", whole({**MESSAGE, "usage": USAGE})),
    "messages-stream": (
        ANTHROPIC,
        "/v1/messages?beta=true",
        stream(
            {"type": "message_start", "message": {**MESSAGE, "usage": CACHED}},
            {"type": "content_block_delta", "delta": {"type": "text_delta", "text": TEXT}},
            {"type": "message_delta", "delta": {}, "usage": {"output_tokens": 9}},
            {"type": "message_stop"},
        ),
    ),
    "chat": (OPENAI, "/chat/completions", whole({**CHAT_CHUNK, "usage": CHAT_USAGE})),
    "chat-stream": (
        OPENAI,
        "/chat/completions",
        stream(CHAT_CHUNK, {"choices": [], "usage": CHAT_USAGE}, "[DONE]"),
    ),
    "responses": (OPENAI, "/responses", whole({"output": OUTPUT, "usage": USAGE})),
    "responses-stream": (
        OPENAI,
        "/responses",
        stream(DELTA, {"type": "response.incomplete", "response": {"usage": USAGE}}),
    ),
    "gemini": (GEMINI, GENERATE, whole(GEMINI_END)),
    "gemini-array": (GEMINI, GENERATE_STREAM, whole([gemini(promptTokenCount=70), GEMINI_END])),
    "gemini-stream": (
        GEMINI,
        f"{GENERATE_STREAM}?alt=sse",
        stream(gemini(promptTokenCount=70, candidatesTokenCount=2), GEMINI_END),
    ),
}
UNREPORTED = {
    "messages": (ANTHROPIC, "/v1/messages", whole({"content": [{"type": "text", "text": TEXT}]})),
    "chat": (OPENAI, "/chat/completions", whole({"choices": [{"message": {"content": TEXT}}]})),
    "chat-zeros": (
        OPENAI,
        "/chat/completions",
        stream({**CHAT_CHUNK, "usage": dict.fromkeys(CHAT_USAGE, 0)}, "[DONE]"),
    ),
    "chat-nonsense": (
        OPENAI,
        "/chat/completions",
        whole({**CHAT_CHUNK, "usage": {"prompt_tokens": "many", "completion_tokens": -5}}),
    ),
    "responses": (OPENAI, "/responses", whole({"output": OUTPUT, "usage": None})),
    "responses-stream": (OPENAI, "/responses", stream(DELTA)),
    "gemini": (GEMINI, GENERATE, whole(gemini())),
    "gemini-stream": (GEMINI, GENERATE_STREAM, stream(gemini())),
}


async def charged_for(rig, cases, **options):
    charged = {}
    for case, (secret, path, answer) in cases.items():
        await rig.use(secret)
        before = rig.budget.spent
        head, _, response = await rig.exchange(path, answer, **options)
        assert head.startswith(f"POST /base{path} ") and f"Bearer {KEY}\r\n" in head
        assert response.content == answer.partition(b"\r\n\r\n")[2]
        after = rig.budget.spent
        inputs = after.input_tokens - before.input_tokens
        charged[case] = inputs, after.output_tokens - before.output_tokens
        is_priced = (after.cost or 0) > (before.cost or 0)
        assert is_priced or (secret == ANTHROPIC and cases is UNREPORTED), case
    return charged


async def test_every_format_is_charged_what_it_reports(rig):
    assert await charged_for(rig, REPORTED) == dict.fromkeys(REPORTED, (70, 9))


async def test_a_response_without_usage_is_estimated(rig):
    body = json.dumps({"model": "gpt-4.1", "input": "words " * 100}).encode().ljust(800)
    assert await charged_for(rig, UNREPORTED, content=body) == dict.fromkeys(UNREPORTED, (200, 100))


async def test_an_image_is_not_estimated_by_the_length_of_its_base64(rig):
    await rig.use(OPENAI)
    image = base64.b64encode(os.urandom(600_000)).decode()
    await rig.exchange("/responses", whole({}), json={"input": f"data:image/png;base64,{image}"})
    assert 1500 < rig.budget.spent.tokens < 1520


async def test_embeddings_are_charged_and_errors_and_token_counts_are_not(rig):
    await rig.use(OPENAI)
    await rig.exchange("/responses", whole({"error": {"message": "slow down"}}, 429))
    await rig.exchange("/responses/input_tokens", whole({"input_tokens": 5}))
    await rig.exchange("/embeddings", whole({"data": [], "usage": {"prompt_tokens": 8}}))
    assert rig.budget.spent.tokens == 8


async def test_a_chat_stream_is_asked_for_usage_that_only_the_gateway_sees(rig):
    await rig.use(OPENAI)
    answer = REPORTED["chat-stream"][2]
    _, body, response = await rig.exchange("/chat/completions", answer, json={"stream": True})
    assert json.loads(body) == {"stream": True, "stream_options": {"include_usage": True}}
    assert "usage" not in response.text and TEXT in response.text
    _, _, response = await rig.exchange("/chat/completions", answer, content=body)
    assert "usage" in response.text
    assert rig.budget.spent.tokens == 2 * 79


async def test_only_what_can_be_metered_passes(rig):
    await rig.use(OPENAI)
    cases = [
        ({"path": "/files"}, "POST /base/files is not allowed"),
        ({"path": "/responses", "method": "GET"}, "GET /base/responses is not allowed"),
        ({"path": "/responses", "headers": {"authorization": "another"}}, "lacks this sandbox's"),
        ({"path": "/responses", "json": {"background": True}}, "leave out `background`"),
        ({"path": "/responses", "content": b"\x1f\x8b"}, "uncompressed JSON"),
    ]
    for request, cause in cases:
        response = await rig.request(**request)
        assert response.status_code == 403 and cause in response.text
        assert cause in rig.events[-1].reason
    assert (len(rig.events), rig.calls.qsize(), rig.budget.spent.tokens) == (len(cases), 0, 0)


async def test_a_chosen_max_cost_holds_whatever_the_model_is_called(rig):
    await rig.use(OPENAI)
    rig.budget.limits = Limits(max_cost=5)
    refused = await asyncio.wait_for(rig.request("/responses", json={"model": "llama"}), 30)
    assert refused.status_code == 403 and "no price is known for the model 'llama'" in refused.text
    await rig.exchange("/responses", whole({"model": "my-deployment", "usage": USAGE}))
    assert rig.budget.spent.cost == pytest.approx((70 * 2 + 9 * 8) / 1e6)  # As for gpt-4.1.


async def test_a_crowd_overdraws_the_budget_by_a_bounded_number_of_requests(rig):
    await rig.use(ANTHROPIC)
    crowd = asyncio.gather(*(rig.request("/v1/messages") for _ in range(3 * AT_ONCE)))
    admitted = [await rig.next_call() for _ in range(AT_ONCE)]
    rig.budget.limits = Limits(max_tokens=1)
    for head, _, writer in admitted:
        assert KEY in head and "gzip" not in head
        writer.write(whole(MESSAGE))
        writer.close()
    refused = [answer for answer in await crowd if "the budget is spent" in answer.text]
    assert (len(refused), rig.budget.spent.tokens) == (2 * AT_ONCE, 101 * AT_ONCE)


async def test_a_caller_that_hangs_up_is_charged(rig):
    async def hang_up():
        asking = rig.request("/v1/messages")
        *_, writer = await rig.next_call()
        asking.cancel()
        await asyncio.wait([asking])
        return writer

    await rig.use(ANTHROPIC)
    with closing(await hang_up()) as writer:
        writer.write(whole(MESSAGE))
    await eventually(lambda: rig.budget.spent.tokens == 101)
    assert rig.budget.spent.cost > 0  # though no list has this model

    with closing(await hang_up()) as writer:
        writer.write(stream({"type": "message_start", "message": MESSAGE}))
        for _ in range(20):  # The gateway learns of the hang-up when it cannot pass these on.
            writer.write(events({"type": "ping"}))
            await asyncio.sleep(0.01)
        thinking = {"type": "message_delta", "delta": {}, "usage": {"output_tokens": 5000}}
        writer.write(events(thinking, {"type": "message_stop"}))
        await eventually(lambda: rig.budget.spent.tokens > 101)
    assert rig.budget.spent.tokens == 101 + 100 + 5000


WITH_TOOLS = {"json": {"model": "gpt-4.1", "tools": [{"type": "function", "name": "shell"}]}}
ERROR = {"error": {"message": "no otters"}}


def finished(reason):
    return {"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]}


async def test_the_meter_knows_whether_the_latest_request_got_a_whole_answer(rig):
    cut = {"type": "message_delta", "delta": {"stop_reason": "max_tokens"}}
    failed = {"type": "response.failed", "response": ERROR}
    filtered = {"incomplete_details": {"reason": "content_filter"}}
    cases = [
        (OPENAI, "/responses", stream(DELTA), "broke off"),
        (OPENAI, "/responses", stream(DELTA, {"type": "response.completed", "response": {}}), None),
        (OPENAI, "/responses", stream(DELTA, failed), "no otters"),
        (OPENAI, "/responses", stream({"type": "error", "message": "no otters"}), "no otters"),
        (
            OPENAI,
            "/responses",
            stream({"type": "response.incomplete", "response": filtered}),
            "cut",
        ),
        (OPENAI, "/responses", whole(ERROR), "no otters"),
        (OPENAI, "/responses", whole(ERROR, 500), "(500)"),
        (OPENAI, "/responses", b"", "gave no answer"),
        (*REPORTED["responses"], None),
        (OPENAI, "/chat/completions", stream(CHAT_CHUNK), "broke off"),
        (OPENAI, "/chat/completions", stream(CHAT_CHUNK, finished("stop")), None),
        (OPENAI, "/chat/completions", stream(finished("length"), "[DONE]"), "cut off"),
        (OPENAI, "/chat/completions", stream(CHAT_CHUNK, ERROR, "[DONE]"), "no otters"),
        (*REPORTED["chat-stream"], None),
        (ANTHROPIC, "/v1/messages", stream({"type": "message_start", "message": {}}), "broke off"),
        (ANTHROPIC, "/v1/messages", stream(cut, {"type": "message_stop"}), "cut off"),
        (*REPORTED["messages-stream"], None),
        (GEMINI, GENERATE_STREAM, stream(gemini()), "broke off"),
        (GEMINI, GENERATE_STREAM, stream({"candidates": [{"finishReason": "SAFETY"}]}), "SAFETY"),
        (GEMINI, GENERATE_STREAM, stream({"candidates": [{"finishReason": "STOP"}]}), None),
    ]
    for secret, path, answer, cause in cases:
        await rig.use(secret)
        with suppress(httpx2.TransportError):
            await rig.exchange(path, answer, **WITH_TOOLS)
        failure = rig.access.meter.failure
        assert cause in failure if cause else failure is None, (answer, failure)


async def test_a_request_on_the_side_neither_causes_nor_hides_a_failure(rig):
    await rig.use(OPENAI)
    meter = rig.access.meter
    await rig.request("/models", "GET")
    assert "the gateway refused" in meter.failure
    await rig.exchange("/responses", whole({}), **WITH_TOOLS)
    await rig.request("/models", "GET")
    await rig.exchange("/responses", whole(ERROR, 400))
    await rig.exchange("/responses", whole(ERROR, 400), json={"input": "tools", "tools": []})
    assert meter.failure is None
    await rig.request("/responses", content=b"\x1f\x8b")
    await rig.exchange("/responses", whole({}))
    assert "uncompressed JSON" in meter.failure


async def test_a_request_that_outlives_its_sandbox_is_charged_once(rig):
    await rig.use(OPENAI)
    asking = rig.request("/responses", content=b"{}".ljust(400))
    *_, writer = await rig.next_call()
    await rig.access.meter.flush()
    assert rig.budget.spent.tokens == 100
    with closing(writer):
        writer.write(REPORTED["responses"][2])
    await asking
    assert rig.budget.spent.tokens == 100


async def test_the_supervisors_custom_headers_are_added_and_kept_secret(rig, monkeypatch):
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: a, b\r\nX-Auth: Bearer made-up-extra\n")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "proj_1")
    await rig.use(OPENAI)
    headers = {"authorization": rig.substitute, "x-team": "mine"}
    echo = whole({"error": "made-up-extra has expired"}, 401)
    head, _, response = await rig.exchange("/responses", echo, headers=headers)
    assert response.json() == {"error": "[secret] has expired"}
    assert {"X-Team: a, b", "X-Auth: Bearer made-up-extra", "OpenAI-Project: proj_1"} < set(
        head.splitlines()
    )
    assert "mine" not in head
    assert rig.redactor.redact(f"{KEY} made-up-extra proj_1") == "[secret] [secret] proj_1"

    monkeypatch.setenv("GEMINI_CLI_CUSTOM_HEADERS", "X-A: 1,2, X-B: https://b")
    await rig.use(GEMINI)
    head, _, _ = await rig.exchange(f"{GENERATE}?key={rig.substitute}", whole({}), headers={})
    assert f"?key={KEY} " in head and "X-A: 1,2\r\nX-B: https://b\r\n" in head


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("OPENAI_API_KEY", "made-up “hidden”"),
        ("OPENAI_BASE_URL", "https://user:hidden@models.invalid"),
        ("OPENAI_CUSTOM_HEADERS", "hidden"),
    ],
)
async def test_a_variable_that_cannot_work_is_named_and_not_shown(
    rig, monkeypatch, variable, value
):
    monkeypatch.setenv(variable, value)
    with pytest.raises(SupervisorError, match=f"check {variable}: ") as raised:
        await rig.use(OPENAI)
    assert "hidden" not in str(raised.value)


async def test_a_table_serves_any_api_and_the_key_does_not_come_back(rig, monkeypatch):
    monkeypatch.setenv("FORGE_TOKEN", KEY)
    allow = ["GET /repos/me/**", "POST /repos/*/issues"]
    await rig.use(ApiSecret(name="FORGE_TOKEN", url=rig.url, url_variable="FORGE", allow=allow))

    headers = {"authorization": f"token {rig.substitute}", "user-agent": rig.substitute}
    echo = whole({"padding": "x" * 5, "keys": [KEY] * 10})
    head, _, response = await rig.exchange("/repos/me/a/b?c", echo, method="GET", headers=headers)
    assert f"token {KEY}" in head and head.count(KEY) == 1
    assert response.json()["keys"] == ["[secret]"] * 10

    login = ("me", rig.substitute)
    head, body, _ = await rig.exchange("/repos/x/issues", whole({}), auth=login, content=b"text")
    assert base64.b64encode(f"me:{KEY}".encode()).decode() in head and body == b"text"

    for path in ("/user", "/repos/mean", "/repos/me/../you", "/repos/me/%2E%2e%2fyou"):
        assert (await rig.request(path, "GET")).status_code == 403
    assert (await rig.request("/repos/x/y/issues")).status_code == 403
    assert (rig.calls.qsize(), rig.budget.spent.tokens) == (0, 0)

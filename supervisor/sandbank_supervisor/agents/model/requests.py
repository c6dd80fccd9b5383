"""One request to a provider: it is streamed, checked for completeness, charged and retried."""

import json
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, cast

import httpx2
from pydantic_ai import RunContext
from pydantic_ai.capabilities import TRANSIENT_MODEL_ERRORS, AbstractCapability, RetryOnModelErrors
from pydantic_ai.exceptions import (
    ModelAPIError,
    ModelConnectionError,
    ModelContextWindowExceededError,
    ModelQuotaExceededError,
    ModelRequestRejectedError,
    ModelServerError,
)
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import Model, ModelRequestContext, ModelRequestParameters
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings, merge_model_settings
from pydantic_ai.usage import RequestUsage
from pydantic_ai_harness.compaction import estimate_context_tokens, estimate_token_count

from ...events import Retry
from ...pricing import price, require_price
from ..runner import Host

ATTEMPTS = 8
FIRST_PAUSE, LONGEST_PAUSE = 1.0, 120.0


class MeteredModel(WrapperModel):
    """Checks the budget before each request, and charges the request however it ends.

    It streams, so that the client's timeout applies to each chunk and not to a whole long answer.
    Callers still get one whole response, because pydantic-ai does not retry a stream once it has
    passed on a part of it.
    """

    def __init__(self, wrapped: Model, host: Host, settings: ModelSettings | None = None) -> None:
        """`settings` apply to every request, also to those for summaries and web pages."""
        super().__init__(wrapped)
        self._host, self._common_settings = host, settings
        self._streams = all(map(_can_stream, _models_within(wrapped)))

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        self._host.budget.check()
        for model in _models_within(self.wrapped):
            require_price(self._host.budget, model.system, model.model_name, model.base_url)
            _notice_errors_with_status_200(model)
        settings = merge_model_settings(self.settings, self._common_settings)
        settings = merge_model_settings(settings, model_settings)
        if self.system == "anthropic" and settings:
            settings = _keeping_temperature(settings)
        if self._streams:
            try:
                return await self._streamed(messages, settings, model_request_parameters)
            except ModelRequestRejectedError as error:
                # OpenAI streams some models only for organizations that it has verified.
                if not (isinstance(error.body, dict) and error.body.get("param") == "stream"):
                    raise
                self._streams = False
        response = await self.wrapped.request(messages, settings, model_request_parameters)
        await self._charge(response, messages)
        return response

    async def _streamed(
        self,
        messages: list[ModelMessage],
        settings: ModelSettings | None,
        parameters: ModelRequestParameters,
    ) -> ModelResponse:
        async with self.wrapped.request_stream(messages, settings, parameters) as stream:
            try:
                async for _ in stream:
                    pass
            finally:
                await self._charge(response := stream.get(), messages)
        _raise_unless_finished(response, self.model_name)
        return response

    async def _charge(self, response: ModelResponse, messages: list[ModelMessage]) -> None:
        """Providers count at the end of a stream, so the usage of a broken one is an estimate."""
        counts = response.usage
        if response.parts and not counts.input_tokens:
            counts += RequestUsage(input_tokens=estimate_context_tokens(messages))
        if response.state == "incomplete" or not counts.output_tokens:
            missing = estimate_token_count([response]) - counts.output_tokens
            counts += RequestUsage(output_tokens=max(0, missing))
        provider = response.pricing_provider or response.provider_name
        name, url = response.model_name or "", response.provider_url
        usage = price(provider, name, counts, url=url, requested_model=self.model_name)
        with suppress(LookupError, ValueError):
            # pydantic-ai also knows a gateway's own bill, service tiers and resellers' prices.
            if counts is response.usage:
                exact = response.cost().total_price if counts.cost is None else counts.cost
                usage = replace(usage, cost=float(exact))
        for attempt in response.failed_attempts or ():  # Those that a `FallbackModel` gave up on.
            if attempt.usage:
                usage += price(attempt.provider_name, attempt.model_name, attempt.usage)
        if usage.tokens:
            await self._host.charge(usage)


def _keeping_temperature(settings: ModelSettings) -> ModelSettings:
    """Anthropic's newest API version has no sampling settings, so pydantic-ai would drop them."""
    if not settings.keys() & {"temperature", "top_p", "top_k"}:
        return settings
    headers = {"anthropic-version": "2023-06-01", **settings.get("extra_headers", {})}
    return {**settings, "extra_headers": headers}


def _raise_unless_finished(response: ModelResponse, model_name: str) -> None:
    reason = (response.provider_details or {}).get("finish_reason")
    # Chat Completions has no closing event. Its last chunks hold the finish reason and the usage.
    if response.state == "incomplete" or (response.usage.unmeasured_requests and not reason):
        raise ModelConnectionError(model_name, "the stream ended before the answer did")
    if response.finish_reason == "error":
        raise ModelServerError(model_name, f"the provider broke off the answer: {reason}")
    if reason == "model_context_window_exceeded":
        raise ModelContextWindowExceededError(model_name, "the answer filled the context window")


def _models_within(model: Model) -> list[Model]:
    if isinstance(model, FallbackModel):
        return [inner for each in model.models for inner in _models_within(each)]
    return _models_within(model.wrapped) if isinstance(model, WrapperModel) else [model]


def _can_stream(model: Model) -> bool:
    if isinstance(model, FunctionModel):
        return model.stream_function is not None
    return type(model).request_stream is not Model.request_stream


def _notice_errors_with_status_200(model: Model) -> None:
    """Some proxies answer 200 with an error as the body. The SDKs would see an empty stream.

    pydantic-ai has no public accessor for the HTTP client that it creates. A client that the user
    supplied is left alone.
    """
    client = getattr(model.provider, "_own_http_client", None)
    if client and _mark_as_bad_gateway not in client.event_hooks["response"]:
        client.event_hooks["response"].append(_mark_as_bad_gateway)


async def _mark_as_bad_gateway(response: httpx2.Response) -> None:
    if response.status_code == 200 and "json" in response.headers.get("content-type", ""):
        with suppress(ValueError):
            body = json.loads(await response.aread())
            if isinstance(body, dict) and body.get("error"):
                response.status_code = httpx2.codes.BAD_GATEWAY


def retries(host: Host) -> list[AbstractCapability[Any]]:
    """Capabilities that repeat a request after a temporary failure, and report each repetition."""
    last_error = deque[str](maxlen=1)

    def is_temporary(error: Exception) -> bool:
        last_error.append(str(error))
        # An error in the middle of a stream often has no status that would tell its kind.
        is_final = isinstance(error, ModelRequestRejectedError | ModelQuotaExceededError)
        return isinstance(error, ModelAPIError) and error.in_stream and not is_final

    policy = RetryOnModelErrors[Any](
        retry_on=cast("Any", [is_temporary, *TRANSIENT_MODEL_ERRORS]),
        max_attempts=ATTEMPTS,
        initial_delay=FIRST_PAUSE,
        max_delay=LONGEST_PAUSE,
    )
    return [_ReportingRetries(host, last_error), policy]


@dataclass
class _ReportingRetries(AbstractCapability[Any]):
    host: Host
    last_error: deque[str]

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        if request_context.attempt > 1:
            reason = self.last_error.pop() if self.last_error else None
            await self.host.emit(Retry(request_context.attempt, reason))
        return request_context

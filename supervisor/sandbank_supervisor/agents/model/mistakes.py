"""Handles a model's own mistakes: unfinished responses, bad calls and loops."""

import re
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from hashlib import sha256
from secrets import token_hex
from typing import Any

from pydantic_ai import ModelRetry, RunContext
from pydantic_ai.capabilities import AbstractCapability, WrapToolExecuteHandler
from pydantic_ai.exceptions import UnexpectedModelBehavior
from pydantic_ai.messages import ModelMessage, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models import ModelRequestContext
from pydantic_ai.tools import ToolDefinition

from sandbank_agent.tools import RELAY_TOOLS

from ..tools.output import encodable

MAX_UNFINISHED = 3
"""How many unfinished responses in a row are tolerated. The next one fails the agent."""
WARN_AFTER, STOP_AFTER = 3, 6
"""How often one call may fail in the same way, with no progress in between."""

_UNFINISHED = {
    "length": (
        "cut off at the limit on output tokens",
        "Make smaller calls: for example, write a long file in several parts.",
    ),
    "content_filter": (
        "stopped by the provider's content filter",
        "If you cannot do the work, call Fail.",
    ),
}


@dataclass
class WholeResponses(AbstractCapability[Any]):
    """Runs no call of an unfinished response, and keeps the history valid for every provider."""

    _unfinished_in_a_row: int = 0

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        _make_sendable(response, ctx.messages)
        if not (response.tool_calls and response.finish_reason in _UNFINISHED):
            self._unfinished_in_a_row = 0
            return response
        # Arguments that were cut off may still parse, and half a Write would truncate its file.
        what, advice = _UNFINISHED[response.finish_reason]
        names = ", ".join(dict.fromkeys(call.tool_name for call in response.tool_calls))
        response.parts = [TextPart(response.text or f"[an unfinished call of {names}]")]
        self._unfinished_in_a_row += 1
        if self._unfinished_in_a_row > MAX_UNFINISHED:
            times = self._unfinished_in_a_row
            raise UnexpectedModelBehavior(f"its response was {what} {times} times in a row")
        raise ModelRetry(f"Your response was {what}, so none of its calls ran ({names}). {advice}")


def _make_sendable(response: ModelResponse, history: list[ModelMessage]) -> None:
    """Repairs a response. Every later request repeats it, so one bad part would fail them all."""
    earlier = (each for each in history if isinstance(each, ModelResponse))
    ids = {call.tool_call_id for each in earlier for call in each.tool_calls}
    parts = []
    for part in response.parts:
        if isinstance(part, ToolCallPart):
            part.args = encodable(part.args)
            if part.tool_call_id in ids:
                part.tool_call_id = f"call_{token_hex(12)}"
            ids.add(part.tool_call_id)
        elif isinstance(part, TextPart):
            if not part.content.strip() and not part.provider_details:
                continue
            part = replace(part, content=encodable(part.content))
        parts.append(part)
    response.parts = parts


async def whole_answer(ctx: RunContext[None], answer: Any) -> Any:
    """An output validator. pydantic-ai would accept a text that is blank or was not finished."""
    last = next(each for each in reversed(ctx.messages) if isinstance(each, ModelResponse))
    if last.finish_reason in _UNFINISHED:
        raise UnexpectedModelBehavior(f"its answer was {_UNFINISHED[last.finish_reason][0]}")
    if isinstance(answer, str) and not answer.strip():
        raise ModelRetry("Your response was empty. Continue your work, answer, or call Fail.")
    return answer


@dataclass
class RepeatedFailures(AbstractCapability[Any]):
    """Warns, and then stops, a model that keeps making a call that fails in the same way.

    The count starts over when a call succeeds with a result that is new, as an edit between two
    test runs does, or when the model waits, as it does between polls. pydantic-ai's `DetectLoops`
    knows neither failure nor waiting, so it would stop both.
    """

    _failures: Counter[bytes] = field(default_factory=Counter)
    _successes: set[bytes] = field(default_factory=set)
    _in_this_step: set[bytes] = field(default_factory=set)
    _stuck_on: str | None = None

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        if self._stuck_on:
            raise UnexpectedModelBehavior(
                f"it made the same failing call of {self._stuck_on} {STOP_AFTER} times"
            )
        self._in_this_step.clear()
        return request_context

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: Any,
        handler: WrapToolExecuteHandler,
    ) -> Any:
        started = time.monotonic()
        result = await handler(args)
        key = _fingerprint(call.tool_name, args, result)
        details = result if isinstance(result, Mapping) else {}
        has_failed = details.get("error") or details.get("exit_code")
        if _has_waited(call.tool_name, args, time.monotonic() - started):
            self._failures.clear()
        elif not has_failed and key not in self._successes:
            self._successes.add(key)
            self._failures.clear()
        elif has_failed and key not in self._in_this_step:
            self._in_this_step.add(key)
            self._failures[key] += 1
            if (times := self._failures[key]) >= STOP_AFTER:
                self._stuck_on = call.tool_name
            elif times >= WARN_AFTER:
                warning = (
                    f"You have made this same call {times} times, and it failed the same way each "
                    f"time. After {STOP_AFTER} failures you will be stopped. Try something else, "
                    "or call Fail. If you are waiting for something, sleep between your tries."
                )
                return {**result, "warning": warning}
        return result


def _fingerprint(tool: str, args: Any, result: Any) -> bytes:
    """Leaves out what differs between two calls that do the same: their label and their timing."""
    incidental = ("description", "duration_ms", "_hint")
    essence = [
        sorted((str(key), value) for key, value in each.items() if key not in incidental)
        if isinstance(each, Mapping)
        else each
        for each in (args, result)
    ]
    return sha256(repr((tool, essence)).encode(errors="backslashreplace")).digest()


def _has_waited(tool: str, args: Mapping[str, Any], seconds: float) -> bool:
    if tool == "Bash":
        return bool(re.search(r"\b(sleep|wait)\b", str(args.get("command"))))
    if tool in RELAY_TOOLS and RELAY_TOOLS[tool].waits:
        timeout = args.get("timeout")
        return seconds >= (min(timeout, 1) if isinstance(timeout, int | float) else 1)
    return False

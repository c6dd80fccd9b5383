"""The formats that the client and the supervisor must agree on: JSON, Tasks, locks and traces.

JSON values come out as they went in. A number that `float` or `int` cannot read (1e400, or more
digits than Python allows) becomes a `Decimal`, and a `Decimal` is written as a number. So no
agent's mail can jam another's inbox.
"""

from __future__ import annotations

import json
import os
import posixpath
import sys

from .errors import InvalidPayload

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

#: The types of the questions that the supervisor answers: to run a Task, to move an artifact, and
#: to cancel one of those two.
TASK_REQUEST = "sandbank.task"
ARTIFACT_REQUEST = "sandbank.artifact"
REQUEST_CANCEL = "sandbank.task.cancel"
REQUESTS = (TASK_REQUEST, ARTIFACT_REQUEST, REQUEST_CANCEL)
#: The types of the questions that the supervisor puts to a person for an agent. They are genuine
#: only if they come from the orchestrator, which no agent can impersonate.
APPROVAL_REQUEST = "sandbank.approval"
ASK_REQUEST = "sandbank.ask"
PERSON_REQUESTS = (APPROVAL_REQUEST, ASK_REQUEST)

# The encoder cannot write raw text, so a Decimal passes through it as a string between two marks.
_MARK = f"<{os.urandom(16).hex()}>"


def _marked(value: object) -> str:
    from decimal import Decimal

    if not isinstance(value, Decimal):
        raise TypeError(f"it holds a value of type {type(value).__name__}")
    if not value.is_finite():
        raise ValueError(f"it holds {value}")
    return f"{_MARK}{value}{_MARK}"


_encode = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_marked
).encode


def dumps(value: object) -> bytes:
    try:
        text = _encode(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidPayload(
            f"cannot send this as JSON: {error}. Use only dicts, lists, strings, booleans, None "
            "and finite numbers (JSON has no NaN or Infinity)"
        ) from None
    if _MARK in text:
        text = text.replace(f'"{_MARK}', "").replace(f'{_MARK}"', "")
    # A lone surrogate becomes \udXXX, which is its JSON escape too.
    return text.encode("utf-8", "backslashreplace")


def _decimal(text: str) -> object:
    from decimal import Decimal

    try:
        return Decimal(text)
    except ArithmeticError:  # an exponent of some twenty digits
        return text


def _float(text: str) -> object:
    value = float(text)
    return value if value - value == 0 else _decimal(text)


def _int(text: str) -> object:
    try:
        return int(text)
    except ValueError:
        return _decimal(text)


def _refuse(text: str) -> object:
    raise ValueError(f"{text} is not JSON")


_quick = json.JSONDecoder(parse_float=_float, parse_constant=_refuse).decode
_careful = json.JSONDecoder(parse_float=_float, parse_int=_int, parse_constant=_refuse).decode

#: Keeps every digit of a fraction, for the command line, which only passes values on.
loads_exactly = json.JSONDecoder(
    parse_float=_decimal, parse_int=_int, parse_constant=_refuse
).decode


def loads(text: str) -> Any:
    try:
        return _quick(text)
    except ValueError:
        return _careful(text)


def lock_key(path: str) -> str:
    """Normalises a path as the relay does. Every path below it starts with the result."""
    return posixpath.normpath("/" + path.lstrip("/")).rstrip("/") + "/"


TRACE_FIELDS = ("traceparent", "tracestate")


def inherited_trace() -> dict[str, str]:
    """The W3C trace context that this process was started with."""
    if "TRACEPARENT" not in os.environ:
        return {}
    return {field: os.environ.get(field.upper(), "") for field in TRACE_FIELDS}


def current_trace() -> dict[str, str]:
    """The trace context of the current span. OpenTelemetry is used, but never required."""
    carrier: dict[str, str] = {}
    if "opentelemetry.trace" in sys.modules:  # else there can be no span
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        TraceContextTextMapPropagator().inject(carrier)
    return carrier

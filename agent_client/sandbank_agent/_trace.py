"""The W3C trace context that goes with a message. OpenTelemetry is used, but never required."""

from __future__ import annotations

import os
import sys

FIELDS = ("traceparent", "tracestate")


def inherited() -> dict[str, str]:
    """What this process was started with."""
    if "TRACEPARENT" not in os.environ:
        return {}
    return {field: os.environ.get(field.upper(), "") for field in FIELDS}


def current() -> dict[str, str]:
    """That of the current span, if there is one."""
    carrier: dict[str, str] = {}
    if "opentelemetry.trace" in sys.modules:  # else there can be no span
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        TraceContextTextMapPropagator().inject(carrier)
    return carrier

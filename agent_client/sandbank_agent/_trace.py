"""The W3C trace context that goes with a message. OpenTelemetry is used, but never required."""

from __future__ import annotations

import os
import sys

FIELDS = ("traceparent", "tracestate")


def current() -> dict[str, str]:
    """That of the current span; without one, what this process was started with."""
    carrier: dict[str, str] = {}
    if "opentelemetry.trace" in sys.modules:  # else there can be no span
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        TraceContextTextMapPropagator().inject(carrier)
    if carrier or "TRACEPARENT" not in os.environ:
        return carrier
    return {field: os.environ.get(field.upper(), "") for field in FIELDS}

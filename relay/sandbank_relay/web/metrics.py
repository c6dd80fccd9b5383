"""`GET /metrics`. docs/operations.md describes each metric."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from ..census import Census, Totals
from ..methods import tokens
from ..node.meters import BOUNDS, Durations
from ..node.node import Node

_MEDIA_TYPE = "text/plain; version=0.0.4"
_BOUND_LABELS = (*map(str, BOUNDS), "+Inf")


class MetricsEndpoint:
    def __init__(self, node: Node) -> None:
        self._node, self._census = node, Census(node)

    async def get(self, request: Request) -> Response:
        node = self._node
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        token = token.strip() if scheme.lower() == "bearer" else ""
        if not (tokens.is_admin(node, token) or tokens.is_viewer(node, token)):
            advice = "Send `Authorization: Bearer TOKEN`, with the viewer or the admin token.\n"
            return PlainTextResponse(advice, 401, {"WWW-Authenticate": "Bearer"})
        scrape = _Scrape(node, await self._census.totals())
        return Response(generate_latest(scrape), media_type=_MEDIA_TYPE)


@dataclass
class _Scrape(Collector):
    node: Node
    totals: Totals | None

    def collect(self) -> Iterator[Metric]:
        yield from _of_calls(self.node)
        yield from _of_node(self.node)
        yield _gauge("store_up", "Whether the store could be counted.", self.totals is not None)
        if (replicas := self.node.store.replicas) is not None:
            yield _gauge("store_replicas", "The fewest replicas of any Redis primary.", replicas)
        if self.totals:
            yield from _of_store(self.totals)
        yield from ProcessCollector(registry=None).collect()


def _of_calls(node: Node) -> list[Metric]:
    calls = CounterMetricFamily("sandbank_calls", "Calls that have ended.", labels=["method"])
    seconds = HistogramMetricFamily(
        "sandbank_call_seconds", "From a request to its answer, unless it waits.", labels=["method"]
    )
    for method, durations in node.meters.calls.items():
        calls.add_metric([method], sum(durations.counts) + durations.untimed)
        if any(durations.counts):
            seconds.add_metric([method], _buckets(durations), durations.seconds)
    errors = CounterMetricFamily(
        "sandbank_call_errors", "Calls that have failed.", labels=["method", "reason"]
    )
    for labels, count in node.meters.errors.items():
        errors.add_metric(labels, count)
    rejected = CounterMetricFamily(
        "sandbank_rejected_requests", "Requests turned away before any call.", labels=["reason"]
    )
    for reason, count in node.meters.rejections.items():
        rejected.add_metric([reason], count)
    return [calls, seconds, errors, rejected]


def _of_node(node: Node) -> list[Metric]:
    connections = GaugeMetricFamily(
        "sandbank_connections", "Open sockets, and requests in progress.", labels=["transport"]
    )
    sockets = sum(connection.outlet is not None for connection in node.connections)
    connections.add_metric(["websocket"], sockets)
    connections.add_metric(["http"], len(node.connections) - sockets)
    meters, commits = node.meters, node.committer.durations
    return [
        connections,
        _gauge("waiting_calls", "Calls that are waiting.", node.waits.total()),
        _counter("deliveries", "Messages handed out.", meters.deliveries),
        _counter("redeliveries", "Those with an attempt above 1.", meters.redeliveries),
        _counter("dead_messages", "Messages that became dead letters.", node.store.buried),
        _counter("commit_steps", "Steps given to the store.", node.committer.steps_committed),
        HistogramMetricFamily(
            "sandbank_commit_seconds", "Time for one commit.", _buckets(commits), commits.seconds
        ),
    ]


def _of_store(totals: Totals) -> list[Metric]:
    return [
        _gauge("sessions", "Sessions, closed ones included.", totals.sessions),
        _gauge("agents", "Registered agents.", totals.agents),
        _gauge("pending_messages", "Messages in all inboxes.", totals.pending),
        _gauge("deepest_inbox_messages", "Messages in the fullest inbox.", totals.deepest_inbox),
        _gauge("oldest_pending_seconds", "Age of the oldest of them.", totals.oldest_seconds),
        _gauge("dead_letters", "Dead letters that are kept.", totals.dead_letters),
        _gauge("store_counted_timestamp_seconds", "When counting began.", totals.taken_at),
    ]


def _buckets(durations: Durations) -> list[tuple[str, float]]:
    return list(zip(_BOUND_LABELS, accumulate(durations.counts), strict=True))


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily("sandbank_" + name, meaning, value)


def _counter(name: str, meaning: str, value: float) -> Metric:
    return CounterMetricFamily("sandbank_" + name, meaning, value)

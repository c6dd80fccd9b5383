"""`GET /metrics`. docs/reference/relay.md describes each metric."""

import asyncio
import time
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

from ..methods import tokens
from ..methods.records import AGENT
from ..node.metrics import BOUNDS, Durations
from ..node.node import Node
from ..store.protocol import Unavailable
from ..store.steps import LETTER, Count, Oldest, Outcome, Pending, Refusal, Step

_MEDIA_TYPE = "text/plain; version=0.0.4"
_BOUND_LABELS = (*map(str, BOUNDS), "+Inf")
_READS = (Count(AGENT), Count(LETTER), Pending(), Oldest())
_SESSIONS_IN_COMMIT = 25
_LONGEST_PAUSE_SECONDS = 0.003  # after each commit, agents get about as long to themselves
_COUNT_TIMEOUT_SECONDS = 5  # half of what Prometheus gives a scrape


@dataclass
class Totals:
    taken_at: float
    sessions: int = 0
    agents: int = 0
    dead_letters: int = 0
    pending: int = 0
    deepest_inbox: int = 0
    oldest_seconds: float = 0

    def add(self, outcome: Outcome) -> None:
        roster, letters, depths, oldest = outcome.results
        self.sessions += 1
        self.agents += roster.count
        self.dead_letters += letters.count
        self.pending += sum(depths.values())
        self.deepest_inbox = max([self.deepest_inbox, *depths.values()])
        if oldest is not None:
            self.oldest_seconds = max(self.oldest_seconds, (outcome.now - oldest) / 1000)


class StoreCounter:
    """Adds up all sessions without holding up their calls. Concurrent scrapes share one count."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._counting: asyncio.Task[None] | None = None
        self._latest: Totals | None = None

    async def totals(self) -> Totals | None:
        """Fresh totals, or the last if counting takes long. None if the store cannot be read."""
        if self._counting is None or self._counting.done():
            self._counting = self._node.spawn(self._refresh())
        await asyncio.wait([self._counting], timeout=_COUNT_TIMEOUT_SECONDS)
        return self._latest

    async def _refresh(self) -> None:
        try:
            self._latest = await self._count()
        except Unavailable:
            self._latest = None

    async def _count(self) -> Totals:
        node, totals, after = self._node, Totals(time.time()), ""
        while ids := await node.store.sessions(after, _SESSIONS_IN_COMMIT):
            began = time.monotonic()
            for future in [node.committer.commit(Step(id, _READS)) for id in ids]:
                outcome = await future
                if outcome.refusal is Refusal.UNAVAILABLE:
                    raise Unavailable
                if outcome.refusal is None:  # else the session has just been removed
                    totals.add(outcome)
            after = ids[-1]
            await asyncio.sleep(min(time.monotonic() - began, _LONGEST_PAUSE_SECONDS))
        return totals


class MetricsEndpoint:
    def __init__(self, node: Node) -> None:
        self._node, self._counter = node, StoreCounter(node)

    async def get(self, request: Request) -> Response:
        node = self._node
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        token = token.strip() if scheme.lower() == "bearer" else ""
        if not tokens.reads_all_sessions(node, token):
            advice = "Send `Authorization: Bearer TOKEN`, with the viewer or the admin token.\n"
            return PlainTextResponse(advice, 401, {"WWW-Authenticate": "Bearer"})
        scrape = _Scrape(node, await self._counter.totals())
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
        "sandbank_call_seconds", "Duration of calls that did not wait.", labels=["method"]
    )
    for method, durations in node.metrics.calls.items():
        calls.add_metric([method], sum(durations.counts) + durations.untimed)
        if any(durations.counts):
            seconds.add_metric([method], _buckets(durations), durations.seconds)
    errors = CounterMetricFamily(
        "sandbank_call_errors", "Calls that have failed.", labels=["method", "reason"]
    )
    for labels, count in node.metrics.errors.items():
        errors.add_metric(labels, count)
    rejected = CounterMetricFamily(
        "sandbank_rejected_requests", "Requests turned away before any call.", labels=["reason"]
    )
    for reason, count in node.metrics.rejections.items():
        rejected.add_metric([reason], count)
    return [calls, seconds, errors, rejected]


def _of_node(node: Node) -> list[Metric]:
    connections = GaugeMetricFamily(
        "sandbank_connections", "Open sockets, and requests in progress.", labels=["transport"]
    )
    sockets = sum(connection.socket is not None for connection in node.connections)
    connections.add_metric(["websocket"], sockets)
    connections.add_metric(["http"], len(node.connections) - sockets)
    metrics, commits = node.metrics, node.committer.durations
    return [
        connections,
        _gauge("waiting_calls", "Calls that are waiting.", node.waits.total()),
        _counter("deliveries", "Messages handed out.", metrics.deliveries),
        _counter("redeliveries", "Deliveries with an attempt above 1.", metrics.redeliveries),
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
        _gauge("oldest_pending_seconds", "Age of the oldest message.", totals.oldest_seconds),
        _gauge("dead_letters", "Dead letters that are kept.", totals.dead_letters),
        _gauge("store_counted_timestamp_seconds", "When counting began.", totals.taken_at),
    ]


def _buckets(durations: Durations) -> list[tuple[str, float]]:
    return list(zip(_BOUND_LABELS, accumulate(durations.counts), strict=True))


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily("sandbank_" + name, meaning, value)


def _counter(name: str, meaning: str, value: float) -> Metric:
    return CounterMetricFamily("sandbank_" + name, meaning, value)

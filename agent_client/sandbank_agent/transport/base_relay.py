"""An adapter for relays that have only the base protocol, such as Sandbank's TypeScript relay.

Such a relay takes no batches, and has no message ids, context versions or leases. The adapter gives
the rest of the client the answers that it expects, and refuses a call if the relay would silently
ignore a part of it.
"""

from __future__ import annotations

import itertools
import json
import re
import threading
import time

from .. import wire
from ..errors import MethodNotFound, RelayError, Unavailable, warn
from .core import Call, Exchange, result_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .http import Http

#: Seconds between looks at an empty inbox. That relay's long polls are not used, because one that
#: has hung up still takes the next message, and the orchestrator's do not wait at all.
POLL_INTERVAL = 0.1
MAX_ATTEMPTS = 10

#: Parameters that the relay would ignore, and the feature that each one needs.
_UNSUPPORTED = {
    ("message.send", "ask"): "questions or Tasks",
    ("message.send", "ttl"): "ttl for messages",
    ("context.set", "ifVersion"): "context versions, which update() needs",
    ("context.delete", "ifVersion"): "context versions",
    ("sandbox.complete", "result"): "results (use the summary or the context)",
    ("sandbox.complete", "name"): "way to complete for another agent",
}


def lacks(feature: str) -> MethodNotFound:
    return MethodNotFound(
        f"this relay speaks only the base protocol, and has no {feature}. "
        "The relay of `sandbank serve` has the whole protocol",
        -32601,
    )


class BaseRelay:
    """Stands in for `Http`. The relay forgets a message that it delivers, so leases are local."""

    def __init__(self, http: Http) -> None:
        self._http = http
        self._lock = threading.Lock()
        self._ids = itertools.count(1)
        self._leased: dict[str, dict[str, Any]] = {}
        #: Messages that were given back, each with the time at which it comes again.
        self._returned: list[tuple[float, dict[str, Any]]] = []

    def post(self, exchange: Exchange) -> dict[Any, dict[str, Any]]:
        """Makes the calls one by one. After an outage, only the remaining ones are retried."""
        replies: dict[Any, dict[str, Any]] = {}
        error: RelayError | None = None
        for call in exchange.calls:
            try:
                if not isinstance(error, Unavailable):
                    replies[call.id] = {"result": self._answer(call)}
                    continue
            except RelayError as raised:
                error = raised
            data = {**error.data, "reason": error.reason}
            replies[call.id] = {"error": {"code": error.code, "message": str(error), "data": data}}
        return replies

    def close(self) -> None:
        with self._lock:
            for message in [*self._leased.values(), *(entry[1] for entry in self._returned)]:
                _report_loss(message, "the client was closed before it was handled")

    def _answer(self, call: Call) -> Any:
        method, params = call.method, wire.loads_exactly(call.body.decode())["params"]
        for name, value in params.items():
            if (method, name) in _UNSUPPORTED and value is not False:
                raise lacks(_UNSUPPORTED[method, name])
        if method == "message.recv":
            self._settle("message.ack", params.get("ack", ()))
            return {"messages": self._receive(call, params)}
        if method in ("message.ack", "message.nack", "message.keep", "message.extend"):
            self._settle(method, params["ids"], params.get("delay", 0) / 1000)
            return {"ok": True}
        if method == "session.ping":
            self._call("context.get", {"key": "ping"})  # Any call checks the token.
            return {"ok": True}
        result = self._call(method, params)
        if method == "message.send":
            return {"id": "", **result}
        if method == "context.set":
            return {"version": 0, **result}
        if method == "context.get":
            return {"version": int(result["value"] is not None), **result}
        if method == "context.keys":
            prefix = params.get("prefix", "")
            return {"keys": sorted(key for key in result["keys"] if key.startswith(prefix))}
        return result

    def _call(self, method: str, params: dict[str, Any]) -> Any:
        now = time.monotonic()
        exchange = Exchange([Call(method, params, now)], now)
        # That relay damages a character that is split between two chunks, so only ASCII is sent.
        text = re.sub("[^\0-\x7f]+", lambda run: json.dumps(run[0])[1:-1], exchange.body.decode())
        exchange.body = text.encode()
        try:
            return result_of(self._http.post(exchange))
        except MethodNotFound:
            raise lacks(method) from None

    def _receive(self, call: Call, params: dict[str, Any]) -> list[dict[str, Any]]:
        limit = params.get("limit", 100)
        while not (call.done or call.abandoned):
            messages = self._take_returned(limit) or [
                {**message, "id": f"local-{next(self._ids)}", "attempt": 1}
                for message in self._call("message.recv", {"limit": limit})["messages"]
            ]
            left = call.wait_until - time.monotonic()
            if messages or left <= 0:
                if "lease" in params:
                    with self._lock:
                        self._leased.update({message["id"]: message for message in messages})
                return messages
            time.sleep(min(left, POLL_INTERVAL))
        return []

    def _take_returned(self, limit: int) -> list[dict[str, Any]]:
        with self._lock:
            due = [entry for entry in self._returned if entry[0] <= time.monotonic()][:limit]
            for entry in due:
                self._returned.remove(entry)
        return [{**message, "attempt": message["attempt"] + 1} for _, message in due]

    def _settle(self, method: str, ids: list[str], delay: float = 0) -> None:
        if method == "message.extend":
            return
        with self._lock:
            for id in ids:
                if (message := self._leased.pop(id, None)) and method == "message.nack":
                    if message["attempt"] < MAX_ATTEMPTS:
                        self._returned.append((time.monotonic() + delay, message))
                    else:
                        _report_loss(message, f"it failed {MAX_ATTEMPTS} times")


def _report_loss(message: dict[str, Any], cause: str) -> None:
    warn(
        "A %r message from %r is lost: %s, and this relay cannot take a message back",
        message["type"],
        message["from"],
        cause,
    )

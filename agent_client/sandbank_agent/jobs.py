"""Working on the job board. A job succeeds only on its handler's word, never by being dropped."""

from __future__ import annotations

import math
import time

from .errors import AgentCompleted, ClaimLost, ClientClosed, Conflict, RelayError, Unavailable, warn
from .idleness import Polls
from .leases import Hold

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .leases import Holds
    from .transport.core import Call

#: An iterator never sees the exception that ends its loop, but the client's `with` block may.
#: A last attempt waits this long for that, to keep the error.
ERROR_GRACE = 0.5
MAX_ERROR = 4000
_LEFT = "its loop ended before the job was finished"


def _describe(error: object) -> str:
    if isinstance(error, BaseException):
        error = f"{type(error).__name__}: {error}".removesuffix(": ")
    return str(error or _LEFT)[:MAX_ERROR].encode(errors="backslashreplace").decode()


class _Claim(Hold):
    def __init__(self, holds: Holds, wire: dict[str, Any]) -> None:
        super().__init__(holds)
        self.wire, self.ids = wire, {"id": wire["id"], "attempt": wire["attempt"]}
        self.is_last = wire["attempt"] >= wire["maxAttempts"]
        self.left_at = math.inf
        self.settled = False  # by its handler, or else given back for it
        self.given_back: Call | None = None
        with holds.mutex:
            self.keep()
            holds.all.append(self)

    def renewal(self) -> tuple[str, dict[str, Any]]:
        return "job.extend", {**self.ids, "lease": self.holds.lease_ms}

    def tick(self, now: float) -> None:
        if now >= self.left_at + (ERROR_GRACE if self.is_last else 0):
            self.end()
        super().tick(now)

    def drop(self) -> None:
        self.stop_renewing()
        if self in self.holds.all:
            self.holds.all.remove(self)

    def end(self, error: object = None) -> None:
        if self not in self.holds.all:
            return
        self.drop()
        params = {**self.ids, "result": {"error": _describe(error)}}
        self.given_back = self.holds.driver.send("job.release", params)

    def lost(self, cause: str) -> ClaimLost:
        return ClaimLost(f"job {self.wire['id']} ({self.wire['title']!r}) is not yours: {cause}")

    async def finish(self, status: str, result: Any) -> None:
        holds = self.holds
        with holds.mutex:
            if self.settled:
                return
            if self.left_at < math.inf or self not in holds.all:
                raise self.lost("it was given back as its loop ended. Finish it inside the loop")
            params = {**self.ids, "status": status, "result": result}
            holds.driver.finish_before_closing(call := holds.driver.start("job.finish", params))
            self.settled, renewed = True, self._renewed
            self.drop()
        await holds.driver.wait(call, None)
        if isinstance(call.error, Conflict):
            with holds.mutex:
                self.lose(str(call.error))
            raise self.lost(str(call.error))
        if isinstance(call.error, RelayError) and not isinstance(call.error, Unavailable):
            with holds.mutex:  # the result was refused, so the job is still ours
                self.settled, self._renewed = False, renewed
                holds.all.append(self)
        call.result()


class JobFields:
    """The fields of a claimed job."""

    def __init__(self, claim: _Claim) -> None:
        self._claim, wire = claim, claim.wire
        self.id: str = wire["id"]
        self.title: str = wire["title"]
        self.payload: Any = wire["payload"]
        self.after: list[str] = wire["after"]
        self.attempt: int = wire["attempt"]
        self.max_attempts: int = wire["maxAttempts"]

    @property
    def lost(self) -> bool:
        """Whether the claim has run out, so that another agent may have the job."""
        return self._claim.loss() is not None

    def __repr__(self) -> str:
        return f"<Job {self.id} {self.title!r}, attempt {self.attempt} of {self.max_attempts}>"


class Job(JobFields):
    """A job that the client holds for you. Only the first `finish`, `fail` or `retry` counts."""

    async def finish(self, result: Any = None) -> None:
        """Ends it in success. Raises `ClaimLost` if it is no longer yours."""
        await self._claim.finish("success", result)

    async def fail(self, result: Any = None) -> None:
        """Ends it in failure, whatever attempts remain, and cancels all that depends on it."""
        await self._claim.finish("failure", result)

    async def retry(self, error: object = "it was given back") -> None:
        """Offers it again. On the last attempt it fails, with the result `{"error": error}`."""
        claim = self._claim
        with claim.holds.mutex:
            claim.settled = True
            claim.end(error)
        if call := claim.given_back:
            await claim.holds.driver.wait(call, None)
            if not isinstance(call.error, Conflict):  # a lost claim has been offered already
                call.result()


class Jobs:
    """The iterator of `jobs()`. Unlike a generator, it outlives a failed or cancelled step."""

    def __init__(self, holds: Holds) -> None:
        self._holds = holds
        self._claim: _Claim | None = None

    def __aiter__(self) -> Jobs:
        """Each loop gets an iterator of its own, whose end says that the loop was left."""
        loop = Jobs(self._holds)
        loop._claim, self._claim = self._claim, None
        return loop

    async def __anext__(self) -> Job:
        claim, self._claim = self._claim, None
        if claim and claim in self._holds.all:
            await claim.finish("success", None)
        wait, idle = 0.0, None
        with Polls(self._holds.driver, None) as polls:
            while True:
                try:
                    result = await self._try(wait, idle)
                except (ClientClosed, AgentCompleted) as error:
                    if self._holds.is_closed or isinstance(error, AgentCompleted):
                        raise StopAsyncIteration from None
                    raise
                if self._claim:
                    return Job(self._claim)
                if not result["open"]:
                    raise StopAsyncIteration
                wait, idle = polls.poll(), polls.idle()

    async def _try(self, wait: float, idle: int | None) -> Any:
        holds = self._holds
        with holds.mutex:
            call = holds.request("job.claim", {"lease": holds.lease_ms}, wait, idle)
            holds.unseen.add(call)
        try:
            await holds.driver.wait(call, None)
        except BaseException:
            holds.withdraw(call)
            raise
        with holds.mutex:
            if call not in holds.unseen:
                raise ClientClosed("the client was closed while it waited for a job")
            holds.unseen.remove(call)
            result = call.result()
            if result["job"]:
                self._claim = _Claim(holds, result["job"])
        return result

    def __del__(self) -> None:
        if self._claim:  # takes no lock: this may run anywhere
            self._claim.left_at = time.monotonic()
            self._holds.driver.tick_now()


async def work(holds: Holds, handler: Callable[[Job], Any]) -> None:
    async for job in Jobs(holds):
        try:
            result = handler(job)
            await job.finish(await result if hasattr(result, "__await__") else result)
        except Exception as error:
            warn("The handler failed on %r", job, exc_info=True)
            await job.retry(error)
        except BaseException as error:
            with holds.mutex:
                job._claim.end(error)
            raise

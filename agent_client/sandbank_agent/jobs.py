"""Claiming and finishing jobs. Leaving a loop never counts as a job's success."""

from __future__ import annotations

import math
import time

from .errors import AgentCompleted, ClaimLost, ClientClosed, Conflict, RelayError, Unavailable, warn
from .idleness import Polls
from .leases import Lease
from .waiting import call_back

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .leases import Leases
    from .transport.core import Call

#: An iterator cannot see the exception that ends its loop, but the client's `with` block can. A
#: job's last attempt waits this many seconds for that block, so that the error is recorded.
ERROR_GRACE = 0.5
MAX_ERROR = 4000
_LOOP_ENDED = "its loop ended before the job was finished"


def _describe(error: object) -> str:
    if isinstance(error, BaseException):
        error = f"{type(error).__name__}: {error}".removesuffix(": ")
    return str(error or _LOOP_ENDED)[:MAX_ERROR].encode(errors="backslashreplace").decode()


class _Claim(Lease):
    def __init__(self, leases: Leases, wire: dict[str, Any]) -> None:
        super().__init__(leases)
        self.wire, self.ids = wire, {"id": wire["id"], "attempt": wire["attempt"]}
        self.is_last_attempt = wire["attempt"] >= wire["maxAttempts"]
        self.loop_ended_at = math.inf
        self.settled = False  # The handler has called `finish`, `fail` or `retry`.
        self.given_back: Call | None = None
        with leases.mutex:
            self.start_renewing()
            leases.active.append(self)

    def renewal_call(self) -> tuple[str, dict[str, Any]]:
        return "job.extend", {**self.ids, "lease": self.leases.duration_ms}

    def tick(self, now: float) -> None:
        if now >= self.loop_ended_at + (ERROR_GRACE if self.is_last_attempt else 0):
            self.end()
        super().tick(now)

    def drop(self) -> None:
        self.stop_renewing()
        if self in self.leases.active:
            self.leases.active.remove(self)

    def end(self, error: object = None) -> None:
        if self not in self.leases.active:
            return
        self.drop()
        params = {**self.ids, "result": {"error": _describe(error)}}
        self.given_back = self.leases.driver.send("job.release", params)

    def lost_error(self, cause: str) -> ClaimLost:
        job = f"job {self.wire['id']} ({self.wire['title']!r})"
        return ClaimLost(f"this agent no longer holds {job}: {cause}")

    async def finish(self, status: str, result: Any) -> None:
        leases = self.leases
        with leases.mutex:
            if self.settled:
                return
            if self.loop_ended_at < math.inf or self not in leases.active:
                raise self.lost_error(
                    "the job was given back when its loop ended. Finish a job inside the loop"
                )
            params = {**self.ids, "status": status, "result": result}
            leases.driver.finish_before_closing(call := leases.driver.start("job.finish", params))
            self.settled, renewed = True, self._renewed_at
            self.drop()
        await leases.driver.wait(call, None)
        if isinstance(call.error, Conflict):
            with leases.mutex:
                self.mark_lost(str(call.error))
            raise self.lost_error(str(call.error))
        if isinstance(call.error, RelayError) and not isinstance(call.error, Unavailable):
            with leases.mutex:  # The result was refused, so the job is still ours.
                self.settled, self._renewed_at = False, renewed
                leases.active.append(self)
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
        return self._claim.why_lost() is not None

    def __repr__(self) -> str:
        return f"<Job {self.id} {self.title!r}, attempt {self.attempt} of {self.max_attempts}>"


class Job(JobFields):
    """A job that the client holds for you. Only the first `finish`, `fail` or `retry` counts."""

    async def finish(self, result: Any = None) -> None:
        """Marks the job as succeeded. Raises `ClaimLost` if the job is no longer yours."""
        await self._claim.finish("success", result)

    async def fail(self, result: Any = None) -> None:
        """Marks the job as failed, without a retry, and cancels the jobs that depend on it."""
        await self._claim.finish("failure", result)

    async def retry(self, error: object = "it was given back") -> None:
        """Offers the job again. If no attempt is left, it fails with `{"error": error}`."""
        claim = self._claim
        with claim.leases.mutex:
            claim.settled = True
            claim.end(error)
        if call := claim.given_back:
            await claim.leases.driver.wait(call, None)
            if not isinstance(call.error, Conflict):  # A lost claim's job is on offer already.
                call.result()


class Jobs:
    """The iterator of `jobs()`. Unlike a generator, it can go on after a cancelled step."""

    def __init__(self, leases: Leases) -> None:
        self._leases = leases
        self._claim: _Claim | None = None

    def __aiter__(self) -> Jobs:
        """Each loop gets an iterator of its own, whose deletion shows that the loop was left."""
        loop = Jobs(self._leases)
        loop._claim, self._claim = self._claim, None
        return loop

    async def __anext__(self) -> Job:
        claim, self._claim = self._claim, None
        if claim and claim in self._leases.active:
            await claim.finish("success", None)
        wait, idle = 0.0, None
        with Polls(self._leases.driver, None) as polls:
            while True:
                try:
                    result = await self._claim_one(wait, idle)
                except (ClientClosed, AgentCompleted) as error:
                    if self._leases.is_closed or isinstance(error, AgentCompleted):
                        raise StopAsyncIteration from None
                    raise
                if self._claim:
                    return Job(self._claim)
                if not result["open"]:
                    raise StopAsyncIteration
                wait, idle = polls.poll(), polls.idle()

    async def _claim_one(self, wait: float, idle: int | None) -> Any:
        leases = self._leases
        with leases.mutex:
            call = leases.request("job.claim", {"lease": leases.duration_ms}, wait, idle)
            leases.untaken_claims.add(call)
        try:
            await leases.driver.wait(call, None)
        except BaseException:
            leases.withdraw(call)
            raise
        with leases.mutex:
            if call not in leases.untaken_claims:
                raise ClientClosed("the client was closed while it waited for a job")
            leases.untaken_claims.remove(call)
            result = call.result()
            if result["job"]:
                self._claim = _Claim(leases, result["job"])
        return result

    def __del__(self) -> None:
        if self._claim:  # This can run anywhere, so it takes no lock.
            self._claim.loop_ended_at = time.monotonic()
            self._leases.driver.tick_now()


async def work(leases: Leases, handler: Callable[[Job], Any]) -> None:
    async for job in Jobs(leases):
        try:
            await job.finish(await call_back(handler, job))
        except Exception as error:
            warn("The handler failed on %r", job, exc_info=True)
            await job.retry(error)
        except BaseException as error:
            with leases.mutex:
                job._claim.end(error)
            raise

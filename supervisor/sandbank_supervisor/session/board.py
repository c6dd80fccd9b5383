"""The job board, as the orchestrator sees it."""

import asyncio
from collections.abc import Callable, Sequence

from sandbank_agent import AsyncClient, InvalidParams, JobInfo, LimitReached, TooLarge

from ..errors import SupervisorError
from ..specs.jobs import JobSpec, check_jobs, in_order


class Board:
    def __init__(self, client: Callable[[], AsyncClient]) -> None:
        self.final: list[JobInfo] | None = None
        """The jobs as the session left them."""
        self.earlier: list[JobInfo] = []
        """Those that a resumed run had. Adding one of their titles gives the job that is there."""
        self._client = client
        self._ids: dict[str, str] = {}
        self._turn = asyncio.Lock()

    async def add(self, specs: Sequence[JobSpec]) -> list[str]:
        async with self._turn:
            check_jobs(specs, self._ids)
            there = {job.title: job.id for job in reversed(self.earlier)}
            for spec in in_order(specs):
                self._ids[spec.title] = there.get(spec.title) or await self._add(spec)
            return [self._ids[spec.title] for spec in specs]

    async def _add(self, spec: JobSpec) -> str:
        after = [self._ids[title] for title in spec.after]
        try:
            return await self._client().add_job(
                spec.title, spec.payload, after=after, max_attempts=spec.max_attempts
            )
        except (InvalidParams, LimitReached, TooLarge) as error:
            raise SupervisorError(f"the relay refused the job {spec.title!r}: {error}") from error

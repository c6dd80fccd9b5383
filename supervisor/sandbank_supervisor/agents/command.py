"""The work of an agent that is a shell line: its attempts, and for a Task its prompt and answer."""

import asyncio
import contextlib

from sandbank_agent import AgentCompleted

from ..lifecycle.assignment import Assignment
from ..lifecycle.work import Verdict, Work
from ..link.link import new_token
from ..sandboxes import Process

FIRST_PAUSE, LONGEST_PAUSE = 0.05, 5.0
"""Seconds before a restart. They double, so that a crash at start does not spin."""
MAX_ANSWER = 16 << 20
"""Bytes of standard output that are kept as the answer to a prompt."""


class Command(Work):
    def __init__(self, assignment: Assignment) -> None:
        super().__init__(assignment)
        self._answer = bytearray()

    async def run(self, token: str) -> Verdict:
        assignment = self.assignment
        agent, spec, log = assignment.agent, assignment.spec, assignment.log
        follow = None if spec.prompt is None else self._converse
        pause = FIRST_PAUSE
        while True:
            # One for each attempt, so that nothing a crashed one left running meets the next.
            async with assignment.sandbox(token) as (sandbox, env):
                status = await assignment.execute(sandbox, str(spec.command), env, follow)
            if status.ok:
                return Verdict("success", log.tail())
            attempts = f" (attempt {agent.attempt})" if spec.restarts else ""
            verdict = self.failure(f"ended with {status}{attempts}")
            if agent.attempt > spec.restarts:
                return verdict
            try:
                await assignment.link.restart(agent.name, token := new_token())
            except AgentCompleted:
                return verdict
            log.note(f"ended with {status}{attempts}; restarting")
            agent.attempt += 1
            assignment.save_progress()
            assignment.set_state("restarting")
            if assignment.share:
                await assignment.share.sync()
            await asyncio.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE)

    def output(self) -> str:
        cut = len(self._answer) > MAX_ANSWER
        answer, _ = self.assignment.redactor.redact_chunk(
            bytes(self._answer[:MAX_ANSWER]), last=not cut
        )
        text = answer.decode(errors="replace").rstrip("\n")
        return f"{text}\n[cut at {MAX_ANSWER >> 20} MiB]" if cut else text

    def failure(self, cause: str) -> Verdict:
        return Verdict("failure", f"{cause}\n{self.assignment.log.tail()}".rstrip())

    async def _converse(self, process: Process) -> None:
        """The prompt is standard input, and the answer standard output."""
        log = self.assignment.log
        self._answer.clear()

        async def ask() -> None:
            with contextlib.suppress(BrokenPipeError):
                await process.write(str(self.assignment.spec.prompt).encode(errors="replace"))
            process.close_stdin()

        async with asyncio.TaskGroup() as group:
            asking = group.create_task(ask())
            group.create_task(log.follow(process.stderr))
            while data := await process.stdout.read(1 << 16):
                log.output(data)
                if len(self._answer) <= MAX_ANSWER:
                    self._answer += data
            await process.wait()
            asking.cancel()

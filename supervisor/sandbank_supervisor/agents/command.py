"""The runner for a shell command.

If the agent has a prompt, the command gets it on standard input. If the agent has a prompt or a
result schema, the command's standard output is its answer.
"""

import asyncio
import contextlib
from collections.abc import Mapping

from ..sandboxes import Process, Sandbox
from .runner import Host, Outcome, Runner, RunnerConfig, run_shell

MAX_ANSWER = 16 << 20
"""Bytes of standard output that are kept as the answer to a prompt."""


class CommandRunner(Runner):
    def __init__(self, config: RunnerConfig, host: Host) -> None:
        super().__init__(config, host)
        self._answer = bytearray()

    async def run(self, sandbox: Sandbox, env: Mapping[str, str]) -> Outcome:
        spec, log = self.config.spec, self.config.log
        has_answer = spec.prompt is not None or spec.schema_of_result is not None
        serve = self._converse if has_answer else None
        status = await run_shell(sandbox, str(spec.command), env, log, serve)
        return Outcome("success", log.tail()) if status.ok else self.failure(f"ended with {status}")

    def output(self) -> str:
        is_cut = len(self._answer) > MAX_ANSWER
        kept = bytes(self._answer[:MAX_ANSWER])
        answer, _ = self.config.log.redactor.redact_chunk(kept, last=not is_cut)
        text = answer.decode(errors="replace").rstrip("\n")
        return f"{text}\n[cut at {MAX_ANSWER >> 20} MiB]" if is_cut else text

    def failure(self, cause: str) -> Outcome:
        return Outcome("failure", f"{cause}\n{self.config.log.tail()}".rstrip())

    async def _converse(self, process: Process) -> None:
        log = self.config.log
        self._answer.clear()

        async def ask() -> None:
            with contextlib.suppress(BrokenPipeError):
                await process.write((self.config.spec.prompt or "").encode(errors="replace"))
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

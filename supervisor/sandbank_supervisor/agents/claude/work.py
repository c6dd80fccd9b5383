"""The work of an agent that is Claude Code. All of it runs in the sandbox, but for the key."""

import asyncio

from claude_agent_sdk import ClaudeAgentOptions, ClaudeSDKClient

from sandbank_agent.quoting import cut

from ...errors import BudgetExhausted
from ...lifecycle.assignment import TERMINATION_GRACE, Assignment
from ...lifecycle.work import RESUMED, Verdict, Work
from ...sandboxes import Process
from ...specs.claude_code import TASK_SERVER
from ...waiting import cancel_and_wait, uninterrupted
from ..reporter import MAX_TEXT, Reporter
from .access import program_in, way_to_model
from .guard import Guard
from .launch import VARIABLES, command_line
from .meter import Meter
from .observer import Observer
from .recall import Recall
from .task import task_server
from .transport import Message, ProcessTransport


class ClaudeWork(Work):
    def __init__(self, assignment: Assignment) -> None:
        super().__init__(assignment)
        self._reporter = Reporter(assignment)
        self._meter = Meter(assignment)
        self._recall, self._prompt = Recall(assignment.folder), str(assignment.spec.prompt)
        self._observer = Observer(assignment, self._reporter, self._meter, self._recall)
        self._guard = Guard(assignment, self._reporter, self._observer)

    def output(self) -> str:
        return self.assignment.redactor.redact("\n\n".join(self._observer.texts))

    async def run(self, token: str) -> Verdict:
        assignment, reason = self.assignment, "error"
        assignment.budget.check()
        try:
            async with (
                assignment.sandbox(token) as (sandbox, env),
                self._recall.restored(sandbox) as resuming,
            ):
                argv = command_line(await program_in(sandbox, env, assignment.tools), assignment)
                env = VARIABLES | env | await way_to_model(sandbox, self._meter.request)
                self._prompt = RESUMED if resuming else self._prompt
                await self._reporter.emit("prompt", text=self._prompt)
                process = await sandbox.start(argv + resuming, env=env, stdin=True)
                complaints = await self._see_through(process)
            if self._guard.exhausted:
                raise self._guard.exhausted
            if (result := self._observer.result) is None:
                return self._failed(f"ended with {await process.wait()}: {complaints}")
            reason = result.get("terminal_reason") or result["subtype"]
            return self._verdict(result)
        except BudgetExhausted:
            reason = "budget"
            raise
        except asyncio.CancelledError:
            reason = "cancelled"
            raise
        finally:
            await uninterrupted(self._observer.close(reason))

    async def _see_through(self, process: Process) -> str:
        """Returns the end of its standard error."""
        tail = held = b""

        async def follow_stderr() -> None:
            nonlocal tail, held
            while data := await process.stderr.read(1 << 16):
                self.assignment.log.output(data, process.stderr)
                data, held = self.assignment.redactor.redact_chunk(held + data)
                tail = (tail + data)[-MAX_TEXT:]

        transport = ProcessTransport(process, self._observer.take_in)
        talking, ending = map(asyncio.create_task, (self._converse(transport), follow_stderr()))
        try:
            await asyncio.wait([talking, ending], return_when=asyncio.FIRST_COMPLETED)
            if not transport.error:  # It stores its session as it ends.
                await asyncio.wait([talking, ending], timeout=TERMINATION_GRACE)
        finally:
            await uninterrupted(process.kill())
            await cancel_and_wait(talking, ending)
        if transport.error:
            raise transport.error
        error = None if talking.cancelled() else talking.exception()
        return (tail + held).decode(errors="replace").strip() or str(error or "it gave no result")

    async def _converse(self, transport: ProcessTransport) -> None:
        options = ClaudeAgentOptions(
            hooks=self._guard.hooks(),
            can_use_tool=self._guard.confirm,
            mcp_servers={TASK_SERVER: task_server(self.assignment)},
            verbatim_prompts=True,  # Or `@path` would read a file, and `/name` run a command.
        )
        async with ClaudeSDKClient(options, transport) as client:
            await client.query(self._prompt)
            async for _ in client.receive_response():
                pass  # The observer has seen it.

    def _verdict(self, result: Message) -> Verdict:
        if result["subtype"] == "error_max_turns":
            steps = self.assignment.spec.max_steps
            return self.failure(f"it had no answer after {steps} steps, which is its max_steps")
        if result["is_error"]:
            self.assignment.budget.check()  # It has stopped by itself, or the gateway has refused.
            cause = result.get("result") or "; ".join(result.get("errors") or [result["subtype"]])
            return self._failed(f"failed: {cause}")
        self._observer.texts[:] = [result.get("result") or ""]
        return Verdict("success", self.output())

    def _failed(self, how: str) -> Verdict:
        return self.failure(f"Claude Code {cut(self.assignment.redactor.redact(how), MAX_TEXT)}")

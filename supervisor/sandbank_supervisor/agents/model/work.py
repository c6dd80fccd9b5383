"""The work of an agent that is a model. The loop and key stay here; only tools run inside."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from importlib import import_module
from typing import Any, cast
from weakref import WeakKeyDictionary

from pydantic_ai import Agent, UsageLimits
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import AgentRunError, UserError
from pydantic_ai.messages import repair_messages
from pydantic_ai.models import Model

from sandbank_agent import AsyncClient
from sandbank_agent.quoting import cut

from ...errors import SupervisorError
from ...lifecycle.assignment import Assignment
from ...lifecycle.work import RESUMED, Verdict, Work
from ...sandboxes import Sandbox
from ...specs.budget import Budget
from ...waiting import cancel_and_wait
from ..context import CompactionError, context_capabilities, gather
from ..reporter import MAX_TEXT, Reporter
from ..tools.output import encodable
from .check import load_model
from .ending import FAIL, GivingUp, whole_answer
from .equipment import Equipment
from .hooks import Meter, Steps
from .inbox import Inbox
from .memory import Memory
from .transcript import Transcript

MALFORMED = 5
"""How often in a row a model may get one tool's call wrong, or say nothing."""
MORE_MAIL = "You have mail. Deal with it, then give your whole answer again."
LOOK_AGAIN = 0.25

_models: WeakKeyDictionary[Budget, dict[str, Model]] = WeakKeyDictionary()
"""The agents of one session, which have one budget, share a model's client and its connections."""


class ModelWork(Work):
    def __init__(self, assignment: Assignment) -> None:
        super().__init__(assignment)
        assignment.place.knows_every_wait = True
        self._reporter = Reporter(assignment)
        self._texts: list[str] = []
        self._memory = None
        # A sub-agent's name means another one in each run.
        if (commons := assignment.commons) and commons.spec.memories and not assignment.agent.depth:
            name, clean = assignment.folder.name, assignment.redactor.redact
            self._memory = Memory(commons.workspace, name, commons.spec.memories, clean)

    def output(self) -> str:
        return self.assignment.redactor.redact("\n\n".join(self._texts))

    async def run(self, token: str) -> Verdict:
        async with (
            await self._model() as model,
            self.assignment.connect(token) as client,
            self._beginning() as told,
            # The shell gets no token, with which it could get round the policy on relay tools.
            self.assignment.sandbox(token, relay=False) as (sandbox, _),
        ):
            await told
            try:
                answer = await self._converse(model, sandbox, client)
            except (AgentRunError, UserError, CompactionError) as error:
                return self._failed("the model failed", str(error))
        if isinstance(answer, GivingUp):
            return self._failed("the model gave up", answer.reason)
        self._texts[:] = [answer]
        if self._memory:
            try:
                await self._memory.note_run(str(self.assignment.spec.prompt), self.output())
            except SupervisorError as error:
                self.assignment.log.note(f"this run did not enter its memory: {error}")
        return Verdict("success", self.output())

    def _failed(self, how: str, cause: str) -> Verdict:
        return self.failure(f"{how}: {cut(self.assignment.redactor.redact(cause), MAX_TEXT)}")

    async def _model(self) -> Model:
        name, loaded = (
            str(self.assignment.spec.model),
            _models.setdefault(self.assignment.budget, {}),
        )
        return loaded.get(name) or loaded.setdefault(name, await load_model(name))

    @contextlib.asynccontextmanager
    async def _beginning(self) -> AsyncIterator[asyncio.Task[None]]:
        """Announces the prompt while the sandbox starts, which also opens that connection."""
        told = asyncio.create_task(self._reporter.emit("prompt", text=self.assignment.spec.prompt))
        try:
            yield told
        finally:
            await cancel_and_wait(told)

    async def _converse(
        self, model: Model, sandbox: Sandbox, client: AsyncClient
    ) -> str | GivingUp:
        assignment, reporter = self.assignment, self._reporter
        options = assignment.spec.context_options
        transcript = Transcript(assignment.folder / "conversation.jsonl")
        assignment.transcript = transcript.path
        inbox, meter = Inbox(client, sandbox), Meter(assignment, reporter)
        equipment = Equipment(assignment, sandbox, client, inbox, model, meter, self._memory)
        memories = await self._memory.recall(str(assignment.spec.prompt)) if self._memory else ""
        async with contextlib.aclosing(equipment), inbox.listening():
            context, _ = await asyncio.gather(
                gather(sandbox, options=options), asyncio.to_thread(transcript.load)
            )
            for problem in context.problems:
                assignment.log.note(problem)
            agent = Agent[None, str | GivingUp](
                model,
                name=assignment.agent.name,
                instructions=equipment.instructions(context, memories),
                toolsets=[equipment.toolset(context)],
                output_type=[str, FAIL],
                retries=MALFORMED,
                capabilities=[
                    Steps(assignment, reporter, inbox, transcript, self._texts, equipment.tools),
                    *meter.with_retries(),  # The later, the sooner it sees a response.
                    *context_capabilities(options, summarizer_capabilities=meter.with_retries()),
                    *await self._code_mode(),
                ],
            )
            agent.output_validator(whole_answer)
            history = repair_messages(transcript.messages)
            prompt = RESUMED if history else encodable(assignment.spec.prompt)
            while True:
                unlimited = UsageLimits(request_limit=None)  # `Steps` counts over all these runs.
                result = await agent.run(prompt, message_history=history, usage_limits=unlimited)
                if isinstance(result.output, GivingUp):
                    return result.output
                if not await self._more_to_read(inbox):
                    return result.output
                prompt, history = MORE_MAIL, result.all_messages()

    async def _code_mode(self) -> list[AbstractCapability[Any]]:
        if not self.assignment.spec.code_mode:
            return []
        module = await asyncio.to_thread(import_module, ".code_mode", __package__)
        return cast("list[AbstractCapability[Any]]", module.code_mode(MALFORMED))

    async def _more_to_read(self, inbox: Inbox) -> bool:
        """After a final answer: waits for what runs in the background, and looks for mail."""
        async with self.assignment.place.waiting("mail"):
            while (self.assignment.background_tasks or inbox.late_calls) and not inbox.unread:
                await inbox.until(lambda: inbox.unread, LOOK_AGAIN)
        return await inbox.has_mail()
